from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from launcher.structure import map_tensors

Pair = namedtuple("Pair", "x label")


@dataclass(frozen=True)
class Example:
    x: torch.Tensor
    label: str


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: [(x, "a")], lambda value: value[0][0]),
        (lambda x: Pair(x, "a"), lambda value: value.x),
        (lambda x: Example(x, "a"), lambda value: value.x),
        (lambda x: {"x": x}, lambda value: value["x"]),
        (lambda x: defaultdict(list, x=x), lambda value: value["x"]),
        (lambda x: UserDict(x=x), lambda value: value["x"]),
        (lambda x: MappingProxyType({"x": x}), lambda value: value["x"]),
        (lambda x: x[None].max(0), lambda value: value.values),
    ],
)
def test_containers_keep_their_type_and_the_original_is_untouched(wrap, unwrap):
    original = wrap(torch.ones(1))
    mapped = map_tensors(lambda tensor: tensor * 2, original)
    assert type(mapped) is type(original)
    assert (unwrap(mapped).item(), unwrap(original).item()) == (2, 1)
    assert map_tensors(lambda tensor: tensor, original) is original


def test_a_packed_sequence_keeps_its_batch_sizes():
    mapped = map_tensors(lambda tensor: tensor * 2, pack_sequence([torch.ones(2)]))
    assert (mapped.data.tolist(), mapped.batch_sizes.tolist()) == ([2, 2], [1, 1])
