"""All ranks start from the weights of rank 0, however their own differ."""

import pytest
import torch
import torch.distributed as dist

from launcher.model.places import fingerprint
from tests.toys import Toy, column


class DiffersByRank(Toy):
    """Plain sums of the bits would not show these differences."""

    def build_model(self):
        model, rank = super().build_model(), dist.get_rank()
        model.register_buffer("constant", torch.full((2**20,), float(rank)))
        model.register_buffer("swapped", torch.tensor([rank, 1.0 - rank] + [0.0] * 8190))
        return model

    def loss(self, model, batch):
        return model(batch).mean(), {"constant": model.constant[0], "swapped": model.swapped[0]}


def test_constant_and_reordered_tensors_come_from_rank_0(toy):
    run = toy(DiffersByRank())
    assert column(run, "constant") == column(run, "swapped") == [0]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_a_fingerprint_sees_each_change_of_a_value_or_of_the_order(dtype):
    start = (torch.arange(4000) % 101).to(dtype)
    # Within a row, within a column, and after the last whole row.
    changed = [start.index_put((torch.tensor(p),), start[p[::-1]]) for p in ([0, 1], [1, 1024], [3998, 3999])]
    changed += [start.index_put((torch.tensor(p),), -start[p]) for p in ([1], [1, 2], [1, 1025], [3998, 3999])]
    assert fingerprint(start) == fingerprint(start.clone()) and fingerprint(start) not in map(fingerprint, changed)
