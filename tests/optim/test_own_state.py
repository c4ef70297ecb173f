"""An optimizer whose own `state_dict` a checkpoint cannot hold."""

import threading

import pytest
import torch

from launcher import Phase
from tests.toys import Toy


class Locked(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"lock": threading.Lock()}


@pytest.mark.long
def test_it_is_refused_at_the_first_step(run):
    class Locking(Toy):
        def phases(self, model):
            return [Phase("main", model, self.loss, optimizer=Locked)]

    failed = run(Locking(), global_batch_size=2, slots=1)
    assert "lock" in failed.error and not failed.metrics("train")
