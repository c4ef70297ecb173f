"""A run says where its time went, and which keys would help."""

import json
import re
import time

import pytest
import torch

from launcher.config.amp import AMPConfig
from launcher.config.schema import Config, Loading
from launcher.launch.monitor import RunMonitor
from launcher.reporting.limits import TimeSpent, describe_limit
from launcher.reporting.terminal import Display
from launcher.runs.folder import add_event
from tests.toys import Toy, rank, records


def line(*ranks, step=2, examples=100, items=100):
    """Each rank is its seconds for data, Python, the GPU and waiting."""
    data, host, device, wait = map(list, zip(*ranks, strict=True))
    times = {"data": data, "compute": [*map(sum, zip(host, device, strict=True))], "device": device, "wait": wait}
    return {"step": step, "steps": 1, "examples": examples, "items": items, "seconds": sum(ranks[0]), **times}


def described(*ranks, reason=None, **settings):
    config = Config(**{"device": "cuda", "slots": len(ranks)} | settings)
    return describe_limit(TimeSpent().plus(line(*ranks)), config, {"reason": reason})


def test_the_line_has_the_parts_that_the_job_has():
    assert described((1, 3, 4, 2), (1, 3, 4, 2)) == (
        "Speed: 10 examples/s. Time: 10% reading data, 30% Python, 40% waiting for the GPU, "
        "20% waiting for other ranks. Try amp.level=O1 or compile=true."
    )
    assert "Time: 10% reading data, 90% computing. Try compile=true." in described((1, 9, 0, 0), device="cpu")


DATA, PYTHON, GPU, WAIT = (8, 2, 0, 0), (1, 8, 1, 0), (1, 5, 4, 0), (1, 1, 1, 7)


@pytest.mark.parametrize(
    ("times", "settings", "keys"),
    [
        (DATA, {}, ["loader.workers=4"]),
        (DATA, {"loader": Loading(workers=4, read_ahead=False)}, ["loader.workers=8", "loader.read_ahead=true"]),
        (PYTHON, {}, ["cuda_graphs=true", "compile=true"]),
        (PYTHON, {"cuda_graphs": True}, ["compile=true"]),
        (PYTHON, {"reason": "the loss reads progress"}, ["compile=true"]),
        (PYTHON, {"shard_model": True, "compile": True}, []),
        (GPU, {"amp": AMPConfig(level="O1")}, ["compile=true"]),
        (WAIT, {}, ["aggregation_frequency=2", "gradient_compression=bf16"]),
        (WAIT, {"aggregation_frequency": 4, "device": "cpu"}, []),
        (WAIT, {"amp": AMPConfig(level="O3"), "gradient_compression": "fp16"}, []),
        (WAIT, {"shard_model": True, "nodes": 2, "rendezvous": "127.0.0.1:1"}, ["shard_model=node"]),
    ],
)
def test_the_advice_names_only_keys_that_could_help(times, settings, keys):
    assert re.findall(r"[\w.]+=\w+", described(times, times, **settings)) == keys


def test_a_slow_rank_is_named_with_its_own_limit():
    text = described((1, 1, 0, 8), (9, 1, 0, 0), (1, 1, 0, 8))
    assert text.endswith("Rank 1 was busy 5.0 times as long as the others' median. Try loader.workers=4.")
    assert "Rank" not in described((0, 1, 0, 99), (0, 2, 0, 98))  # It costs the other only 1%.


def test_idle_slots_are_blamed_on_the_size_of_the_micro_batches():
    ranks = (0, 10, 0, 0), (0, 1, 0, 9)
    assert described(*ranks, micro_batch_tokens=1024).endswith("or a smaller micro_batch_tokens.")
    assert described(*ranks, micro_batch_size=64).endswith("or a smaller micro_batch_size.")
    assert described(*ranks, micro_batch_size=32).endswith("or compile=true.")


def test_a_run_that_ends_between_two_looks_shows_the_rate_of_its_own_steady_steps(tmp_path, capsys):
    monitor = RunMonitor(Config(run_dir=str(tmp_path), device="cpu"), Display(), True, 0.0)
    add_event(tmp_path, "start", step=1, total_steps=3, world_size=1, validated=True)
    older = {"step": 1, "steps": 1, "examples": 1, "seconds": 50, "data": [0], "compute": [50], "wait": [0]}
    files = {
        "timing.jsonl": [older, line((0, 90, 0, 0)), line((3, 1, 0, 0), step=3, items=8000), {"step": 4}],
        "metrics.jsonl": [{"kind": "train", "step": 3, "loss": 1}, {"kind": "validation", "step": 3, "loss": 1}],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    monitor.update()
    monitor.update()
    assert capsys.readouterr().out.splitlines()[1:] == [
        "step 3/3  loss 1  scale 1  skips 0  25 examples/s  2,000 items/s  0:00:00 left",
        "validation at step 3: loss 1",
        "Reading data takes 75% of the time. Try loader.workers=4.",
    ]


class Sleepy(Toy):
    """Three items per example. From the second step, the last rank spends `seconds` per step in `place`."""

    def __init__(self, place, seconds=0.1, steps=5, slots=1):
        super().__init__([[1.0] * 3] * 2 * steps)
        self.place, self.seconds, self.slow = place, seconds, slots - 1

    def collate(self, examples):
        time.sleep(self.seconds * (self.place == "data"))
        return super().collate(examples)

    def loss(self, model, batch):
        time.sleep(self.seconds * (self.place == "host" and rank() == self.slow))
        if self.place == "device":
            torch.cuda._sleep(int(self.seconds * 2e9))  # noqa: SLF001
        return super().loss(model, batch)


@pytest.mark.long
def test_slow_data_are_named_before_the_end(toy, capsys):
    run = toy(Sleepy("data", steps=60), slots=1, global_batch_size=2)
    early, end = r"Reading data takes \d+% of the time\. ", r"Speed: \d+ examples/s, \d+ items/s\. Time: .*\. "
    assert re.search(rf"(?s){early}Try loader.workers=4\..*step 60/60.*{end}Try loader.w", capsys.readouterr().out)
    assert run.summary["items_per_second"] == pytest.approx(3 * run.summary["examples_per_second"], rel=1e-3)
    assert run.summary["time_shares"]["data"] > 0.5 and run.summary["slow_rank"] is None
    assert sum(each["items"] for each in records(run.run_dir, "timing.jsonl")) == 60 * 2 * 3


def test_a_slow_rank_of_a_run_is_named(toy, capsys):
    assert toy(Sleepy("host", slots=3), slots=3, global_batch_size=3).summary["slow_rank"] == 2
    assert "Rank 2 was busy" in capsys.readouterr().out


@pytest.mark.gpus(1)
@pytest.mark.parametrize(("place", "key"), [("host", "cuda_graphs=true"), ("device", "amp.level=O1")])
def test_python_and_the_gpu_are_told_apart(toy, capsys, place, key):
    shares = toy(Sleepy(place), slots=1, device="cuda", global_batch_size=2).summary["time_shares"]
    assert max(shares, key=shares.get) == place and f"Try {key}" in capsys.readouterr().out
