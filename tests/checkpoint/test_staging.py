"""The memory into which a save copies the state."""

import time

import pytest
import torch
from torch import nn

from launcher.checkpoint.staging import Staging
from tests.toys import Toy, column


def test_reserving_leaves_the_copy_that_is_being_written_alone():
    # A run whose first step is skipped may save before its first update, which is when it reserves.
    staging, tensors = Staging(), {"w": torch.full((100_000,), 1 / 3)}
    copies = staging.copy(tensors)
    staging.reserve(tensors)
    staging.copy({})  # This waits for the thread that reserves.
    assert torch.equal(copies["w"], tensors["w"])


class Large(Toy):
    """Records whether memory was reserved before each step. Step 2 takes `pause` seconds."""

    def __init__(self, pause):
        super().__init__()
        self.pause, self.has_reserved = pause, False

    def build_model(self):
        model = super().build_model()
        model.large = nn.Parameter(torch.zeros(9_000_000), requires_grad=False)
        Staging.reserve = lambda *_: setattr(self, "has_reserved", True)
        return model

    def loss(self, model, batch):
        time.sleep(self.pause * (self.progress.step == 2))
        return model(batch).mean(), {"reserved": self.has_reserved}


@pytest.mark.parametrize("every, pause, since", [("100", 0, 2), ("10m", 0, None), ("2s", 1.1, 4)])
def test_memory_is_reserved_only_for_a_save_that_is_likely_to_come(toy, every, pause, since):
    run = toy(Large(pause), "slots=2", "global_batch_size=2", f"checkpoint.every={every}")
    assert column(run, "reserved") == [since is not None and step >= since for step in (1, 2, 3, 4)]
