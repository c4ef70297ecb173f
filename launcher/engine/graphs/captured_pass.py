"""One micro-batch's forward pass, loss and backward pass as a graph."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from launcher.data.batches import MicroBatch
from launcher.data.seeding import seed_generators
from launcher.engine.graphs import cuda
from launcher.engine.graphs.inputs import inputs_of
from launcher.engine.graphs.uploads import Uploads
from launcher.engine.loss import LossFunction, call_loss
from launcher.engine.metrics import MetricSums, NamedValues
from launcher.engine.runner import Runner
from launcher.engine.step import if_differentiable
from launcher.parallel.reducers.base import clear_gradients
from launcher.parallel.reducers.buckets import when_complete
from launcher.parallel.reducers.sums import GradientSums


def run_eagerly(runner: Runner, loss_function: LossFunction, micro: MicroBatch, weight: float) -> NamedValues:
    """A whole pass, which leaves its gradients in `.grad`."""
    loss, metrics = runner.forward(loss_function, micro)
    values = MetricSums.values_of(loss, metrics)
    if if_differentiable(runner, loss) is not None:
        (loss if weight == 1.0 else loss * weight).backward()
    return values


class CapturedPass:
    """A replay adds its gradients to `sums`, or with `overwrites` takes their place.

    Without `sums`, the gradients stay where the pass makes them, and are left in `.grad`.
    """

    def __init__(
        self,
        runner: Runner,
        loss_function: LossFunction,
        micro: MicroBatch,
        parameters: Sequence[torch.Tensor],
        sums: GradientSums | None,
        sent_groups: Sequence[Sequence[int]],
        overwrites: bool,
        pool: cuda.Pool,
        uploads: Uploads,
    ) -> None:
        self._device, self.overwrites, self._uploads = runner.context.device, overwrites, uploads
        batch = micro.on(self._device)
        # The pass may change an input's shape or `requires_grad` in place, and these keep theirs.
        self._inputs = [tensor.detach() for tensor in inputs_of(batch).tensors]
        self._weight, self._weight_value = torch.ones((), dtype=torch.float64, device=self._device), 1.0
        self.used = [False] * len(parameters)
        self.ready: list[Any] = []  # one event for each of `sent_groups`
        self.written: list[torch.Tensor] = []  # large buffers that a replay writes to
        self.kept: list[torch.UntypedStorage] = []  # memory that a replay may read
        filled = [not overwrites] * len(parameters)

        def move_gradients(indices: Sequence[int]) -> None:
            for index in indices:
                self.used[index] = parameters[index].grad is not None
            if sums is not None:
                sums.take(indices, filled)
                clear_gradients(parameters[index] for index in indices)

        def finish_group(number: int) -> None:
            move_gradients(sent_groups[number])
            self.ready.append(cuda.record_external_event())

        with cuda.capturing(self._device, pool) as self._graph:
            loss, metrics = runner.run(partial(call_loss, loss_function, runner.model, batch))
            self.values = MetricSums.values_of(loss, metrics)
            if if_differentiable(runner, loss) is not None:
                with when_complete(loss, parameters, sent_groups, finish_group):
                    loss.backward(self._weight.to(loss.dtype))
            for number in range(len(self.ready), len(sent_groups)):
                finish_group(number)
            if not sent_groups:
                move_gradients(range(len(parameters)))

    def replay(self, inputs: Sequence[torch.Tensor], seed: int, weight: float) -> None:
        """`values` are valid until the next replay of any graph in the pool."""
        self._uploads.fill(self._inputs, inputs)
        if weight != self._weight_value:
            self._weight.fill_(weight)
            self._weight_value = weight
        seed_generators(seed, self._device)  # A replay reads the GPU's seed anew.
        self._graph.replay()
        # An eager pass leaves a mark on what it writes, by which a skipped step knows what to restore.
        deque(map(torch.Tensor.data_ptr, self.written), maxlen=0)

    def free(self) -> None:
        self._graph.reset()
