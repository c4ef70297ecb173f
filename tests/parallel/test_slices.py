"""How parameters are split over the ranks. No processes are needed."""

import pytest
import torch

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
