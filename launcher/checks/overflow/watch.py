"""Deciding when skipped steps are explained, and when they fail the run."""

from typing import Any

from launcher.api.step_result import StepResult
from launcher.checks.overflow.replays import find_cause, overflows_at_any_scale
from launcher.data.batches import StepData
from launcher.engine.engine import Engine
from launcher.errors import TrainingError

# A dynamic scale that has come down on this many separate occasions, without growing, may not be the cause.
_SUSPICIOUS_BACKOFFS = 4


class OverflowWatch:
    """Looks at the result of each step of one engine. All ranks must make the same calls.

    A dynamic loss scale is meant to overflow now and then, so such a step is not explained. `notes` has the
    explanations so far, by phase and by whether the loss itself was not finite.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.notes: dict[tuple[str, bool], str] = {}
        self._backoff_scales: dict[str, list[float]] = {}

    def check(self, step: StepData, results: dict[str, StepResult], recipe: Any = None) -> list[str]:
        """Explains the first skipped step that lowering the scale does not handle, and raises at `amp.max_skips`.

        Returns the notes that it printed. The state of `recipe` is restored after the step has been run again.
        """
        printed = []
        for name, result in results.items():
            if not result.overflow:
                continue
            scale, in_loss = self._engine.loss_scale(name), result.overflow["loss_nonfinite"]
            if scale.exhausted:
                headline = (
                    f"{scale.skips_in_a_row} steps{self._whose(name)} in a row were skipped, up to step {step.number}, "
                    f"which is amp.max_skips={scale.amp.max_skips}."
                )
                raise TrainingError(self.explain(headline, name, step, result, recipe))
            if (name, in_loss) not in self.notes and (in_loss or not self._scale_may_help(name, step, result, recipe)):
                headline = f"Step {step.number}{self._whose(name)} was skipped. Later steps like it are only counted."
                note = self.notes[name, in_loss] = self.explain(headline, name, step, result, recipe)
                printed.append(note)
                if self._engine.context.rank == 0:
                    print(note, flush=True)
        return printed

    def _scale_may_help(self, name: str, step: StepData, result: StepResult, recipe: Any) -> bool:
        """For a gradient that overflowed. If the scale keeps coming down, this tries a much lower one."""
        scale, earlier = self._engine.loss_scale(name), self._backoff_scales.setdefault(name, [])
        if not (scale.amp.enabled and scale.amp.dynamic_loss_scaling and result.loss_scale > scale.amp.min_scale):
            return False
        # Overflows in a row are normal while the scale finds its first value, and amp.max_skips limits them.
        if scale.skips_in_a_row > 1:
            return True
        earlier[:] = [*(value for value in earlier if value > result.loss_scale), result.loss_scale]
        if len(earlier) < _SUSPICIOUS_BACKOFFS:
            return True
        earlier.clear()
        return not overflows_at_any_scale(self._engine, self._engine.phases[name], step, result.loss_scale, recipe)

    def explain(self, headline: str, name: str, step: StepData, result: StepResult, recipe: Any = None) -> str:
        """The headline, then where the phase's skipped step overflowed, why, and what to try."""
        assert result.overflow is not None
        ranks, parameters, in_loss = (result.overflow[key] for key in ("ranks", "parameters", "loss_nonfinite"))
        where = f"on rank {', rank '.join(map(str, ranks[:8]))}" if ranks else "only in the sum over the ranks"
        if in_loss:
            facts = f"The loss itself was NaN or infinite {where}."
        else:
            first = f" The first parameters affected: {', '.join(parameters)}." if parameters else ""
            facts = f"At loss scale {result.loss_scale:g}, the gradient was not finite {where}.{first}"
        cause = find_cause(self._engine, self._engine.phases[name], step, result, recipe)
        lines = [headline, facts, *cause.splitlines()]
        # `calibrate` needs a recipe, and helps only where a setting does.
        if recipe is not None and "\nTry " in cause and self._engine.settings.amp.level in ("O1", "O2"):
            lines.append(
                "To find settings that also hold for later batches, run `python -m launcher calibrate` on this job."
            )
        return "\n  ".join(lines)

    def _whose(self, name: str) -> str:
        return f" of {name}" if len(self._engine.phases) > 1 else ""
