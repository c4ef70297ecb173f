"""Reading a dataset that can only be iterated.

A shared stream is the same on every rank, and each rank keeps its own micro-batches from it. Otherwise each rank has a
stream of its own, and uses all of it. `sharded/` has the third way.
"""

from typing import Any

from torch.utils.data import IterableDataset


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))
