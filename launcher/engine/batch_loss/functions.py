"""A loss over the whole step, as its two functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from launcher.engine.batch_loss.rows import Rows, checked_rows
from launcher.engine.loss import LossFunction


@dataclass(frozen=True)
class BatchLoss:
    """The two functions, in the place of a loss. A call is the loss of one micro-batch on its own."""

    encode: Callable[[Any, Any], Any]
    batch_loss: Callable[[Any, Rows], Any]

    def __call__(self, model: Any, batch: Any) -> Any:
        return self.batch_loss(model, self.rows(model, batch))

    def rows(self, model: Any, batch: Any) -> Rows:
        return checked_rows(self.encode(model, batch))


def wrapped(loss: LossFunction, wrap: Callable[[LossFunction], LossFunction]) -> LossFunction:
    """`wrap(loss)`. A `BatchLoss` stays one, with both of its functions wrapped."""
    return BatchLoss(wrap(loss.encode), wrap(loss.batch_loss)) if isinstance(loss, BatchLoss) else wrap(loss)
