"""Keeping `best.safetensors` equal to the weights of the step that the run counts as its best."""

from concurrent import futures
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from launcher.api.run_state import LoopState
from launcher.background import in_background
from launcher.checkpoint.manager import Checkpoints
from launcher.checkpoint.staging import Staging
from launcher.checkpoint.tensor_file import write_tensors
from launcher.checkpoint.weights import with_plain_names, write_weights
from launcher.config.schema import Objective
from launcher.engine.engine import Engine
from launcher.engine.saving import load_checkpoint
from launcher.runs.checkpoints import find_damage, list_checkpoints
from launcher.runs.folder import BEST, CHECKPOINTS, replacing, writing
from launcher.runs.ownership import FolderToken
from launcher.runs.weights import best_header, step_of_best
from launcher.structure import is_dtensor
from launcher.training.duties.duty import Duty


class BestWeights(Duty):
    """Writes the weights after each validation that `EarlyStopping` has found to be the best so far.

    The file may be ahead of the checkpoints or behind them when a job is killed. So each start compares its step with
    the checkpoint's best step. If they differ, it is written again from that step's checkpoint, which is always kept.
    """

    def __init__(self, engine: Engine, token: FolderToken) -> None:
        self._engine, self._context, self._token = engine, engine.context, token
        self._writing: futures.Future[None] | None = None

    def restore(self, checkpoints: Checkpoints, state: LoopState, objective: Objective) -> None:
        """For a resume. It may load an earlier checkpoint into the engine, so load the latest one afterwards."""
        bests = [vars(state), *state.earlier_bests]
        step = next((each["best_step"] for each in bests if each["objective"] == asdict(objective)), None)
        if step is None or step == checkpoints.latest_step:
            return
        if path := self._context.run_on_rank_0(lambda: self._checkpoint_to_restore(step)):
            load_checkpoint(self._engine, checkpoints.read(path))
            self._write(step)
            self.wait()

    def _checkpoint_to_restore(self, step: int) -> Path | None:
        run_dir = self._token.locate()
        if step_of_best(run_dir) == step:
            return None
        path = list_checkpoints(run_dir / CHECKPOINTS).get(step)
        if path is None or find_damage(path):
            print(
                f"Step {step} is the best so far, but its checkpoint is missing or damaged. So the run has no {BEST} "
                "until a later step is better."
            )
            return None
        return path

    def on_start(self, model: torch.nn.Module) -> None:
        step = self.run.loop.best_step

        def is_current() -> bool:
            run_dir = self._token.locate()
            if step is not None and step_of_best(run_dir) == step:
                return True
            with writing(run_dir / BEST):
                (run_dir / BEST).unlink(missing_ok=True)
            return False

        if not self._context.run_on_rank_0(is_current) and step == self.run.step:
            self._write(step)

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        if self.run.loop.best_step == self.run.step:
            with self._context.heartbeat.long_timeout():
                self._write(self.run.step)
        elif self._writing and self._writing.done():
            self._writing.result()

    def after_loop(self) -> None:
        # The user's `on_end` may read the file. An error is left to `wait`, which comes after the last checkpoint.
        if not self.run.stop_signal:
            self._context.run_on_rank_0(lambda: self.let_finish(None))

    def _write(self, step: int) -> None:
        """Training waits only for a copy in memory, which a thread of rank 0 then writes."""
        self.wait()
        weights, _ = self._engine.model_state(ema=True, widen=False)
        if any(map(is_dtensor, weights.values())):
            # No rank may hold a copy of all the weights, so training waits for the file.
            write_weights(self._token.locate() / BEST, weights, self._context, best_header(step))
            return
        if self._context.rank:
            return
        copies = Staging().copy(with_plain_names(weights))

        def write() -> None:
            with replacing(self._token.locate() / BEST) as partial:
                write_tensors(partial, copies, best_header(step), in_fp32=True)

        self._writing = in_background("best weights", write)

    def wait(self) -> None:
        """Returns on all ranks once the file is complete."""

        def join() -> None:
            self.let_finish(None)
            if self._writing:
                self._writing.result()

        self._context.run_on_rank_0(join)

    def let_finish(self, seconds: float | None) -> None:
        """Waits that long at most for a write. It runs no collective, so it also works after an error."""
        if self._writing:
            with self._context.heartbeat.long_timeout():
                futures.wait([self._writing], seconds)
