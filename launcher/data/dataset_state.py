"""An indexed dataset's own `state_dict` and `set_epoch`."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from launcher.data.inspection import fingerprint
from launcher.data.position import has_state


def keeps_state(dataset: Any) -> bool:
    """A module's state_dict has its constant data."""
    return has_state(dataset) and not isinstance(dataset, torch.nn.Module)


@contextmanager
def keeping_state(dataset: Any) -> Iterator[None]:
    """For reading that is no part of training. Afterwards, an indexed dataset's own state is as it was."""
    try:
        before = copy.deepcopy(dataset.state_dict()) if keeps_state(dataset) else None
    except Exception:  # It may need a call of `set_epoch` first, which then sets the state anew.
        before = None
    try:
        yield
    finally:
        if before is not None and fingerprint([before], 0, 32) != fingerprint([dataset.state_dict()], 0, 32):
            dataset.load_state_dict(before)


def having_set_epoch(dataset: Any) -> list[Any]:
    """The dataset if it has that method. Torch's wrappers do not pass the call on, so their datasets are looked at."""
    if callable(getattr(dataset, "set_epoch", None)):
        return [dataset]
    if isinstance(dataset, Subset):
        return having_set_epoch(dataset.dataset)
    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else ()
    return list({id(each): each for part in parts for each in having_set_epoch(part)}.values())


def is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return isinstance(value, dict) and is_plain(list(value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufcSUM"
    return value is None or isinstance(value, int | float | str | bytes | Path | torch.Tensor)
