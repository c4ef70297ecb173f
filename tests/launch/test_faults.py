"""Workers that raise, die, hang or are told to stop, and launchers that are."""

import os
import shlex
import signal
import time
from pathlib import Path

import psutil
import pytest

from launcher import Refusal
from launcher.lifetime import catching_stops
from tests.toys import Net, column, records, same_weights, summary, target, until

JOB = ("global_batch_size=8", "max_length.steps=8")
ENDLESS = (target("Net"), "recipe.pause=0.02", "slots=2", "max_length.steps=100000", "run_dir=run", "report=false")


@pytest.mark.long
def test_one_traceback_comes_last_and_names_the_rank(cli):
    code, output = cli(target("Net"), "slots=2", "recipe.fault=raise", *JOB, "run_dir=run")
    assert code == 1 and output.count("Traceback") == 1 and output.rstrip().endswith("KeyError: 'planted'")
    assert "Rank 1 failed:" in output and "launcher/training" not in output and not cli.leftovers()
    assert (
        summary("run")["status"] == "failed" and summary("run")["steps"] == 2 and "planted" in summary("run")["error"]
    )
    assert "planted" in Path("run/logs/rank-1.log").read_text() and "planted" in Path("run/report.html").read_text()


@pytest.mark.parametrize("exchange", ["auto", "ddp"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [("raise", "Rank 0 failed"), ("SIGKILL", "Rank 0 was killed by SIGKILL"), ("SIGSEGV", "in misbehave")],
)
def test_the_cause_is_reported_and_not_its_echo(run, capsys, fault, words, exchange):
    result = run(Net(fault=fault, at_rank=0), *JOB, slots=3, exchange=exchange)
    assert words in result.error and "peer" not in result.error and "Traceback" not in capsys.readouterr().out


@pytest.mark.parametrize("exchange", ["auto", "ddp"])
@pytest.mark.parametrize(("fault", "state"), [("SIGSTOP", "is frozen"), ("sleep", "is behind")])
def test_a_hang_names_the_rank_that_is_behind_and_shows_its_stack(run, fault, state, exchange):
    result = run(Net(fault=fault), *JOB, slots=3, timeout=1.5, exchange=exchange)
    assert result.error.startswith(f"Rank 1 {state}: no progress for timeout=1.5") and "in misbehave" in result.error
    assert not [child for child in psutil.Process().children(True) if child.name().startswith("rank-")]


def test_a_slow_start_is_no_hang(train):
    class Slow(Net):
        def build_model(self):
            time.sleep(2 * (os.environ["RANK"] == "1"))
            return super().build_model()

    assert train(Slow(), timeout=1).summary["restarts"] == 0


@pytest.mark.parametrize("method", ["prepare", "build_model"])
@pytest.mark.long
def test_a_start_that_never_ends_meets_its_own_limit(run, method):
    stuck = type("Stuck", (Net,), {method: lambda self: time.sleep(1000)})
    assert "startup_timeout=2" in run(stuck(), startup_timeout=2).error


@pytest.mark.parametrize("fault", ["raise", "SIGKILL", "SIGSTOP"])
def test_a_restart_ends_with_the_unbroken_run(train, fault):
    job = (*JOB, "checkpoint.every=2", "validate.every=3")
    unbroken = train(Net(dropout=0.2), *job)
    broken = train(Net(dropout=0.2, fault=fault, at_call=6, once="once"), *job, max_restarts=1, timeout=3)
    assert broken.summary["restarts"] == 1 and same_weights(broken, unbroken)
    assert (broken.run_dir / "metrics.jsonl").read_text() == (unbroken.run_dir / "metrics.jsonl").read_text()
    assert [event["kind"] for event in records(broken.run_dir, "events.jsonl")] == ["start", "restart", "start", "end"]


def test_restarts_run_out(run):
    result = run(Net(fault="raise"), *JOB, max_restarts=2)
    assert (result.exit_code, result.summary["restarts"]) == (1, 2)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_one_worker_has_all_finish_the_step_and_save(run, train, name):
    job = (*JOB, "validate.every=3", "loader.workers=1")
    recipe = Net(dropout=0.2, fault=name, once="once")
    stopped = run(recipe, *job)
    assert (stopped.status, stopped.exit_code, stopped.summary["steps"]) == ("stopped", 128 + getattr(signal, name), 3)
    resumed, unbroken = train(recipe, resume=stopped.run_dir), train(recipe, *job)
    assert same_weights(resumed, unbroken) and resumed.metrics("validation") == unbroken.metrics("validation")
    assert column(resumed, "step", "validation") == [3, 6, 8]


def test_a_signal_that_a_wrapper_repeats_counts_once():
    caught = []
    with catching_stops(caught.append):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.1)
        signal.raise_signal(signal.SIGINT)
    assert caught == [signal.SIGINT] * 2


def test_the_end_of_the_grace_stops_at_once(run):
    class Stubborn(Net):
        def misbehave(self, model):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1000)

    assert run(Stubborn(fault=True), *JOB, grace_seconds=0.5).exit_code == 143


@pytest.mark.long
def test_a_signal_to_every_process_saves_and_the_printed_command_resumes(cli, run):
    launcher = cli.start(*ENDLESS, "loader.workers=1")
    until(lambda: len(records("run")) > 2)
    with pytest.raises(Refusal, match="in use"):
        run(resume="run")
    for process in cli.processes():
        process.send_signal(signal.SIGTERM)
    code, output = cli.finish(launcher)
    steps = summary("run")["steps"]
    assert code == 143 and f"Step {steps} is saved" in output and not cli.leftovers()
    command = shlex.split(output.partition("To resume: ")[2].splitlines()[0])
    assert cli(*command[3:], f"max_length.steps={steps + 2}")[0] == 0
    assert [line["step"] for line in records("run") if line["kind"] == "train"] == list(range(1, steps + 3))


@pytest.mark.long
def test_a_second_ctrl_c_stops_at_once(cli):
    launcher = cli.start(*ENDLESS, "recipe.fault=sleep", "grace_seconds=1000")
    until(lambda: len(records("run")) == 2)
    os.killpg(launcher.pid, signal.SIGINT)
    while "second Ctrl-C" not in launcher.stdout.readline():
        assert launcher.poll() is None
    time.sleep(0.2)
    os.killpg(launcher.pid, signal.SIGINT)
    assert cli.finish(launcher)[0] == 130 and summary("run")["status"] == "stopped" and not cli.leftovers()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_launcher_that_is_stopped_as_it_starts_leaves_nothing(cli, number):
    launcher = cli.start(*ENDLESS)
    until(lambda: len(cli.processes()) > 1)
    time.sleep(0.3)
    launcher.send_signal(number)
    assert cli.finish(launcher)[0] in (130, -9) and not cli.leftovers()


def test_nothing_listens_beyond_loopback_and_nothing_outlives_a_killed_launcher(cli):
    before = set(os.listdir("/dev/shm"))
    launcher = cli.start(*ENDLESS, "loader.workers=2")
    until(lambda: len(records("run")) > 2)
    sockets = [each for process in cli.processes() for each in process.net_connections() if each.status == "LISTEN"]
    assert sockets and {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    next(process for process in cli.processes() if process.name() == "rank-1").suspend()
    launcher.kill()
    assert not cli.leftovers()
    until(lambda: set(os.listdir("/dev/shm")) <= before)  # Another test may hold a file there for a moment.
