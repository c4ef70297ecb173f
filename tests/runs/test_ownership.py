"""Who may write to a run folder."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from launcher import TrainingError
from launcher.checkpoint.manager import Checkpoints, RankState
from launcher.distributed.context import Context
from launcher.reporting.follow import FAILURE_MARK, START_MARK
from launcher.runs.folder import JsonLinesWriter, cut_records
from launcher.runs.ownership import FolderToken
from tests.checkpoint.test_resume import contents, steps_saved
from tests.toys import Net, column, free_port, records, same_weights, summary, until

JOB = ("global_batch_size=8", "max_length.steps=6", "checkpoint.every=2")


def test_a_new_round_or_launch_ends_the_earlier_tokens(tmp_path):
    launcher = FolderToken.create(tmp_path)
    first = FolderToken(tmp_path, launcher.start_round())
    assert first.locate() == tmp_path
    second = FolderToken(tmp_path, launcher.start_round())
    assert (launcher.find(), first.find(), second.find()) == (tmp_path, None, tmp_path)
    launcher.end_round()
    assert (launcher.find(), second.find()) == (tmp_path, None)
    FolderToken.create(tmp_path)
    with pytest.raises(TrainingError, match="no longer belongs to this run"):
        launcher.locate()


def test_a_writer_of_an_earlier_round_cannot_add_records(tmp_path):
    stale = JsonLinesWriter(tmp_path / "metrics.jsonl")
    stale.add({"kind": "train", "step": 1})
    cut_records(tmp_path, 1, False)
    stale.add({"kind": "train", "step": 2})
    stale.close()
    assert records(tmp_path) == [{"kind": "train", "step": 1}]


def test_a_worker_of_an_earlier_round_saves_and_deletes_no_checkpoint(tmp_path):
    def start_round():
        return Checkpoints(Path("checkpoints"), Context(torch.device("cpu")), 1, FolderToken(tmp_path, next_round()))

    def state():
        return RankState({"w": torch.ones(1)}, {})

    next_round = FolderToken.create(tmp_path).start_round
    stale = start_round()
    stale.save(1, state)
    live = start_round()
    live.save(2, state)
    (tmp_path / "checkpoints/.partial-3-live").mkdir()
    for action in (lambda: stale.save(51, state), lambda: stale.read_latest(print)):
        with pytest.raises(TrainingError, match="no longer belongs to this run"):
            action()
    assert steps_saved(tmp_path) == [".partial-3-live", "step-2"]


# The worker of the guest freezes between a step's last collective and the step's record.
FREEZING = """
import os, signal
from torch.optim.optimizer import register_optimizer_step_post_hook
from tests.toys import Net


def freeze(*_):
    if os.environ.get("GUEST") and os.path.exists("freeze"):
        os.rename("freeze", f"rank-{os.environ['RANK']}-is-frozen")
        os.kill(os.getpid(), signal.SIGSTOP)


class Freezing(Net):
    def build_model(self):
        register_optimizer_step_post_hook(freeze)
        return super().build_model()
"""


@pytest.mark.long
def test_a_frozen_rank_that_wakes_up_after_its_node_was_dropped_changes_nothing(cli):
    def sizes():
        return [event["world_size"] for event in records("run", "events.jsonl") if event["kind"] == "start"]

    def signal_all(node, number):
        for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def trains_on(size):
        until(lambda: sizes()[-1:] == [size], 240)
        step = len(records("run"))
        until(lambda: len(records("run")) > step + 6)

    Path("freezing.py").write_text(FREEZING)
    words = ["recipe=freezing.py:Freezing", "recipe.pause=0.02", "max_length.steps=100000", "checkpoint.every=1"]
    words += ["nodes=1..2", f"rendezvous=127.0.0.1:{free_port()}", "slots=1", "run_dir=run", "report=false"]
    path = {"PYTHONPATH": str(Path(__file__).parents[2])}
    host = cli.start(*words, env=path)
    # torch ranks two agents at one address by their process id. The guest's starts first, and must still not be rank 0.
    until(lambda: psutil.Process(host.pid).children() and Path("run/config.yaml").exists())
    signal_all(host, signal.SIGSTOP)
    guest = cli.start(*words, env=path | {"GUEST": "1"})
    until(lambda: len(psutil.Process(guest.pid).children(recursive=True)) > 1)
    signal_all(host, signal.SIGCONT)
    trains_on(2)
    Path("freeze").touch()
    until(lambda: not Path("freeze").exists())
    assert Path("rank-1-is-frozen").exists()
    signal_all(guest, signal.SIGSTOP)
    trains_on(1)
    next(each for each in psutil.Process(guest.pid).children(recursive=True) if each.name() == "rank-1").resume()
    until(lambda: FAILURE_MARK in Path("run/logs/rank-1.log").read_text().rpartition(START_MARK)[2])
    trains_on(1)
    signal_all(guest, signal.SIGKILL)
    host.terminate()
    assert cli.finish(host)[0] == 143
    last = summary("run")["steps"]
    assert [record["step"] for record in records("run")] == list(range(1, last + 1))
    assert set(steps_saved("run")) == {f"step-{last - 1}", f"step-{last}"}


class Renamed(Net):
    """In step 3, its folder gets another name, and a finished run takes the old one."""

    crashes = False

    def misbehave(self, model):
        self.move("run", "moved")
        shutil.copytree("other", "run")
        if self.crashes:
            raise KeyError("planted")

    def move(self, old, new):
        os.rename(old, new)


def same_files(a, b):
    a, b = ({path.relative_to(each): data for path, data in contents(each).items()} for each in (a, b))
    return a == b


@pytest.mark.parametrize("crashes", [False, True])
def test_a_renamed_run_goes_on_in_its_own_folder(train, crashes):
    other, recipe = train(Net(), *JOB, run_dir="other"), Renamed(fault=True, once="once")
    recipe.crashes = crashes
    moved = train(recipe, *JOB, run_dir="run", max_restarts=1, report=True)
    assert same_files("run", "other") and moved.run_dir == Path("moved").absolute()
    assert same_weights(moved, other) and column(moved, "step") == [1, 2, 3, 4, 5, 6]
    assert "step-6" in steps_saved("moved") and Path("moved/report.html").exists()


def test_a_run_whose_folder_is_gone_fails_and_leaves_the_new_one_alone(run, train):
    class Removed(Renamed):
        def move(self, old, new):
            shutil.rmtree(old)

    train(Net(), *JOB, run_dir="other")
    assert "no longer belongs to this run" in run(Removed(fault=True), *JOB, run_dir="run").error
    assert same_files("run", "other")
