"""Skipped steps: `amp.max_skips`, a run that applied no update, and one that skipped many."""

import torch

from launcher.api.recipe import Recipe
from launcher.api.step_result import StepResult
from launcher.checks.overflow.watch import OverflowWatch
from launcher.engine.engine import Engine
from launcher.errors import TrainingError
from launcher.runs.folder import add_event
from launcher.training.duties.duty import Duty

# A run that skipped this many steps, and this fraction of them, says so at its end.
_MANY_STEPS, _MANY_FRACTION = 5, 0.1


class SkipLimit(Duty):
    """Explains skipped steps, and fails the run, with a diagnosis, if it has stopped training or never began."""

    def __init__(self, engine: Engine, recipe: Recipe) -> None:
        self._engine, self._recipe, self._watch = engine, recipe, OverflowWatch(engine)

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        run = self.run
        for note in self._watch.check(run.data, run.results, self._recipe):
            self._record(note)
        if run.step == run.total_steps:
            # Before the last save, so that a resume with the printed fix has steps left to train.
            self._require_an_update()

    def after_loop(self) -> None:
        run = self.run
        if run.is_interrupted:
            return
        self._require_an_update()
        skipped = run.loop.skipped
        if run.rank == 0 and skipped >= max(_MANY_STEPS, _MANY_FRACTION * run.step):
            headline = f"{skipped:,} of {run.step:,} steps were skipped, so their data were not trained on."
            self._record(headline)
            causes = [line for note in self._watch.notes.values() for line in note.splitlines()[2:]]
            print(headline, *(causes or self._scale_advice()), sep="\n", flush=True)

    def _scale_advice(self) -> list[str]:
        scale = min((self._engine.loss_scale(name) for name in self._engine.phases), key=lambda scale: scale.value)
        has_settled = scale.clean_steps >= _MANY_STEPS
        if not (has_settled and scale.value < (scale.amp.init_scale or 1.0)):
            return []
        return [f"  The loss scale had to come down. To start where it ended, use amp.init_scale={scale.value:.10g}"]

    def _require_an_update(self) -> None:
        """Does not raise if any phase was updated, since that training would be lost."""
        run, phases = self.run, self._engine.phases
        if not 0 < run.step <= run.loop.skipped:
            return
        if len(phases) > 1 and any(p.scale.skips_in_a_row < run.step // p.every for p in phases.values()):
            return
        steps = f"All {run.step:,} steps were" if run.step > 1 else "The only step was"
        text = f"{steps} skipped, so no update was applied."
        if not run.results:
            raise TrainingError(f"{text} Start a new run, since this one has no steps left.")
        name, result = next(iter(run.results.items()))
        raise TrainingError(self._watch.explain(text, name, run.data, result, self._recipe))

    def _record(self, text: str) -> None:
        if self.run.rank == 0:
            add_event(self.run.run_dir, "overflow", step=self.run.step, reason=text)
