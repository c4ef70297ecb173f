"""The benchmark's part `gpu`: each tool is timed alone on the same job, and the tables hide nothing."""

import os
import sys
from pathlib import Path

import pytest

from scripts.bench.gpu import print_tables, problems
from scripts.bench.turns import Command, Outcome, run_in_turns

CHECKOUT = Path(__file__).parents[2]


def rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]


def outcome(milliseconds, last_loss=1.0, replayed=90, reason=None):
    graphs = {"replayed": replayed, "eager": 100 - replayed, "reason": reason}
    return Outcome([milliseconds], 3.0, last_loss, {"cuda_graphs": graphs})


def test_a_ratio_is_to_the_fastest_peer_that_ran(capsys):
    peers = {"plain": outcome(30), "accelerate": outcome(27), "lightning": "lightning is not installed"}
    print_tables({"bert": peers | {"launcher": outcome(32), "graphs": outcome(9)}})
    printed = rows(capsys.readouterr().out)
    assert printed[1] == ["bert", "30.00", "27.00", "lightning is not installed", "32.00", "9.00"]
    assert printed[-2:] == [
        ["bert", "launcher", "plain", "0.94", "0.95", "MISSED", ""],
        ["bert", "graphs", "accelerate, of only 2 of the 4 peers", "3.00", "2.70", "met", "90 replayed, 10 eager"],
    ]


def test_a_failure_another_loss_and_an_eager_run_are_named(capsys):
    row = {"plain": outcome(1), "accelerate": "failed", "lightning": outcome(1, last_loss=2.0)}
    row |= {"trainer": outcome(1, last_loss=1.1), "graphs": outcome(1, replayed=0, reason="It reads\n  progress.")}
    assert list(problems({"bert": row})) == [
        "bert, accelerate failed",
        "bert, lightning does not train as the others do",
        "bert, graphs ran eagerly",
    ]
    print_tables({"bert": row})
    assert rows(capsys.readouterr().out)[-1][-1] == "0 replayed, 100 eager: It reads progress."


# It gives the other program's state during its turn in the place of a time.
TIMED = """
import json, os, pathlib, psutil, sys, time
def wait(condition):
    for _ in range(3000):
        if condition(): return
        time.sleep(0.01)
other = pathlib.Path(sys.argv[1])
wait(lambda: other.exists() and other.read_text())
open("ready", "w").close()
wait(lambda: os.path.exists("go"))
process = psutil.Process(int(other.read_text()))
wait(lambda: process.status() == "stopped")
result = {"milliseconds": [process.status()], "first_loss": 1, "last_loss": 0}
pathlib.Path("result.json").write_text(json.dumps(result))
other.unlink()
"""
COMPILING = """
import os, pathlib, sys, time
file = pathlib.Path(sys.argv[1])
file.write_text(str(os.getpid()))
while file.exists(): time.sleep(0.01)
exit("no compiler")
"""


def test_the_others_stand_still_during_a_turn_and_a_failure_stops_nothing(tmp_path):
    programs = {"timed": TIMED, "compiling": COMPILING}
    commands = [Command(("job", n), [sys.executable, "-c", p, str(tmp_path / "pid")], 1) for n, p in programs.items()]
    ended = {command.name[1]: result for command, result in run_in_turns(commands, at_once=2, gib=2)}
    assert ended == {"timed": Outcome(["stopped"], 1, 0), "compiling": "Its exit status is 1.\nno compiler\n"}


def test_commands_that_do_not_fit_the_gpu_together_run_one_after_another(tmp_path):
    alone = "import os, sys, time; os.mkdir(sys.argv[1]); time.sleep(0.3); os.rmdir(sys.argv[1]); exit(7)"
    commands = [Command(("job", name), [sys.executable, "-c", alone, str(tmp_path / "gpu")], 3) for name in "ab"]
    assert [text for _, text in run_in_turns(commands, at_once=2, gib=5)] == ["Its exit status is 7.\n"] * 2


@pytest.mark.long
@pytest.mark.simulated
def test_a_plain_loop_and_the_launcher_train_the_same_tiny_jobs(cli):
    pytest.importorskip("peft")
    words = "gpu", "--jobs", "lora", "resnet", "--columns", "plain", "launcher", "--repeats", "1"
    path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    status, output = cli(*words, module="scripts.bench", env={"PYTHONPATH": path})
    assert status == 0, output
    times, losses = rows(output)[1:3], rows(output)[4:6]
    assert all(float(cell) > 0 for row in times for cell in row[1:])
    for _, plain, ours in losses:  # These two have no dropout.
        first, last = map(float, plain.split(" → "))
        assert last < first - 0.3
        assert [*map(float, ours.split(" → "))] == pytest.approx([first, last], abs=0.1)
    assert not cli.leftovers()
