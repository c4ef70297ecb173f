"""Batches on their way to a GPU."""

import threading

import pytest
import torch

from launcher.data.batches import MicroBatch
from tests.toys import Toy, column, weight

ROWS = torch.arange(12.0).reshape(3, 4)


@pytest.mark.gpus(1)
@pytest.mark.parametrize(
    "tensor",
    [ROWS[0].expand(3, 4), ROWS.flatten().unfold(0, 3, 1), ROWS[:, ::2], ROWS.T, ROWS[:0], ROWS[1, 1], ROWS > 3],
    ids=["expanded", "overlapping", "gaps", "transposed", "empty", "scalar", "bool"],
)
def test_a_tensor_with_any_strides_is_pinned(tensor):
    pinned = MicroBatch({"x": tensor}, 1, 0, 0).pin_memory().batch["x"]
    assert torch.equal(pinned, tensor) and (pinned.is_pinned() or not tensor.numel())


class Expanded(Toy):
    """Also reports which GPU was current in the thread that pinned the batch, and whether that was the main one."""

    def build_model(self):
        pin = torch.Tensor.pin_memory

        def watched(tensor):
            self.gpu, self.main = torch.cuda.current_device(), threading.current_thread() is threading.main_thread()
            return pin(tensor)

        torch.Tensor.pin_memory = watched
        return super().build_model()

    def collate(self, examples):
        return super().collate(examples)[:, None].expand(-1, 4)

    def loss(self, model, batch):
        return model(batch).mean(), {"own_gpu": self.gpu == batch.device.index, "main": self.main}


@pytest.mark.gpus(2)
@pytest.mark.parametrize("workers", [0, 1])
def test_an_expanded_batch_trains_and_each_rank_pins_it_for_its_own_gpu(toy, workers):
    run = toy(Expanded([1, 2, 3, 6]), f"loader.workers={workers}", device="cuda", global_batch_size=4)
    assert (weight(run), column(run, "own_gpu"), column(run, "main")) == (-3, [1], [1 - workers])
