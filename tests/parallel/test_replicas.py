"""All ranks start from the weights of rank 0, however their own differ."""

import torch
import torch.distributed as dist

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
