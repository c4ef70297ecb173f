"""The loop's hooks, the control flags, the resolved settings and the timing, all in this process."""

import signal
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from launcher.api.run_state import RunState
from launcher.build.engine import build_engine
from launcher.checkpoint.manager import Checkpoints
from launcher.config.schema import Checkpoint, Config, Validate
from launcher.data.position import Position
from launcher.distributed import fetch
from launcher.distributed.context import Context
from launcher.engine.agreement import ControlFlags
from launcher.runs.ownership import FolderToken
from launcher.training.duties.checkpointing import Checkpointing
from launcher.training.duties.duty import Duty
from launcher.training.duties.timing import Timing
from launcher.training.duties.validation import Validation
from launcher.training.loop import Loop
from tests.toys import Toy, records

CPU = torch.device("cpu")


def new_run(folder):
    run = RunState(rank=0, folder=FolderToken.create(folder))
    run.start_at(Position())
    run.flags = ControlFlags()
    return run


def test_the_hooks_run_in_the_documented_order_and_the_save_comes_after_them(tmp_path):
    calls = []

    class Saving(Toy):
        def state_dict(self):
            calls.append("save")
            return {}

    class Recorder(Duty):
        def on_start(self, model):
            calls.append("start")

        def before_step(self, model):
            calls.append(f"before {self.run.step}")

        def after_step(self, model, result):
            calls.append(f"after {self.run.step}: w={model.w.item():g}")

        def after_validation(self, model, metrics):
            calls.append(f"validated: {metrics['loss']:g}")

        def after_loop(self):
            calls.append("end")

    recipe, context, sgd = Saving([1] * 3, [10]), Context(CPU), {"_target_": "torch.optim.SGD", "lr": 1}
    config = Config(global_batch_size=1, optimizer=sgd, validate=Validate(2), checkpoint=Checkpoint(2))
    engine, data = build_engine(recipe, config, context)
    (tmp_path / "metrics.jsonl").touch()
    with ExitStack() as stack:
        saving = Checkpointing(Checkpoints(tmp_path / "checkpoints", context, 1), engine, data.train, 2, str)
        saving.more_state.append(recipe.state_dict)
        validation = Validation(engine, data.validation, recipe, recipe.loss, config, saving)
        built_in = (validation, saving, Timing(context, stack))
        Loop(engine, data, new_run(tmp_path), [*built_in, Recorder()], *built_in, MagicMock(signature=int)).run()
    assert calls == [
        *("start", "before 1", "after 1: w=-1"),
        *("before 2", "after 2: w=-2", "save", "validated: -20", "save"),
        *("before 3", "after 3: w=-3", "save", "validated: -30", "end"),
    ]


def test_a_flag_that_one_rank_sets_is_set_for_all():
    ranks = [ControlFlags(checkpoint_due=True), ControlFlags(signal.SIGUSR1), ControlFlags(signal.SIGINT)]
    sums = [sum(column) for column in zip(*(flags.to_numbers() for flags in ranks), strict=True)]
    assert ControlFlags.from_sums(sums) == ControlFlags(stop_signal=signal.SIGINT, checkpoint_due=True)


@pytest.mark.parametrize(("device_wait", "compute", "wait"), [(3.0, 7.0, 3.0), (12.0, 0.0, 10.0)])
def test_a_gpus_wait_in_collectives_is_not_counted_as_compute(tmp_path, monkeypatch, device_wait, compute, wait):
    clock = SimpleNamespace(perf_counter=iter([0.0, 1.0, 11.0]).__next__)
    monkeypatch.setattr("launcher.training.duties.timing.time", clock)
    context = Context(CPU)
    context.collective = SimpleNamespace(seconds=100.0)
    with ExitStack() as stack:
        timing = Timing(context, stack)
        timing.run = new_run(tmp_path)
        timing.on_start(None)
        timing.run.begin_step(SimpleNamespace(number=1, epoch=0, batches=[SimpleNamespace(examples=4, count=9)]))
        timing.before_step(None)
        context.collective.seconds += device_wait
        monkeypatch.setattr(fetch, "seconds_waited", fetch.seconds_waited + 8)
        timing.after_step(None, None)
        timing.after_all_hooks()
    (record,) = records(tmp_path, "timing.jsonl")
    assert (record["data"], record["compute"], record["wait"], record["seconds"]) == ([1], [compute], [wait], 11)
    assert (record["device"], record["examples"], record["items"]) == (pytest.approx([max(0, 8 - wait)]), 4, 9)


def test_a_sum_on_the_host_is_no_wait_while_the_gpu_is_busy(tmp_path, monkeypatch):
    clock = SimpleNamespace(perf_counter=iter([0.0, 0.0, 4.0, 10.0]).__next__)
    monkeypatch.setattr("launcher.training.duties.timing.time", clock)
    context = Context(CPU)
    with ExitStack() as stack:
        timing = Timing(context, stack)
        timing.run = new_run(tmp_path)
        timing.on_start(None)
        timing.run.begin_step(SimpleNamespace(number=1, epoch=0, batches=[]))
        timing.before_step(None)
        context.heartbeat.waiting.seconds += 3
        timing.count_as_device()
        context.heartbeat.waiting.seconds += 1
        timing.after_step(None, None)
        timing.after_all_hooks()
    (record,) = records(tmp_path, "timing.jsonl")
    assert (record["compute"], record["device"], record["wait"]) == ([9], [4], [1])
