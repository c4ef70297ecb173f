"""`checkpoint.every`, and all else that a run saves: its final weights and its config."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from launcher.api.step_result import StepResult
from launcher.build.kept_values import VALUES, changed_names
from launcher.checkpoint.manager import Checkpoints, RankState
from launcher.checkpoint.weights import write_weights
from launcher.data.step_loader import StepLoader
from launcher.engine.engine import Engine
from launcher.engine.saving import checkpoint_state
from launcher.runs.folder import CONFIG, LOGGED, METRICS, MODEL, MODEL_STEP, read_json, write_json, write_text, writing
from launcher.training.duties.duty import Duty
from launcher.training.duties.interval import Interval

# For a model with more bytes than this, the memory for the first save is prepared ahead of time.
_RESERVE_ABOVE_BYTES = 1 << 25
_FINAL = ".final-weights.partial"
_NAMING_SECONDS = 2.0


class Checkpointing(Duty):
    """Asks for a save when one is due, and makes it when the loop says so."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        engine: Engine,
        loader: StepLoader,
        every: int | str | None,
        config_text: Callable[[], str],
    ) -> None:
        self._checkpoints, self._engine, self._loader = checkpoints, engine, loader
        self._config_text = config_text
        self._saved: tuple[object, ...] | None = None  # the `_version` that the latest checkpoint has
        self._checksum: str | None = None
        self._config_is_written = False
        self._changed: list[str] = []  # `evaluate` needs these names if the checkpoints are removed.
        self.interval = Interval(every)
        self.more_state: list[Callable[[], dict[str, Any]]] = []  # each gives more entries of a checkpoint
        is_large = sum(parameter.nbytes for parameter in engine.model.parameters()) > _RESERVE_ABOVE_BYTES
        self._should_reserve = every is not None and is_large

    def on_start(self, model: torch.nn.Module) -> None:
        if self._checkpoints.latest_step is None:
            self._write_config()
        else:
            self._saved = self._version()

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        run = self.run
        self._checkpoints.raise_if_failed()
        if not self._config_is_written:
            self._write_config()
        # The size of the state is known once the optimizers have made their first update.
        if self._should_reserve and not any(each.skipped for each in run.results.values()) and self._expects_save():
            self._checkpoints.reserve(checkpoint_state(self._engine, {}))
            self._should_reserve = False
        if self.interval.is_due(run.previous_position, run.position, run.flags.checkpoint_due):
            run.save_requested = True

    def _expects_save(self) -> bool:
        """Many runs end before a time interval does. Their last save needs no copy, and so no memory."""
        if not self.interval.counts_seconds:
            return True
        # The ranks meet for the timing record in any case, about once a second.
        return self.run.flags.timing_due and self._engine.context.sum([self.interval.time_is_up(0.5)])[0] > 0

    def after_loop(self) -> None:
        if not self._config_is_written:
            self._write_config()

    @property
    def latest_step(self) -> int | None:
        return self._checkpoints.latest_step

    def forget_final_weights(self) -> None:
        """After the weights may have changed without a step. `save_final` then writes them again."""
        self._checksum = None

    def save(self, wait: bool = False) -> None:
        """Starts a save, which goes on in the background unless it is to `wait`. A state is not saved twice."""
        if self._version() != self._saved:
            self._checkpoints.save(self.run.step, self._state, *self._beside_state(), wait)
            self._saved = self._version()
        self.interval.restart()

    def save_alone(self, loader: dict[str, Any]) -> None:
        """After a fault, inside `Context.as_only_rank`. `loader` is that one's state."""
        extra = {"loader": loader, "loop": asdict(self.run.loop), **self.entries()}
        self._checkpoints.save_alone(self.run.step, checkpoint_state(self._engine, extra), *self._beside_state())

    def _beside_state(self) -> tuple[dict[str, Any], str, list[str]]:
        """The manifest's fields, the config, and the records that must be on disk."""
        state = self.run.loop
        earlier = [each["best_step"] for each in state.earlier_bests]
        best: dict[str, Any] = {"best_step": state.best_step, **({"earlier_best_steps": earlier} if earlier else {})}
        best |= {"steps_before_spikes": [*state.steps_before_spikes]} if state.steps_before_spikes else {}
        config = self._config_text() if self._engine.context.rank == 0 else ""
        return best, config, [METRICS, *([LOGGED] if (self.run.run_dir / LOGGED).exists() else [])]

    def save_and_wait(self) -> None:
        self.save(wait=True)
        self._checkpoints.wait()

    def save_final(self) -> str:
        """After the last step: writes the final weights and a checkpoint. Returns the checksum of the weights."""
        if self._checksum:
            self.save_and_wait()
            return self._checksum
        engine, run = self._engine, self.run
        with engine.context.heartbeat.long_timeout():
            weights, _ = engine.model_state(ema=True, widen=False)
            engine.check_replicas(weights, run.step)
            checksum = write_weights(run.run_dir / _FINAL, weights, engine.context)
        del weights
        # The file gets its name after the checkpoint: a run with final weights and no checkpoint cannot be resumed.
        try:
            self.save_and_wait()
        except Exception:
            if run.rank == 0:  # The weights are kept even if the checkpoint cannot be written.
                self._name_final_weights()
            # All workers are killed as soon as one reports its error.
            deadline = time.monotonic() + _NAMING_SECONDS
            while (run.run_dir / _FINAL).exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            raise
        engine.context.run_on_rank_0(self._name_final_weights)
        self._checksum = checksum
        return checksum

    def _name_final_weights(self) -> None:
        folder = self.run.run_dir
        with writing(folder / MODEL):
            (folder / _FINAL).replace(folder / MODEL)
        changed = sorted({*self._changed, *read_json(folder / MODEL_STEP).get("changed", ())})
        write_json(folder / MODEL_STEP, {"step": self.run.step} | ({"changed": changed} if changed else {}))

    def _write_config(self) -> None:
        """A resume replaces config.yaml only once it has taken a step or ended well, so its settings do work."""
        if self.run.rank == 0:
            write_text(self.run.run_dir / CONFIG, self._config_text())
        self._config_is_written = True

    def _version(self) -> tuple[object, ...]:
        """What can differ between two saves. A step is saved again after its validation."""
        return self.run.step, self.run.is_validated, self.run.stop_requested

    def entries(self) -> dict[str, Any]:
        """Those of `more_state`."""
        return {key: value for entries in self.more_state for key, value in entries().items()}

    def _state(self) -> RankState:
        extra = {"loader": self._loader.state_dict(), "loop": asdict(self.run.loop), **self.entries()}
        self._changed = changed_names(extra.get(VALUES, {}))
        return checkpoint_state(self._engine, extra, self.run.step)
