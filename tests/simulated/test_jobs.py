"""Whole jobs with `device=simulated`."""

import inspect
import json
import sys
from pathlib import Path

import pytest
import torch

from launcher import Refusal
from launcher.cli.main import main
from launcher.launch.forkserver.client import warm_servers
from launcher.sweep import sweep
from tests.toys import Net, Toy, column, target, weight

pytestmark = pytest.mark.simulated


def line_of(method, text):
    lines, first = inspect.getsourcelines(method)
    return first + next(index for index, line in enumerate(lines) if text in line)


class Where(Toy):
    def loss(self, model, batch):
        loaded = any(name.startswith("launcher.simulated") for name in sys.modules)
        return model(batch).mean(), {"gpu": batch.device.index or 0, "cuda": batch.is_cuda, "loaded": loaded}


def test_each_slot_has_its_own_gpu_and_everything_says_simulated(toy, capsys):
    run = toy(Where([1.0] * 30), device="simulated", slots=10, global_batch_size=10, report=True)
    assert column(run, "gpu") == [4.5] * 3 and column(run, "cuda") == [1] * 3 and weight(run) == pytest.approx(-3)
    assert run.summary["device"] == "simulated" and "simulated GPUs" in (run.run_dir / "report.html").read_text()
    output = capsys.readouterr().out
    assert "10 slots, simulated GPUs" in output and "s on the CPU, with simulated GPUs" in output
    assert run.summary["device_calls"]["syncs"] == 1
    assert run.summary["device_calls"]["collectives"] == 2  # the gradients, and the decision about the step


def test_auto_never_chooses_it_and_no_other_run_imports_it(toy):
    run = toy(Where(), device="auto")
    assert run.summary["device"] == "cpu" and column(run, "loaded") == [0] and "device_calls" not in run.summary


class MakesACpuTensor(Toy):
    def loss(self, model, batch):
        return (model(batch) * torch.ones(len(batch))).mean()


def test_a_cpu_tensor_in_the_loss_fails_at_the_users_line(run):
    assert run(MakesACpuTensor()).status == "completed"
    error = run(MakesACpuTensor(), device="simulated").error
    assert f'test_jobs.py", line {line_of(MakesACpuTensor.loss, "torch.ones")}, in loss' in error
    assert "found at least two devices" in error


class CallsItem(Toy):
    def loss(self, model, batch):
        loss = model(batch).mean()
        if batch.device.index == 1:
            self.classes = torch.unique(batch)
        return loss, {"value": loss.item()}


def test_the_users_lines_that_wait_for_the_device_are_named_once(toy, capsys):
    run = toy(CallsItem(validation=[1.0]), "validate.every=1", device="simulated", global_batch_size=2)
    lines = [f"{__file__}:{line_of(CallsItem.loss, text)}" for text in (".item()", "unique")]
    assert run.summary["sync_lines"] == lines and run.summary["device_calls"]["syncs"] == 2
    output = capsys.readouterr().out
    assert [output.count(f"{line} makes the host wait") for line in lines] == [1, 1] and "loss.item()}" in output


class NeedsMemory(Toy):
    """Each example takes 1 MiB."""

    def loss(self, model, batch):
        return model(batch[:, None].expand(-1, 2**18)).mean()


def test_the_memory_limit_is_met_and_auto_shrinks_the_micro_batch(run, toy, capsys):
    job = {"device": "simulated", "slots": 1, "global_batch_size": 16, "simulated_memory_gb": 12 / 1024}
    error = run(NeedsMemory([1.0] * 16), **job).error
    assert "CUDA out of memory" in error and "micro_batch_size=auto" in error
    assert weight(toy(NeedsMemory([1.0] * 16), micro_batch_size="auto", **job)) == pytest.approx(-1)
    assert "Out of memory at micro_batch_size=16" in capsys.readouterr().out


def test_visible_devices_limit_the_slots_of_device_cuda(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(Refusal, match="Use slots=1, or let the workers share"):
        run(Toy(), device="cuda")


def test_a_killed_rank_resumes_to_the_same_bits(train):
    job = ("device=simulated", "amp.level=O1", "global_batch_size=8", "max_length.steps=6", "checkpoint.every=2")
    killed = train(Net(dropout=0.3, norm=True, fault="SIGKILL", at_call=5, once="once"), *job, max_restarts=1)
    assert killed.summary["restarts"] == 1
    assert killed.summary["checksum"] == train(Net(dropout=0.3, norm=True), *job).summary["checksum"]


LOOP = """
import torch, launcher

with launcher.join() as team:
    model = torch.nn.Linear(1, 1, bias=False).to(team.device)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = launcher.Trainer(model, optimizer, team, amp=launcher.AMPConfig.fp16_static(8))
    for step in launcher.Loader(torch.arange(4.0)[:, None], team, global_batch_size=4):
        trainer.step(step, lambda model, batch: model(batch).mean())
    assert model.weight.device == torch.device("cuda", team.rank) and model.weight.item() == -1.5
"""


def test_a_hand_written_loop(train):
    Path("loop.py").write_text(LOOP)
    assert train("script=loop.py", device="simulated").summary["device"] == "simulated"


@pytest.mark.parametrize(
    "job",
    [
        "recipe=mnist recipe.n_filters1=4 recipe.n_filters2=8",
        "recipe=gpt global_batch_size=4",
        "recipe=gan recipe.width=16",
        pytest.param("recipe=contrastive recipe.width=4", marks=pytest.mark.long),
    ],
)
def test_built_in_recipes_wait_for_the_device_once_per_optimizer(train, job):
    summary = train(
        *job.split(), "amp.level=O1", "amp.init_scale=256", "max_length.steps=4", device="simulated"
    ).summary
    assert summary["sync_lines"] == [] and summary["device_calls"]["syncs"] == (2 if "gan" in job else 1)


def test_a_sweep_over_devices(monkeypatch):
    servers = warm_servers()
    monkeypatch.setattr(servers, "close", lambda: None)
    monkeypatch.setattr(sweep, "shared_servers", lambda: servers)
    assert main(["-m", target("Net"), "device=cpu,simulated", "slots=2", "hydra.sweep.dir=sweep"]) == 0
    cpu, gpu = (json.loads(Path(f"sweep/{number}/summary.json").read_text()) for number in (0, 1))
    assert (cpu["device"], gpu["device"]) == ("cpu", "simulated") and gpu["objective"] == pytest.approx(
        cpu["objective"], rel=1e-4
    )


@pytest.mark.long
def test_compile_traces_and_says_that_it_generates_no_kernels(toy, capsys):
    assert weight(toy(Toy(), device="simulated", compile=True)) == -1
    assert "generates no kernels" in capsys.readouterr().out
