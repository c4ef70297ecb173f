"""The process that repeats a failed rank's micro-batches alone, from the latest checkpoint."""

import os
import signal
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from launcher.api.progress import current_run
from launcher.api.recipe import Recipe, is_default
from launcher.api.run_state import LoopState
from launcher.build.adapter import Adapter
from launcher.build.engine import build_engine, build_recipe, validation_loss
from launcher.build.kept_values import VALUES
from launcher.checkpoint.loaded import LoadedCheckpoint
from launcher.data.batches import MicroBatch, StepData
from launcher.data.position import Position
from launcher.distributed import accelerator
from launcher.distributed.context import open_context
from launcher.engine.engine import Engine
from launcher.engine.saving import load_checkpoint
from launcher.engine.step import is_out_of_memory
from launcher.errors import Refusal, add_note
from launcher.evaluation.scoring import scorer_for
from launcher.launch.exit_status import ExitStatus
from launcher.launch.plan import Plan
from launcher.launch.repeat.suspects import Suspects, failed_kernel
from launcher.lifetime import STOP_SIGNALS
from launcher.runs.checkpoints import latest_intact
from launcher.runs.folder import CHECKPOINTS
from launcher.tracebacks import place_of
from launcher.training.hooks.caller import HookCaller
from launcher.training.hooks.saved_state import load_hook_state


@dataclass(frozen=True)
class Ready:
    """The first message. The model has the weights of this step."""

    step: int


@dataclass(frozen=True)
class Outcome:
    """The last message. `text` is the whole error if it `has_found` the cause, and otherwise says why not."""

    text: str
    has_found: bool = False
    is_out_of_memory: bool = False


def repeat(channel: Connection, _: Sequence[int], plan: Plan, suspects: Suspects, scratch: str) -> None:
    """The user's hooks and loss get `scratch` as their run folder."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    is_ready, outcome = (
        False,
        Outcome("did not fail. The cause may be in the weights, or in the update or a hook before"),
    )
    with warnings.catch_warnings(record=True) as caught:
        try:
            recipe, engine, hooks = _build(plan, suspects, scratch)
            data, run = suspects.data(), hooks.run
            channel.send(Ready(run.step))
            is_ready, run.step, run.epoch = True, suspects.step, suspects.epoch
            _train(engine, hooks, data) if isinstance(data, StepData) else _evaluate(recipe, engine, data)
            accelerator.synchronize(engine.context.device)
        except BaseException as error:
            for warning in caught:
                if "Traceback of forward call" in (text := str(warning.message)):
                    add_note(error, f"  The backward pass failed. Its forward op:\n{place_of(text)}")
            status, on_cpu = ExitStatus.of(error, f"Rank {suspects.rank}"), plan.config.device == "cpu"
            if is_ready and (failed_kernel(error) or (on_cpu and not is_out_of_memory(error))):
                outcome = Outcome(status.error, has_found=True)
            else:
                name = traceback.format_exception_only(error)[0].strip().partition("\n")[0].rstrip(".")
                outcome = Outcome(f"ended with another error, {name}", is_out_of_memory=is_out_of_memory(error))
            channel.send(outcome)
            os._exit(0)  # Nothing may be freed after a failed kernel.
    channel.send(outcome)


def _build(plan: Plan, suspects: Suspects, scratch: str) -> tuple[Recipe, Engine, HookCaller]:
    """As a resume does, but it changes nothing in the run folder."""
    config, saved = plan.config, None
    plan.enter_working_folder()
    context = open_context(config.device, dist.HashStore())
    os.environ["RANK"] = str(suspects.rank)
    recipe = build_recipe(config, plan.given_recipe)
    with suppress(Refusal):  # This node may not have the checkpoints' files.
        if path := latest_intact(Path(str(config.run_dir), CHECKPOINTS), print):
            saved = LoadedCheckpoint(path, context)
    engine, data = build_engine(recipe, config, context, saved.own["loader"] if saved else None)
    run = current_run()
    run.folder = scratch
    if config.chdir:
        os.chdir(scratch)
    if saved:
        load_checkpoint(engine, saved)
        load_hook_state(recipe, run, saved.own, config, print)
        run.loop = LoopState(**saved.own["loop"])
    run.start_at(Position(**saved.own["loader"]["position"]) if saved else Position())
    engine.counter.find = None  # The trials of the loss are of no use here.
    hooks = HookCaller(recipe, engine)
    hooks.start(data, saved.own.get(VALUES, {}) if saved else None)
    return recipe, engine, hooks


def _train(engine: Engine, hooks: HookCaller, step: StepData) -> None:
    def shrink() -> StepData:
        raise MemoryError

    hooks.run.begin_step(step)
    hooks.call("before_step")
    # A backward pass has no lines of its own. In this mode, torch's warning has those of the forward pass.
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        step, results, flags = engine.train_step(step, shrink)
    hooks.run.end_step(step, hooks.run.position.after_step(), results, flags)
    hooks.call("after_step", next(reversed(results.values())))


def _evaluate(recipe: Recipe, engine: Engine, micro_batches: list[MicroBatch]) -> None:
    if isinstance(recipe, Adapter):
        recipe.validate(engine)
        return
    scorer = scorer_for(engine, validation_loss(recipe, engine))
    with engine.evaluating():
        for micro in map(engine.made, micro_batches):
            if micro.count:
                scorer.add(micro)
            if not is_default(recipe, "predict"):
                engine.runner.predict(recipe.predict, micro)
        scorer.end_group()
