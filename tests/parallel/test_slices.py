"""How parameters and their optimizer state are split over the ranks. No processes are needed."""

import pytest
import torch

from launcher.parallel.local_optimizer import LocalOptimizer
from launcher.parallel.slices import ParameterSlice, split_into_shards


def test_shards_are_equal_even_if_one_parameter_has_most_elements():
    # Torch's ZeroRedundancyOptimizer assigns whole parameters, which here would give 448 and 64 elements.
    assert split_into_shards([448, 64], 2) == [
        [ParameterSlice(0, 0, 256)],
        [ParameterSlice(0, 256, 448), ParameterSlice(1, 0, 64)],
    ]


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_every_element_is_in_exactly_one_shard(ranks):
    owners = [torch.zeros(size) for size in (1, 0, 130, 64, 1000)]
    for shard in split_into_shards([len(each) for each in owners], ranks):
        for part in shard:
            part.of(owners[part.index]).add_(1)
    assert torch.cat(owners).tolist() == [1] * 1195


def test_state_saved_by_three_ranks_loads_on_two():
    gradient = torch.arange(300.0)

    def ranks(count):
        for shard in split_into_shards([300], count):
            parameter = torch.nn.Parameter(torch.zeros(300))
            optimizer = torch.optim.SGD([parameter], lr=1, momentum=0.5)
            yield optimizer, LocalOptimizer(optimizer, [parameter.detach()], set(), shard)

    pieces, loaded = [], []
    for optimizer, local in ranks(3):
        local.set_gradients([gradient], [True])
        optimizer.step()
        pieces += local.state_pieces()
    for _, local in ranks(2):
        local.load(pieces, [{}])
        loaded += [piece["state"]["momentum_buffer"] for piece in local.state_pieces()]
    assert [len(each) for each in loaded] == [192, 108] and torch.equal(torch.cat(loaded), gradient)
