"""Batches on their way to a GPU."""

import threading
from collections import UserDict

import numpy as np
import pytest
import torch

from launcher.data.batches import MicroBatch
from launcher.data.micro_batches import MicroBatcher, collate
from launcher.data.plan import PlannedBatch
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


class Graph:
    """Its `to` takes no `non_blocking`, and leaves `sizes` on the CPU."""

    def __init__(self):
        self.parts, self.sizes, self.root = {"x": torch.ones(3)}, torch.tensor([3]), self

    def to(self, device):
        self.parts["x"] = self.parts["x"].to(device)
        return self


class InPlace:
    __slots__ = ("parts", "sizes")

    def __init__(self):
        self.parts, self.sizes = {"x": torch.ones(3)}, torch.tensor([3])

    def to(self, device):
        self.parts["x"] = self.parts["x"].cuda(device, False)


class Outer(Graph):
    def __init__(self):
        self.inner = Graph()

    parts, sizes = property(lambda self: self.inner.parts), property(lambda self: self.inner.sizes)

    def to(self, device):
        self.inner.to(device)
        return self


@pytest.mark.simulated
@pytest.mark.gpus(1)
@pytest.mark.parametrize("kind", [Graph, InPlace, Outer])
@pytest.mark.parametrize(
    ("wrap", "find"),
    [
        (lambda graph: graph, lambda batch: batch),
        (lambda graph: (graph, torch.ones(1)), lambda batch: batch[0]),
        (lambda graph: UserDict(views=[graph]), lambda batch: batch["views"][0]),
    ],
    ids=["alone", "tuple", "nested"],
)
def test_an_object_with_a_to_method_is_pinned_and_moved_without_a_sync(kind, wrap, find):
    from launcher.simulated.calls import device_calls

    micro = MicroBatch(wrap(kind()), 1, 0, 0).pin_memory()
    before = device_calls().syncs
    moved = find(micro.on(torch.device("cuda", 0)))
    assert device_calls().syncs == before
    assert moved.parts["x"].is_cuda and moved.parts["x"].sum() == 3 and moved.sizes.is_cpu
    find(micro.on(torch.device("cpu"))).parts["x"].zero_()
    kept = find(micro.batch).parts["x"]
    assert kept.is_pinned() and kept.sum() == 3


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


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: torch.utils.data.Subset(data, [2, 0, 1, 2])])
def test_a_tensor_dataset_is_read_without_a_tensor_for_each_example(wrap, monkeypatch):
    data = wrap(torch.utils.data.TensorDataset(ROWS[:, None], ROWS[:, 0].long()))
    expected = torch.utils.data.default_collate([data[2], data[0]])
    monkeypatch.delattr(torch.utils.data.TensorDataset, "__getitem__")
    batcher = MicroBatcher(2, 2, 0, 1, 0, "train", collate, None, collate_is_default=True)
    (micro,) = batcher.read_indexed(data, PlannedBatch(0, 0, np.array([2, 0]), [(0, 2)])).micro_batches
    torch.testing.assert_close(micro.batch, expected, rtol=0, atol=0, check_stride=True)
