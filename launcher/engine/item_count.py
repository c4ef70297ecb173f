"""The items of a micro-batch, for a recipe without `count` whose loss is not a mean over its examples."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from launcher.data.batches import Batch, MicroBatch, StepData
from launcher.data.micro_batches import whole_if_possible
from launcher.distributed.context import Context


def tensors_by_path(batch: Any, path: str = "batch") -> dict[str, torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        return {path: batch}
    if isinstance(batch, Mapping):
        items = [(f"[{key!r}]", value) for key, value in batch.items()]
    elif isinstance(batch, list | tuple):
        items = [(f"[{index}]", value) for index, value in enumerate(batch)]
    elif dataclasses.is_dataclass(batch):
        items = [(f".{field.name}", getattr(batch, field.name, None)) for field in dataclasses.fields(batch)]
    else:
        return {}
    return {name: tensor for key, value in items for name, tensor in tensors_by_path(value, path + key).items()}


@dataclass(frozen=True)
class CountRule:
    """Counts the elements of the tensor at `path` that are not `ignored`. With None, it adds the elements up.

    The field names are stored in checkpoints.
    """

    path: str
    ignored: int | Literal["NaN"] | None
    is_shifted: bool = False  # A causal model has no target for the first position.
    class_weights: tuple[float, ...] | None = None
    is_time_first: bool = False  # The positions are the first dimension, and not the last.

    def values(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        tensor = tensors[self.path]
        return tensor if not self.is_shifted else tensor[1:] if self.is_time_first else tensor[..., 1:]

    def count(self, tensors: Mapping[str, torch.Tensor]) -> float:
        values = self.values(tensors)
        if self.ignored is None:
            return whole_if_possible(values.sum(dtype=torch.float64).item())
        if self.ignored == "NaN":
            return values.numel() - int(values.isnan().count_nonzero())
        if self.class_weights is None:
            return int(values.ne(self.ignored).count_nonzero())
        return whole_if_possible(self._weights[values[values != self.ignored].long()].sum().item())

    @cached_property
    def _weights(self) -> torch.Tensor:
        return torch.tensor(self.class_weights, dtype=torch.float64, device="cpu")

    def __str__(self) -> str:
        values = self.path + ("[1:]" if self.is_time_first else "[..., 1:]") * self.is_shifted
        if self.ignored is None:
            return f"the sum of {values}"
        return f"the {'class weights' if self.class_weights else 'elements'} of {values} that are not {self.ignored}"


class ItemCounter:
    """Counts by `rule`, which `find` sets in the first step. Without a rule, the counts stay those of the examples.

    Many losses could ignore items and never do. For those, `per_example` has the usual items of one example. The ranks
    then need no sum before the passes: they assume that number, and the step corrects it afterwards.
    """

    def __init__(self) -> None:
        self.rule: CountRule | None = None
        self.per_example: float | None = None
        self.find: Callable[[StepData], None] | None = None  # None once that is decided

    def micro_batch(self, micro: MicroBatch) -> MicroBatch:
        # A validation set may have other fields.
        if self.rule is None or self.rule.path not in (tensors := tensors_by_path(micro.batch)):
            return micro
        count = self.rule.count(tensors)
        return micro if count == micro.count else replace(micro, count=count)

    def step(self, step: StepData, context: Context, averages_batches: bool) -> StepData:
        """All ranks must call it."""
        if self.find:
            self.find(step)
        if self.rule is None:
            return step
        per_example = self.per_example if averages_batches else None
        batches = [self._batch(batch, per_example, context) for batch in step.batches]
        return replace(step, batches=batches, count_is_assumed=per_example is not None)

    def _batch(self, batch: Batch, per_example: float | None, context: Context) -> Batch:
        counted = [micro and self.micro_batch(micro) for micro in batch.micro_batches]
        return (
            with_counts(batch, counted, context)
            if per_example is None
            else replace(batch, micro_batches=_with_items(counted), count=batch.count * per_example)
        )

    def state_dict(self) -> dict[str, Any]:
        return {"rule": self.rule and asdict(self.rule), "per_example": self.per_example, "is_open": bool(self.find)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A checkpoint without this state is from a run that has counted its examples."""
        self.rule = CountRule(**state["rule"]) if state and state["rule"] else None
        self.per_example = state["per_example"] if state else None
        self.find = self.find if state and state["is_open"] else None


def with_counts(batch: Batch, micro_batches: list[MicroBatch | None], context: Context) -> Batch:
    """The batch with these micro-batches, and with the total of all ranks' counts. All ranks must call it."""
    # Each micro-batch has its own entry, so that the total of fractional counts does not depend on the slots.
    counts = [0.0] * (len(micro_batches) * context.size)
    counts[context.rank :: context.size] = [micro.count if micro else 0 for micro in micro_batches]
    total = whole_if_possible(math.fsum(context.sum(counts)))
    return replace(batch, micro_batches=_with_items(micro_batches), count=total)


def _with_items(micro_batches: list[MicroBatch | None]) -> list[MicroBatch | None]:
    """The mean over no items is undefined, so such a micro-batch is not run."""
    return [micro if micro and micro.count else None for micro in micro_batches]
