"""What a terminal, a shell or a scheduler does to a run: hang-ups, Ctrl-Z, closed streams and time limits."""

import io
import os
import pty
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from launcher import Refusal
from launcher.lifetime import catching_stops
from launcher.reporting.terminal import Display
from tests.checkpoint.test_resume import steps_saved
from tests.launch.test_faults import ENDLESS
from tests.toys import Net, Toy, records, summary, target, until


def trains_on(folder="run"):
    step = len(records(folder))
    until(lambda: len(records(folder)) > step + 3)


@pytest.mark.parametrize(("before", "caught"), [(signal.SIG_DFL, [signal.SIGHUP]), (signal.SIG_IGN, [])])
def test_sighup_is_a_stop_signal_unless_it_was_ignored(before, caught):
    received, original = [], signal.signal(signal.SIGHUP, before)
    try:
        with catching_stops(received.append):
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, original)
    assert received == caught


@pytest.mark.long
def test_under_nohup_no_process_stops_for_sighup(cli):
    launcher = cli.start(*ENDLESS, prefix=["nohup"])
    trains_on()
    for process in cli.processes():
        process.send_signal(signal.SIGHUP)
    trains_on()
    launcher.terminate()
    assert cli.finish(launcher)[0] == 143


@pytest.mark.long
def test_a_run_outlives_its_terminal_and_sighup_saves(cli):
    terminal, device = pty.openpty()
    launcher = subprocess.Popen(
        [sys.executable, "-m", "launcher", *ENDLESS, "device=cpu", "report=true"],
        env={**os.environ, "TEST_MARK": cli.mark, "TERM": "xterm"},
        **dict.fromkeys(["stdin", "stdout", "stderr"], device),
        start_new_session=True,
    )
    os.close(device)
    shown = b""
    while b"skips" not in shown:
        shown += os.read(terminal, 4096)
    os.close(terminal)
    step = len(records("run"))
    until(lambda: len(records("run")) > step + 30)
    launcher.send_signal(signal.SIGHUP)
    assert launcher.wait(180) == 129 and summary("run")["status"] == "stopped" and Path("run/report.html").exists()
    assert steps_saved("run") == [f"step-{summary('run')['steps']}"]


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), BrokenPipeError(), ValueError("closed file")])
def test_a_display_never_raises(monkeypatch, error):
    class Terminal(io.StringIO):
        writes = 0

        def isatty(self):
            return True

        def write(self, text):
            self.writes += 1
            raise error

    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal()
    display = Display(terminal, terminal)
    display.line("before the bar")
    display.show(SimpleNamespace(step={"step": 2}, start={"step": 0, "total_steps": 2}, skipped=0, timing={}))
    display.warn("above the bar")
    display.close()
    assert terminal.writes >= 4


@pytest.mark.long
def test_a_run_with_closed_standard_streams_completes(cli):
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    assert cli(target("Net"), "slots=2", "run_dir=run", prefix=closing) == (0, "")
    assert summary("run")["status"] == "completed" and Path("run/.lock").read_bytes() == b""
    assert cli("slots=0", prefix=closing) == (2, "")


# As a shell does, it starts the job in a process group of its own. The kernel suspends no job that has no shell.
SHELL = "import os, subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], preexec_fn=os.setpgrp))"


@pytest.mark.long
def test_ctrl_z_pauses_the_workers_and_fg_continues_them(cli):
    def are_paused():
        ranks = [each for each in cli.processes() if each.name().startswith("rank-")]
        loaders = [child for each in ranks for child in each.children()]
        return [each.status() for each in [launcher, *ranks, *loaders]] == [psutil.STATUS_STOPPED] * 5

    shell = cli.start("-c", SHELL, "-m", "launcher", *ENDLESS, "loader.workers=1", module=None)
    trains_on()
    (launcher,) = psutil.Process(shell.pid).children()
    for _ in range(2):
        os.killpg(launcher.pid, signal.SIGTSTP)
        until(are_paused)
        os.killpg(launcher.pid, signal.SIGCONT)
        trains_on()
    os.killpg(launcher.pid, signal.SIGTSTP)
    until(are_paused)
    launcher.kill()
    assert not cli.leftovers()


@pytest.mark.long
def test_at_its_time_limit_a_submitit_job_saves_and_is_requeued(cli):
    def task():
        for each in cli.processes():
            with suppress(psutil.Error):
                if "submitit.core._submit" in each.cmdline():
                    return each

    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    Path("gated.py").write_text(
        "import os, time\nfrom tests.toys import Toy\n\n"
        "class Gated(Toy):\n"
        "    def loss(self, model, batch):\n"
        "        time.sleep(0 if os.path.exists('requeued') else 0.5)\n"
        "        return super().loss(model, batch)\n"
    )
    words = ("recipe=gated.py:Gated", "slots=1", "max_length.steps=500", "report=false", 'hydra.sweep.dir="o\'q, c"')
    sweep = cli.start("-m", *words, "hydra/launcher=submitit_local", env={"PYTHONPATH": str(Path(__file__).parents[2])})
    folder = Path("o'q, c/0")
    until(lambda: records(folder) or sweep.poll() is not None, 180)
    assert sweep.poll() is None, cli.finish(sweep)[1]
    task().send_signal(signal.SIGUSR2)
    until((folder / "summary.json").exists)
    Path("requeued").touch()
    code, output = cli.finish(sweep)
    events = records(folder, "events.jsonl")
    assert code == 0 and [each.get("status") for each in events] == [None, "stopped", None, "completed"], output
    assert events[2]["step"] > 0 and [each["step"] for each in records(folder)] == list(range(1, 501))


def test_escape_characters_in_a_metrics_name_do_not_reach_the_terminal(run, capsys):
    names = ["\x1b[2Ja\x07", "two\nlines", "[/bold]", "\ud800", "größe"]

    class Named(Toy):
        def loss(self, model, batch):
            return model(batch).mean(), dict.fromkeys(names, 1.0)

    result = run(Named(validation=[1]), slots=1, report=True)
    assert [result.validation[name] for name in names] == [1] * 5 and (result.run_dir / "report.html").exists()
    assert r"\x1b[2Ja\x07 1, two\nlines 1, [/bold] 1, \ud800 1, größe 1" in capsys.readouterr().out
    assert "\x1b" not in run(Named(validation=[1]), "objective.metric=other", slots=1).error


def test_a_late_refusal_does_not_delete_the_training(run):
    class Refusing(Net):
        def export(self, model, folder):
            raise Refusal("Nowhere to export to.")

    with pytest.raises(Refusal, match="Nowhere to export to"):
        run(Refusing(), run_dir="run", slots=1)
    assert steps_saved("run") == ["step-1"] and Path("run/config.yaml").exists()
    assert (summary("run")["status"], summary("run")["steps"]) == ("failed", 1)


@pytest.mark.parametrize("limit", [8, 32])
def test_a_limit_of_open_files_that_is_too_low_is_refused(cli, limit):
    code, output = cli(*ENDLESS, "slots=4", prefix=["sh", "-c", f'ulimit -n {limit}; exec "$@"', "sh"])
    assert code == 2 and f"only {limit} files" in output and "`ulimit -n 4096`" in output and not Path("run").exists()


@pytest.mark.parametrize("opens", ["the recipe", "the checkpoint"])
def test_a_worker_that_runs_out_of_open_files_names_the_limit(run, opens):
    class Limited(Toy):
        def state_dict(self):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
            return {"text": Path(__file__).read_text()} if opens == "the recipe" else {}

    error = run(Limited(), slots=1).error
    assert "ulimit -n" in error and "disk" not in error
