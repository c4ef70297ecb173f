"""The gradient of a loss over the whole step, with the activations of one micro-batch at a time.

1. Each micro-batch is encoded, and its graph is dropped.
2. All ranks get all rows. The backward pass of `batch_loss` gives their gradients.
3. Each micro-batch is encoded again, and its backward pass starts from those gradients.
"""

from functools import partial
from typing import Any

import torch

from launcher.data.batches import MicroBatch, StepData
from launcher.data.seeding import derive_seed
from launcher.engine.agreement import Accumulated
from launcher.engine.batch_loss.functions import BatchLoss
from launcher.engine.batch_loss.rows import PLACES, Rows, StepRows, detached, gather_rows, joined, with_places
from launcher.engine.loss import LossAndMetrics, LossFunction, call_loss
from launcher.engine.metrics import MetricSums
from launcher.engine.runner import Runner
from launcher.engine.settings import Settings
from launcher.engine.step import Stages, TrainingPhase, if_differentiable, run_micro_steps
from launcher.errors import TrainingError
from launcher.model.places import broadcast_in_place

# The two passes may differ by this share of the rows' norm. Kernels that add in any order differ by far less.
_MAX_DIFFERENCE = 0.02


class _WithGradients(torch.autograd.Function):
    """A zero, whose backward pass gives the tensors these gradients."""

    @staticmethod
    def forward(ctx: Any, gradients: list[torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return tensors[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Any:
        return None, *ctx.gradients


class WholeStepAccumulator(Stages):
    """The stages of a phase with a `BatchLoss`."""

    def __init__(self) -> None:
        self._rows: StepRows = {}  # of the last step, for a diagnosis
        self._has_compared = False

    def accumulate(self, runner: Runner, phase: TrainingPhase, step: StepData, scale: float) -> Accumulated:
        functions, reducer, settings = phase.compiled_loss, phase.optimizer.parallel.reducer, runner.settings
        assert isinstance(functions, BatchLoss)
        local, self._rows = Accumulated(MetricSums(), out_of_memory=False), {}
        own: dict[int, Rows] = {}
        # With one micro-batch per rank, one pass does. The other modes need its backward pass to follow it at once.
        keeps_graph = sum(len(batch.micro_batches) for batch in step.batches) == 1 and not (
            settings.parallel.ordered
            or settings.shrink_on_out_of_memory
            or runner.strategy.shards_weights
            or runner.strategy.state.takes_turns
        )

        def first_pass(place: int, micro: MicroBatch) -> None:
            # Gradients are on, so that torch chooses the kernels of the second pass, which draw the same dropout.
            rows = with_places(runner.call(functions.rows, micro), micro, runner.context)
            own[place] = rows if keeps_graph else detached(rows)

        def second_pass(place: int, micro: MicroBatch) -> torch.Tensor | None:
            return self._with_gradients(place, runner.context.rank, runner.call(functions.rows, micro), compare=True)

        reducer.begin()
        run_micro_steps(runner, phase, step, local, first_pass, lambda *_: runner.strategy.wait_for_passes())
        if (rows := gather_rows(None if local.out_of_memory else own, runner.context)) is None:
            local.out_of_memory = True
            reducer.backward(None, last=True)
            return local
        self._rows = rows
        scale *= whole_step_weight(settings, step)
        has_gradients = self._backward_to_rows(runner, phase, step, scale, local.sums)
        if keeps_graph or not has_gradients:
            loss = self._with_gradients(0, runner.context.rank, own[0]) if has_gradients and own else None
            reducer.backward(loss, last=True)
        else:
            with runner.strategy.state.rewound():
                run_micro_steps(runner, phase, step, local, second_pass, reducer.backward)
            self._has_compared = True
        return local

    def _backward_to_rows(
        self, runner: Runner, phase: TrainingPhase, step: StepData, scale: float, sums: MetricSums
    ) -> bool:
        """Runs `batch_loss`. Returns whether any row has got a gradient.

        All ranks run it, so that all have the state that it changes. Only the gradients of rank 0 count.
        """
        context, functions = runner.context, phase.compiled_loss
        assert isinstance(functions, BatchLoss)
        runner.strategy.state.before_whole_step_pass()
        with context.alone():
            seed = derive_seed(runner.settings.seed, "batch_loss", step.number)
            loss, metrics = whole_step_loss(runner, functions, self._rows, seed)
            if if_differentiable(runner, loss, "batch_loss()") is not None:
                (loss * (scale if context.rank == 0 else 0.0)).backward()
        phase.optimizer.parallel.reducer.backward(None, last=False)
        runner.strategy.state.after_whole_step_pass()
        if context.rank == 0:
            sums.add(loss, metrics, step.count, "batch_loss()")
        gradients = [value.grad for rows in self._rows.values() for value in rows.values() if value.grad is not None]
        if context.size > 1:
            broadcast_in_place(gradients, 0, context)
        return bool(gradients)

    def _with_gradients(self, place: int, rank: int, rows: Rows, compare: bool = False) -> torch.Tensor | None:
        first = {name: value for name, value in self._rows[place, rank].items() if value.grad is not None}
        for name, value in first.items():
            if name not in rows or rows[name].shape != value.shape or not rows[name].requires_grad:
                raise TrainingError(_describe_difference(name))
            if compare and not self._has_compared and _differ(value, rows[name]):
                raise TrainingError(_describe_difference(name))
        gradients = [value.grad for value in first.values()]
        return _WithGradients.apply(gradients, *(rows[name] for name in first)) if first else None

    def replayed_loss(self, runner: Runner, phase: TrainingPhase, place: int) -> LossFunction:
        """The last step's loss, as a function of one of this rank's micro-batches.

        The other rows are constants. Those that are not finite are left out, since they have a replay of their own.
        """
        context, functions, own_key = runner.context, phase.loss, (place, runner.context.rank)
        assert isinstance(functions, BatchLoss)

        def loss(model: Any, batch: Any) -> Any:
            own = functions.rows(model, batch) | {
                name: each for name, each in self._rows[own_key].items() if name == PLACES
            }
            parts = [
                own if key == own_key else {name: value.detach().to(own[name].dtype) for name, value in rows.items()}
                for key, rows in self._rows.items()
                if key == own_key or key in finite
            ]
            with context.alone():
                return functions.batch_loss(model, joined(parts, context))

        finite = {key for key, rows in self._rows.items() if all(value.isfinite().all() for value in rows.values())}
        return loss


def whole_step_loss(runner: Runner, functions: BatchLoss, rows: StepRows, seed: int) -> LossAndMetrics:
    runner.current_micro_batch = None
    encoded = joined([*rows.values()], runner.context)
    return runner.run(partial(call_loss, functions.batch_loss, runner.model, encoded, "batch_loss()"), seed)


def whole_step_weight(settings: Settings, step: StepData) -> int:
    """With `average_aggregated_gradients=false`, the loss counts once for each batch, as the batches' losses would."""
    return 1 if settings.average_aggregated_gradients else sum(batch.count > 0 for batch in step.batches)


@torch.no_grad()
def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """False if they are not finite, since that step is skipped."""
    dtype = torch.promote_types(first.dtype, torch.float32)
    return bool((first.to(dtype) - second.to(dtype)).norm() > _MAX_DIFFERENCE * first.to(dtype).norm())


def _describe_difference(name: str) -> str:
    return (
        f"encode() runs twice on each micro-batch, and the second call returned another {name!r}. The gradient would "
        "be wrong.\n  Draw random numbers from the default generators, and keep what encode() changes in the model's "
        "buffers or attributes. The launcher restores those before the second call."
    )
