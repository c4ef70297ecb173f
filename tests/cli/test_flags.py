"""Each flag changes what its command does."""

import json
import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import pytest

import launcher
from launcher.cli import compare, doctor
from launcher.cli.main import main
from launcher.launch.forkserver.client import warm_servers
from tests.toys import Toy, target, write_files

long = pytest.mark.long


@pytest.fixture
def command(capsys, monkeypatch):
    """The command in this process, on the suite's warm server."""
    for tool in (compare, doctor):
        monkeypatch.setattr(tool, "shared_servers", lambda: nullcontext(warm_servers()))
    return lambda line: (main(shlex.split(line)), "".join(capsys.readouterr()))


class Shifted(Toy):
    """Its gradient is 1, whatever it adds to the loss. Its training data are 1, and its test data 5."""

    def __init__(self, shift=0.0):
        super().__init__()
        self.shift, self.data["test"], self.data["validation"] = shift, [5.0] * 2, [3.0] * 2

    def loss(self, model, batch):
        return model(batch).mean() + self.shift, {"x": batch.mean()}


SGD = "optimizer=sgd optimizer.lr=1 global_batch_size=2 device=cpu"
SHIFTED = f"recipe={__file__}:Shifted {SGD}"
# After step n, the weight is -n in the first job and -1.125 n in the second.
TWO_RATES = f"compare {SHIFTED} --variant '' --variant optimizer.lr=1.125"


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        pytest.param("", 1, "at step 1", marks=long),
        ("--tolerance 0.2 --steps 3", 0, "over 3 steps"),
        pytest.param("--tolerance 0.1", 1, "at step 1 (the tolerance is 0.1)", marks=long),
        ("--atol 0.3", 1, "at step 3"),
        ("--rtol 0.2", 0, "over 4 steps"),
    ],
)
def test_compare_takes_its_steps_and_its_tolerance_rtol_and_atol_from_flags(command, flags, status, words):
    got, output = command(f"{TWO_RATES} {flags}")
    assert got == status and words in output, output


def test_compare_looks_only_at_the_given_keys(command):
    status, output = command(
        f"compare {target('Net')} {SGD} --variant '' --variant optimizer.lr=2 --keys 0.bias --steps 1"
    )
    assert status == 1 and set(re.findall(r"\d\.(?:bias|weight)", output)) == {"0.bias"}


@pytest.mark.parametrize(("flag", "status"), [pytest.param("", 0, marks=long), ("--outputs", 1)])
def test_compare_sees_another_loss_with_the_same_gradient_only_in_the_outputs(command, flag, status):
    assert command(f"compare {SHIFTED} --variant '' --variant +recipe.shift=7 --steps 1 {flag}")[0] == status


@long
def test_compare_with_a_concurrency_of_1_computes_one_job_at_a_time(command):
    status, output = command(f"compare {target('Alone')} {SGD} --variant '' --variant '' --concurrency 1")
    assert status == 0, output


def test_evaluate_takes_the_given_split_and_weights(command, train):
    """The best weight is -1, and the last is -4."""
    run = train(None, *SHIFTED.split(), "validate.every=1", "objective.mode=max", slots=1)
    assert command(f"evaluate {run.run_dir} --split test --weights last --out metrics.json")[0] == 0
    metrics = json.loads(Path("metrics.json").read_text())
    assert (metrics["x"], metrics["loss"]) == (5, -4 * 5)


def test_calibrate_records_so_many_batches(command, one_thread):
    output = command(f"calibrate {target('Net')} {SGD} aggregation_frequency=2 --batches 6")[1]
    assert "Recording the range of each module in fp32, on 3 steps." in output


@long
@pytest.mark.simulated
def test_doctor_tries_simulated_gpus(command):
    status, output = command("doctor --simulated")
    assert status == 0 and "over simulated NCCL: 1 + 2 = 3" in output


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version", "slots=0"])
    assert capsys.readouterr().out == f"amp-launcher {launcher.__version__}\n"


def test_info_lists_the_files_in_use(command):
    write_files({"mine.yaml": "slots: 0"})
    status, output = command("--info all config=mine.yaml")
    assert status == 0 and output.startswith("search path:") and output.endswith("files:\n  mine.yaml\n")


def test_a_config_name_chooses_the_file_in_a_config_dir(command):
    write_files({"own/first.yaml": "seed: 11", "own/second.yaml": "seed: 22"})
    assert command("--config-dir own --config-name second --cfg job --package seed") == (0, "22\n")
