"""Loss spikes: naming them, keeping the checkpoint from before them, and `skip_spikes`."""

import torch

from launcher.api.step_result import StepResult
from launcher.checks.spikes import RECENT, SHIFT, SpikeWindow
from launcher.engine.engine import Engine
from launcher.runs.folder import CHECKPOINTS, add_event
from launcher.training.duties.checkpointing import Checkpointing
from launcher.training.duties.duty import Duty

_MAX_PRINTED = 20  # in one start
# A spike may have ruined all that follows it, so the first one's checkpoint always stays, besides this many latest.
_LATEST_KEPT = 2


class Spikes(Duty):
    """Watches each phase. It comes before the duty that writes the step's record."""

    def __init__(self, engine: Engine, checkpointing: Checkpointing, skip: bool) -> None:
        self._phases, self._checkpointing, self._skip = engine.phases, checkpointing, skip
        self._windows: dict[str, SpikeWindow] = {}
        self._printed = 0

    def on_start(self, model: torch.nn.Module) -> None:
        saved = self.run.loop.spike_windows
        for name, phase in self._phases.items():
            window = self._windows[name] = SpikeWindow(**saved.get(name, {}))
            saved[name] = vars(window)  # So the loop's state follows the window without a copy.
            phase.is_spike = window.is_spike if self._skip else None

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        self.run.spiked = []
        for name, each in self.run.results.items():
            if each.loss is None or each.grad_norm is None:
                continue
            window, point = self._windows[name], [each.loss, each.grad_norm, each.count]
            risen = window.risen(*point)
            # After an update that was applied, the next steps are high too, and belong to the same spike.
            if risen is not None and (self._skip or not window.in_spike):
                what = ("loss", "gradient's norm")[risen] + (f" of {name}" if len(self._phases) > 1 else "")
                rise = f"the {what} is {point[risen]:.4g}, and it was about {window.usual[risen]:.4g}"
                self.run.spiked.append(name)
                self._say(f"Step {self.run.step} has a loss spike: {rise}.", self._keep_checkpoint(each.skipped))
            if window.add(point, risen is not None) and self._skip:
                self._say(
                    f"Up to step {self.run.step}, {SHIFT} of at most {RECENT} steps were spikes, so the data seem to "
                    "have changed. Steps like these are trained on from now on."
                )

    def _keep_checkpoint(self, skipped: bool) -> str:
        """Returns the advice."""
        kept, step = self.run.loop.steps_before_spikes, self._checkpointing.latest_step
        update = "Its update was skipped." if skipped else "Its update was applied; skip_spikes=true skips such ones."
        if step is None:
            return f"{update} There is no checkpoint from before it."
        if step not in kept:
            kept.append(step)
            del kept[1:-_LATEST_KEPT]
        return f"{update} The checkpoint from before it is kept: {self.run.run_dir / CHECKPOINTS / f'step-{step}'}"

    def _say(self, text: str, advice: str = "") -> None:
        if self.run.rank != 0:
            return
        add_event(self.run.run_dir, "spike", step=self.run.step, reason=text)
        self._printed += 1
        if self._printed <= _MAX_PRINTED:
            last = "Later spikes are only in the report." if self._printed == _MAX_PRINTED else ""
            print(*filter(None, (text, advice, last)), sep="\n  ", flush=True)
