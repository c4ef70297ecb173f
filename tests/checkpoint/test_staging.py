"""The memory into which a save copies the state."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from launcher.checkpoint.staging import Staging
from launcher.training.duties import interval
from launcher.training.duties.timing import Timing
from tests.toys import Toy, column


def test_reserving_leaves_the_copy_that_is_being_written_alone():
    # A run whose first step is skipped may save before its first update, which is when it reserves.
    staging, tensors = Staging(), {"w": torch.full((100_000,), 1 / 3)}
    copies = staging.copy(tensors)
    staging.reserve(tensors)
    staging.copy({})  # This waits for the thread that reserves.
    assert torch.equal(copies["w"], tensors["w"])


class Large(Toy):
    """Records whether memory was reserved before each step. By the clock of its worker, each pass takes a minute."""

    now, has_reserved = 0, False

    def build_model(self):
        model = super().build_model()
        model.large = nn.Parameter(torch.zeros(9_000_000), requires_grad=False)
        Staging.reserve = lambda *_: setattr(self, "has_reserved", True)
        interval.time, Timing.is_due = SimpleNamespace(monotonic=lambda: self.now), lambda _: True
        return model

    def loss(self, model, batch):
        self.now += 60
        return model(batch).mean(), {"reserved": self.has_reserved}


@pytest.mark.parametrize("every, since", [("100", 2), ("10m", None), ("5m", 4), ("3m", 3)])
def test_memory_is_reserved_only_for_a_save_that_is_likely_to_come(toy, every, since):
    run = toy(Large(), "slots=2", "global_batch_size=2", f"checkpoint.every={every}")
    assert column(run, "reserved") == [since is not None and step >= since for step in (1, 2, 3, 4)]
