"""Refusing a job whose nodes have different copies of the code or the data. A job on one node skips all of this."""

import hashlib
import math
import os
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from launcher.data.named_sets import dataset_name
from launcher.data.prefetch import map_ahead
from launcher.data.seeding import seed_generators
from launcher.data.streams import is_stream
from launcher.distributed.context import Context
from launcher.errors import Refusal, refusal
from launcher.runs.sources import changed_files, loaded_sources

_SAMPLED_EXAMPLES = 8
# Different CPUs may round a transform differently.
_TOLERANCE = 1e-3

# For each value in an example: a text that must be equal, and a number that must be close.
ExampleSummary = list[tuple[str, float]]


@dataclass(frozen=True)
class DatasetSummary:
    """What the nodes compare of a dataset. `examples` is empty if reading an example twice gives different values."""

    size: str
    examples: dict[int, ExampleSummary]

    def first_difference(self, other: "DatasetSummary") -> int | None:
        """The index of the first sampled example that is not the same in both."""
        shared = (index for index in self.examples if index in other.examples)
        return next((index for index in shared if not _is_close(self.examples[index], other.examples[index])), None)


def require_same_code(recipe: object, context: Context) -> None:
    """Compares the user's files that all ranks have imported so far."""
    if context.is_one_node:
        return
    own = _node_name(context), str(torch.__version__), loaded_sources(type(recipe).__module__)
    (first_node, first_version, first), *others = context.gather(own)
    if other := next((f"{version} on {node}" for node, version, _ in others if version != first_version), None):
        context.note(f"torch is {first_version} on {first_node}, and {other}. Their results may differ by rounding.")
    for node, _, sources in others:
        if changed := changed_files(first, sources):
            why = f"These files differ between {first_node} and {node}: {', '.join(changed)}."
            raise refusal("the nodes have different code", why, "Copy the same files to all nodes.")


def require_same_data(split: str, sets: dict[str, Any], workers: int, context: Context) -> None:
    """Compares the names of a split's datasets, their lengths and a few examples. It seeds the global generators."""
    if context.is_one_node:
        return
    names = ", ".join(repr(name) if name else "a dataset" for name in sets) or "None"
    (first_node, first), *others = context.gather((_node_name(context), names))
    for node, other in others:
        if other != first:
            raise _other_data(f"{dataset_name(split)} gives {first} on {first_node}, and {other} on {node}.")
    for name, dataset in sets.items():
        _require_same_dataset(dataset_name(split, name), dataset, workers, context)


def _require_same_dataset(name: str, dataset: Any, workers: int, context: Context) -> None:
    first_rank_of_node = context.rank - int(os.environ.get("LOCAL_RANK", 0))
    gathered = context.gather((_node_name(context), first_rank_of_node, summarize_dataset(dataset, workers)))
    # If ranks of one node differ too, the cause is a random generator, and not a stale copy.
    is_random = any(summary.first_difference(gathered[first][2]) is not None for _, first, summary in gathered)
    (first_node, _, first), *others = gathered
    for node, _, summary in others:
        if summary.size != first.size:
            raise _other_data(f"{name} gives {first.size} on {first_node}, and {summary.size} on {node}.")
        if not is_random and (index := summary.first_difference(first)) is not None:
            why = f"Example {index} of {name} differs between {first_node} and {node}."
            raise _other_data(why, " If the data are random, give their generator a seed.")


def require_same_stream_length(dataset: Any, is_shared: bool, context: Context) -> None:
    """For the training data. A slot's own stream may have any length, but a shared one sets the number of steps."""
    if context.is_one_node or not is_shared or not is_stream(dataset):
        return
    try:
        length = len(dataset)
    except (TypeError, NotImplementedError):
        length = None
    (first_node, first), *others = context.gather((_node_name(context), length))
    for node, other in others:
        if other != first:
            raise _other_data(f'dataset("train") has the length {first} on {first_node}, and {other} on {node}.')


def summarize_dataset(dataset: Any, workers: int = 0) -> DatasetSummary:
    if dataset is None or is_stream(dataset):
        return DatasetSummary("None" if dataset is None else "a stream", {})
    size = len(dataset)
    indices = sorted({(size - 1) * part // (_SAMPLED_EXAMPLES - 1) for part in range(_SAMPLED_EXAMPLES) if size})
    # With loader workers, read in one too. A dataset may open a file on its first use, which workers must not share.
    read = list(map_ahead(partial(_summarize_example, dataset), iter(indices * 2), min(workers, 1), False))
    first, second = read[: len(indices)], read[len(indices) :]
    examples = dict(zip(indices, first, strict=True)) if all(map(_is_close, first, second)) else {}
    return DatasetSummary(f"{size} examples", examples)


def _other_data(why: str, more_advice: str = "") -> Refusal:
    return refusal("the nodes have different data", why, f"Copy the same data to all nodes.{more_advice}")


def _node_name(context: Context) -> str:
    return f"the node {socket.gethostname()} (rank {context.rank})"


def _summarize_example(dataset: Any, index: int) -> ExampleSummary:
    seed_generators(index)
    read_many = getattr(dataset, "__getitems__", None)
    return list(_summarize(read_many([index]) if read_many else dataset[index]))


def _summarize(value: Any) -> Iterator[tuple[str, float]]:
    if is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if isinstance(value, Mapping | list | tuple):
        for item in [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value:
            yield from _summarize(item)
    elif isinstance(value, str | bytes):
        yield hashlib.sha256(ascii(value).encode()).hexdigest(), 0.0
    elif isinstance(value, np.ndarray | np.number | int | float) and (array := np.asarray(value)).dtype.kind in "biuf":
        yield str(array.shape), float(np.abs(np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)).sum())
    else:
        yield type(value).__name__, 0.0


def _is_close(first: ExampleSummary, second: ExampleSummary) -> bool:
    return len(first) == len(second) and all(
        text == other_text and math.isclose(number, other_number, rel_tol=_TOLERANCE, abs_tol=1e-6)
        for (text, number), (other_text, other_number) in zip(first, second, strict=True)
    )
