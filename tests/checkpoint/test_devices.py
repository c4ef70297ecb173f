"""The devices on which saved tensors come back."""

import re

import pytest
import torch

from launcher.checkpoint.serialization import encode, read_state
from launcher.checkpoint.staging import Staging
from launcher.checkpoint.tensor_file import write_tensors
from tests.toys import Toy, column, weight


class Stateful(Toy):
    """Its gradient in step n is n, from a counter on the batch's device."""

    total, on_cpu = None, torch.ones(1)

    def loss(self, model, batch):
        self.total = batch.mean() + (torch.zeros_like(batch[:1]) if self.total is None else self.total)
        assert self.total.device == batch.device and self.on_cpu.device.type == "cpu"
        return (model(batch) * self.total).mean()

    def state_dict(self):
        return {"total": self.total, "on_cpu": self.on_cpu}

    def load_state_dict(self, state):
        self.total, self.on_cpu = state["total"], state["on_cpu"]


@pytest.mark.gpus(2)
@pytest.mark.parametrize(("device", "slots"), [("cuda", 2), ("cuda", 1), ("cpu", 2)])
@pytest.mark.long
def test_a_recipes_tensors_come_back_on_the_ranks_device(toy, device, slots):
    first = toy(Stateful(), "max_length.steps=2", "ema.decay=0.5", device="cuda", global_batch_size=2)
    size = {"micro_batch_size": 2 // slots}
    resumed = toy(Stateful(), "max_length.steps=3", resume=first.run_dir, device=device, slots=slots, **size)
    assert column(resumed, "grad_norm") == [1, 2, 3]


@pytest.mark.gpus(1)
def test_the_target_of_a_non_blocking_copy_is_saved_after_it_has_arrived(toy):
    class Hasty(Stateful):
        def state_dict(self):
            return {"total": self.total.to("cpu", non_blocking=True), "on_cpu": self.on_cpu}

    result = toy(Hasty(), "max_length.steps=2", device="cuda", slots=1)
    assert read_state(result.run_dir / "checkpoints/step-2/state-0.safetensors")["recipe"]["total"] == 2
    assert weight(result) == -3


@pytest.mark.gpus(2, shared=False)
def test_only_tensors_from_a_gpu_go_to_the_device(tmp_path):
    gpu = torch.arange(3.0, device="cuda:0")
    tensors, metadata = encode({"gpu": [gpu], "cpu": torch.ones(1), "large": gpu}, re.compile(r"\.large"))
    write_tensors(tmp_path / "state", Staging().copy(tensors), metadata)
    back = read_state(tmp_path / "state", "cuda:1")
    assert [str(each.device) for each in (back["gpu"][0], back["cpu"], back["large"])] == ["cuda:1", "cpu", "cpu"]
    assert back["gpu"][0].tolist() == [0, 1, 2]
