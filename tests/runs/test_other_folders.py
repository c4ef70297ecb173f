"""Run folders with odd names, with links in them, or that belong to someone else."""

import os
import shlex
import shutil
import signal
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from launcher import Refusal
from launcher.cli.main import main
from launcher.config.compose.composer import Request, compose
from launcher.config.compose.quoting import shell_override
from launcher.reporting.page import write_report
from launcher.reporting.terminal import Silent
from launcher.runs.resume import take_folder
from tests.toys import Toy, column, target

STORED = Path(__file__).parents[1] / "data/run-v1"
NAMES = [
    "o'q",
    "o,c",
    'a"b',
    "a b",
    "a\\",
    "a\\'b",
    "${x}",
    "\\${x}",
    "$HOME",
    "(a)",
    "[1]",
    "a=b",
    "größe",
    "a*",
    "%d",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_printed_path_is_read_back_as_that_path(tmp_path, name):
    (word,) = shlex.split(shell_override("run_dir", tmp_path / name))
    assert compose(Request([word])).config.run_dir == str(tmp_path / name)


def test_a_path_with_an_apostrophe_needs_no_quotes_for_hydra(tmp_path):
    assert compose(Request(["run_dir=o'q"])).config.run_dir == str(tmp_path / "o'q")


def test_the_printed_commands_work_in_a_folder_with_an_odd_name(run, train, capsys):
    class Stopped(Toy):
        def loss(self, model, batch):
            if model.w == 0:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().loss(model, batch)

    run(Stopped(), "max_length.steps=2", run_dir="o'q,c", slots=1)
    words = shlex.split(capsys.readouterr().out.partition("To resume: ")[2].splitlines()[0])
    assert column(train(Stopped(), *words[3:], "run_dir=null", slots=1), "step") == [1, 2]
    shutil.rmtree("o'q,c/checkpoints")
    with pytest.raises(Refusal) as refused:
        train(Stopped(), *words[3:], "run_dir=null")
    train(Toy(), shlex.split(refused.value.problems[0].fix)[-1], slots=1)
    assert main(["new", "o'q,c/net"]) == 0
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert compose(Request(words[3:])).config.recipe["_target_"] == f"{Path.cwd()}/o'q,c/net.py:Net"


LINKED = ["metrics.jsonl", "timing.jsonl", "events.jsonl", ".lock", ".owner", "..owner.partial", ".config.yaml.partial"]
OUTSIDE = '{"kind": "validation", "step": 1, "private": 1, "status": "private", "seconds": 1, "examples": 1}\n'


def link_to_outside(folder, names):
    Path("outside").mkdir()
    Path("outside/rank-0.log").write_text(OUTSIDE)
    for name in names:
        path = Path(folder, name)
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        path.parent.mkdir(exist_ok=True)
        path.symlink_to(Path("outside" if name == "logs" else "outside/rank-0.log").absolute())


@pytest.mark.parametrize("log", ["logs", "logs/rank-0.log"])
def test_a_resume_follows_no_link_out_of_the_folder(train, capsys, log):
    folder = train(Toy(), "max_length.steps=1", slots=1).run_dir
    link_to_outside(folder, [*LINKED, log])
    for place in (Path("copy"), folder):
        train(Toy(), "max_length.steps=2", slots=1, resume=folder, run_dir=place)
        assert not [path for path in place.rglob("*") if path.is_file() and b"private" in path.read_bytes()]
    assert os.listdir("outside") == ["rank-0.log"] and Path("outside/rank-0.log").read_text() == OUTSIDE
    assert "timing.jsonl was a link to" in capsys.readouterr().err


@pytest.mark.parametrize("log", ["logs", "logs/rank-0.log"])
def test_a_report_follows_no_link_out_of_the_folder(log):
    shutil.copytree(STORED, "run")
    link_to_outside("run", [*LINKED, "config.yaml", "summary.json", log])
    write_report([Path("run")], Path("report.html"))
    page = Path("report.html").read_text()
    assert "private" not in page and "were not read: config.yaml, summary.json, metrics.jsonl" in page


@pytest.fixture
def shared(monkeypatch):
    """A working directory that any user can reach, and a context in which permissions count, also for root."""

    @contextmanager
    def closed(path, mode):
        is_root = os.geteuid() == 0
        Path(path).chmod(mode)
        if is_root:
            os.seteuid(65534)
        try:
            yield
        finally:
            if is_root:
                os.seteuid(0)
            Path(path).chmod(0o777)

    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.chdir(folder)
        shutil.copytree(STORED, "run")
        Path(time.strftime("outputs/%Y-%m-%d")).mkdir(parents=True)
        for path in (Path(), *Path().rglob("*")):
            path.chmod(0o777)
        yield closed


@pytest.mark.parametrize(
    "path", ["run", "run/summary.json", "run/checkpoints", "run/checkpoints/*", "run/checkpoints/*/manifest.json"]
)
def test_an_unreadable_run_is_refused(shared, path):
    config, path = compose(Request(["resume=run"])).config, max(Path().glob(path))
    with shared(path, 0), pytest.raises(Refusal, match=r"Permission denied\.\n  Check the owner") as refused:
        take_folder(config, Silent().warn)
    assert str(path) in str(refused.value)


def test_an_unreadable_run_is_refused_as_its_config_is_composed(shared):
    compose(Request(["resume=run"]))
    with shared("run", 0), pytest.raises(Refusal, match=r"run/config\.yaml cannot be opened"):
        compose(Request(["resume=run"]))


def test_a_dated_folder_of_another_user_is_refused(shared):
    config = compose(Request([target("Toy")])).config
    with shared(next(Path("outputs").iterdir()), 0o555), pytest.raises(Refusal, match=r"denied\.\n.* with run_dir="):
        take_folder(config, Silent().warn)
