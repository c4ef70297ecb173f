"""The command line as a user meets it."""

import os
import pty
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import yaml

from launcher.cli import check
from launcher.cli.main import main
from launcher.launch.forkserver.client import warm_servers
from tests.toys import records, summary, target


@pytest.fixture
def command(capsys, monkeypatch):
    """The command in this process. `check` uses the suite's warm server."""
    monkeypatch.setattr(check, "shared_servers", lambda: nullcontext(warm_servers()))
    return lambda line: (main(shlex.split(line)), "".join(capsys.readouterr()))


def test_a_refusal_exits_2_before_torch_is_imported_or_anything_is_written(cli):
    code, output = cli("-X", "importtime", "-m", "launcher", "amp.level=O3", "aggregation_frequency=4", module=None)
    assert code == 2 and "Use amp.level=O2, or aggregation_frequency=1." in output and "Traceback" not in output
    assert "torch" not in output and not Path("outputs").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chek", "Did you mean check?"),
        ("train.py", "Did you mean script=train.py?"),
        ("--slots 2", "KEY=VALUE"),
        ("slots=2 oops", "not an override"),
        ("--config-dir nowhere", "no such folder"),
        ("--config-name nothing", "no such config"),
        ("-- --epochs 3", "Add script="),
        ("check slot=2", "Did you mean slots?"),
        ("report nowhere", "no such folder"),
        ("new 9lives", "a letter"),
        ("new random", "A Python module has that name"),
    ],
)
def test_a_wrong_command_line_exits_2(command, line, words):
    code, output = command(line)
    assert code == 2 and words in output


def test_hydras_flags(command):
    assert yaml.safe_load(command("--cfg job amp=bf16 slots=2")[1])["amp"]["dtype"] == "bf16"
    assert yaml.safe_load(command("optimizer=sgd -c job -p optimizer")[1]) == {
        "_target_": "torch.optim.SGD",
        "lr": 0.01,
    }
    assert yaml.safe_load(command("--cfg hydra")[1])["hydra"]["launcher"]["_target_"].endswith("SlotLauncher")
    assert (
        "recipe: contrastive, finetune, gan, gpt, lightning, mnist" in command("--help")[1]
        and "hydra/sweeper" in command("--hydra-help")[1]
    )


def test_new_writes_a_recipe_that_runs_at_once_and_fills_the_run_folder(cli, command):
    code, output = command("new my-net")
    assert code == 0 and command("new my-net")[0] == 2
    code, output = cli(*shlex.split(output.splitlines()[-1])[3:], "amp.level=O1", "aggregation_frequency=2")
    banner = "Training MyNet on 2 slots, cpu, fp16 at O1, effective batch 128 (2 x 64), micro-batch 32."
    assert output.splitlines()[0] == banner
    assert code == 0 and "step 128/128  loss" in output and "\x1b" not in output
    (folder,) = Path("outputs").glob("*/*")
    assert summary(folder)["validation"]["accuracy"] > 0.9
    files = {"config.yaml", "metrics.jsonl", "summary.json", "model.safetensors", "report.html", "logs", "checkpoints"}
    assert files <= {path.name for path in folder.iterdir()} and (folder / "logs/rank-1.log").exists()
    assert sum(line["steps"] for line in records(folder, "timing.jsonl")) == 128
    assert command(f"report {folder} -o again.html")[0] == 0 and "Time by rank" in Path("again.html").read_text()


@pytest.mark.long
def test_a_terminal_gets_a_progress_bar():
    reader, terminal = pty.openpty()
    words = [sys.executable, "-m", "launcher", target("Net"), "recipe.pause=0.05", "max_length.steps=20", "device=cpu"]
    with subprocess.Popen(words, stdout=terminal, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}) as process:
        os.close(terminal)
        shown = b""
        with open(reader, "rb", 0) as screen, pytest.raises(OSError, match="Input/output"):
            while True:
                shown += screen.read(4096)
        assert process.wait(60) == 0
    assert all(part in shown.decode() for part in ("━", "step 20/20", "scale 1", "skips 0", "examples/s", "left"))


def test_check_runs_both_kinds_of_check_and_no_training(command):
    assert command("check slots=8 device=cpu amp.level=O1 aggregation_frequency=4")[0] == 0
    code, output = command("check recipe=tests.toys:Nett device=cpu")
    assert code == 2 and "Did you mean Net?" in output and not Path("outputs").exists()


@pytest.mark.long
def test_ops_prints_a_recipes_ops_and_the_lists(cli, command):
    code, output = cli("ops", "amp.level=O1", "amp.ops.fp32=[relu]")
    rows = [line.split()[:5] for line in output.splitlines()]
    assert (
        code == 0 and ["0", "conv2d", "low", "fp32", "fp16"] in rows and ["1", "relu", "fp32", "fp16", "fp32"] in rows
    )
    assert "widest" in command("ops --all")[1]


@pytest.mark.long
def test_doctor_tries_an_all_reduce(command):
    code, output = command("doctor")
    assert code == 0 and "1 + 2 = 3" in output and all(word in output for word in ("torch", "bf16", "shared memory"))
