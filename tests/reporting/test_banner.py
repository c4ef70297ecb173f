"""The banner says on how many GPUs the slots run, and where TF32 is on."""

import pytest
import torch

from tests.toys import Toy

pytestmark = pytest.mark.simulated


def test_the_banner_counts_the_gpus_and_names_tf32(toy, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    toy(Toy(), device="simulated", slots=8)
    output = capsys.readouterr().out
    assert "on 8 slots on 1 GPU, simulated GPUs, fp32 with TF32 convolutions, " in output.splitlines()[0]
    assert "has set TF32" not in output


class TurnsTf32OffAndFails(Toy):
    def build_model(self):
        torch.backends.cudnn.allow_tf32 = False
        return super().build_model()

    def loss(self, model, batch):
        raise KeyError("planted")


@pytest.mark.long
def test_the_recipes_own_tf32_is_named_and_a_failed_run_has_its_workers(run, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    summary = run(TurnsTf32OffAndFails(), device="simulated", slots=4, slots_per_gpu=2).summary
    output = capsys.readouterr().out
    assert "4 slots on 1 GPU (2 workers)" in output and "The recipe has set TF32 itself: off." in output
    assert (summary["status"], summary["world_size"], summary["workers"]) == ("failed", 4, 2)
