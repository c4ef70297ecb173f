"""Running the user's functions on the model: at the run's precision, with the right seed, under its strategy."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from launcher.data.batches import MicroBatch
from launcher.data.seeding import seed_generators
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.engine.loss import LossAndMetrics, LossFunction, call_loss, call_model
from launcher.engine.settings import Settings
from launcher.parallel.strategy import Strategy
from launcher.precision.levels import Precision

T = TypeVar("T")


@dataclass
class Runner:
    """All that the parts of a step know about the engine."""

    model: torch.nn.Module
    settings: Settings
    context: Context
    precision: Precision
    strategy: Strategy
    has_several_phases: bool
    metric_names: list[str] = field(default_factory=lambda: ["loss"])  # those that all ranks know
    current_micro_batch: MicroBatch | None = None  # lets a forward hook know which data it sees
    is_running: bool = False  # whether a user's function has begun and not returned
    python_calls: int = 0  # rises whenever code may have changed the Python values of the model or the recipe
    # Micro-batches besides the running step's, for which the GPU may still report an error.
    unconfirmed: deque[object] = field(default_factory=deque)

    def forward(self, loss: LossFunction, micro: MicroBatch) -> LossAndMetrics:
        self.current_micro_batch = micro
        with micro.examples:
            return self.run(partial(call_loss, loss, self.model, micro.on(self.context.device)), micro.seed)

    def call(self, function: Callable[[Any, Any], T], micro: MicroBatch) -> T:
        """`forward` for a function that returns something else than a loss."""
        self.current_micro_batch = micro
        with micro.examples:
            return self.run(partial(call_model, function, self.model, micro.on(self.context.device)), micro.seed)

    @torch.no_grad()
    def predict(self, function: Callable[[Any, Any], Any], micro: MicroBatch) -> Any:
        """`function(model, batch)` without gradients, and without seeding."""
        with micro.examples:
            return self.run(partial(function, self.model, micro.on(self.context.device)))

    def confirming(self, micro_batches: Iterable[T]) -> Iterator[T]:
        """Yields them, and keeps each one in `unconfirmed` until the GPU has done its work. The host does not wait."""
        device, events = self.context.device, deque[torch.Event]()
        if not accelerator.is_gpu(device):
            yield from micro_batches
            return
        for micro in micro_batches:
            self.unconfirmed.append(micro)
            yield micro
            events.append(accelerator.record_event(device))
            while events and events[0].query():
                events.popleft()
                while len(self.unconfirmed) > len(events):
                    self.unconfirmed.popleft()

    def run(self, function: Callable[[], T], seed: int | None = None) -> T:
        self.python_calls += 1
        if seed is not None:
            seed_generators(seed, self.context.device)
        self.is_running = True
        with self.precision.forward():
            result = self.strategy.run(function)
        self.is_running = False
        return result
