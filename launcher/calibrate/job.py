"""Calibrating the model of a job's config, in this process."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from launcher.calibrate.in_process import build_in_process, placed_for_one_process
from launcher.calibrate.search import Calibration, Step, calibrate, steps_to_check
from launcher.calibrate.trials import Trials
from launcher.compare.same_draws import SameDraws
from launcher.config.amp import AMPConfig
from launcher.config.schema import Config, Length
from launcher.errors import TrainingError
from launcher.precision.levels import resolve_amp

# The data may have this many steps in a row without items.
_MAX_EMPTY_STEPS = 1000


def calibrate_job(config: Config, batches: int, scratch: str, tell: Callable[[str], None]) -> Calibration:
    """`config.amp` has the settings to start from. `scratch` stands for the run folder."""
    config = placed_for_one_process(config)
    amp, recorded = config.amp, math.ceil(batches / config.aggregation_frequency)
    # The data go on into further epochs if they must.
    in_fp32 = replace(config, amp=AMPConfig(), max_length=Length(steps=2**31), tf32=False, sync_batchnorm=False)
    recipe, engine, data = build_in_process(in_fp32, scratch)
    device, trials = engine.context.device, Trials(engine, recipe)
    amp = resolve_amp(amp, device)
    precision, size = f"{amp.dtype} at {amp.level}", data.train.micro_batch_size
    cut = f"of {data.train.micro_batch_tokens} tokens" if data.train.micro_batch_tokens else size
    tell(f"Calibrating {type(recipe).__name__} on {config.device}, {precision}, micro-batch {cut}.")

    def steps() -> Iterator[Step]:
        found = empty = 0
        while empty < _MAX_EMPTY_STEPS and (step := data.next_step()):
            if step.epoch and found < recorded + steps_to_check(recorded):
                engine.context.note("The training data have too few batches, so the check sees examples again.")
            passes = trials.passes(engine.made_step(step))
            found, empty = (found + 1, 0) if passes else (found, empty + 1)
            if passes:
                yield passes
        raise TrainingError(f"{data.train.name} has no items to train on.")

    # Dropout must draw the same masks in fp32 and in the low dtype.
    with closing(engine), closing(SameDraws(device)):
        return calibrate(trials, amp, steps(), recorded, tell)
