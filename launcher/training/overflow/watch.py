"""Deciding when skipped steps are explained, and when they fail the run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.data.batches import StepData
from launcher.errors import TrainingError
from launcher.precision.scale import LossScale
from launcher.training.overflow.replays import find_cause
from launcher.training.step import StepResult

if TYPE_CHECKING:
    from launcher.training.engine import Engine


class OverflowWatch:
    """Looks at the result of each step of one engine. All ranks must make the same calls."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def check(self, step: StepData, results: dict[str, StepResult]) -> None:
        """Raises on all ranks once a phase reaches `amp.max_skips`. The first rank that overflowed finds the cause."""
        engine, context = self._engine, self._engine.context
        for name, result in results.items():
            phase = engine.phases[name]
            if result.overflow and phase.scale.exhausted:
                replays = result.overflow["ranks"][:1] == [context.rank] and not engine.strategy.every_rank_must_run
                with context.heartbeat.long_timeout():
                    cause = "".join(context.gather(find_cause(engine, phase, step, result) if replays else ""))
                shown_name = name if len(engine.phases) > 1 else None
                raise TrainingError(describe_skips(shown_name, phase.scale, step, result, cause))


def describe_skips(phase_name: str | None, scale: LossScale, step: StepData, result: StepResult, cause: str) -> str:
    """The error message for `amp.max_skips` skipped steps in a row. `cause` is what the diagnosis found."""
    assert result.overflow is not None
    ranks, parameters = result.overflow["ranks"], result.overflow["parameters"]
    where = f"on rank {', rank '.join(map(str, ranks[:8]))}" if ranks else "only in the sum over the ranks"
    what = "the loss itself was NaN or infinite" if result.overflow["loss_nonfinite"] else "the gradient was not finite"
    first = f" The first parameters affected: {', '.join(parameters)}." if parameters else ""
    whose = f" of {phase_name}" if phase_name else ""
    lines = [
        f"{scale.skips_in_a_row} steps{whose} in a row were skipped, up to step {step.number}, "
        f"which is amp.max_skips={scale.amp.max_skips}.",
        f"At loss scale {result.loss_scale:g}, {what} {where}.{first}",
        *cause.splitlines(),
    ]
    return "\n  ".join(lines)
