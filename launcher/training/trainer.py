"""The launcher's step and checkpoints, for a hand-written loop."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from launcher.checkpoint.manager import Checkpoints
from launcher.config.amp import AMPConfig
from launcher.config.rules import check_rules
from launcher.config.schema import Checkpoint, Config
from launcher.data.loader import Loader, Step
from launcher.distributed.team import Team, context_of
from launcher.errors import Refusal, refusal
from launcher.precision.levels import resolve_amp
from launcher.training.evaluate import validate
from launcher.training.metrics import LossFunction
from launcher.training.replica import Replica
from launcher.training.step import StepResult

_MAIN = "main"


class Trainer:
    """Trains `model`, which must be on `team.device`. The model, optimizer and scheduler stay your own objects.

    For several optimizers, give `optimizer` and `scheduler` as dicts by name. Every rank must make the same calls.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer],
        team: Team,
        *,
        amp: AMPConfig | None = None,
        scheduler: Any = None,
        clip_norm: float | None = None,
        average_aggregated_gradients: bool = True,
        reproducible: bool = False,
        seed: int = 0,
    ) -> None:
        config = Config(
            amp=amp or AMPConfig(),
            clip_norm=clip_norm,
            average_aggregated_gradients=average_aggregated_gradients,
            reproducible=reproducible,
            seed=seed,
            # Sharding would put pieces in the place of the parameters of an optimizer that the caller still holds.
            shard_optimizer=False,
        )
        if problems := check_rules(config):
            raise Refusal(*problems)
        if elsewhere := [name for name, p in model.named_parameters() if p.device != team.device]:
            fix = "Call model.to(team.device) before making the optimizer."
            raise refusal(f"{elsewhere[0]} is not on {team.device}", "Each rank trains on its own device.", fix)
        optimizers = dict(optimizer) if isinstance(optimizer, Mapping) else {_MAIN: optimizer}
        schedulers = dict(scheduler) if isinstance(scheduler, Mapping) else {_MAIN: scheduler}
        if unknown := [name for name, each in schedulers.items() if each is not None and name not in optimizers]:
            raise refusal(f"the scheduler {unknown[0]}", "No optimizer has that name.", "Name it as its optimizer.")
        self._config = replace(config, amp=resolve_amp(config.amp, team.device))
        self._replica = Replica(model, optimizers, schedulers, context_of(team), self._config)
        self._checkpoints: dict[Path, Checkpoints] = {}

    def step(self, step: Step, loss: LossFunction, optimizer: str = _MAIN) -> StepResult:
        """One update from `loss(model, batch)`, which is like `Recipe.loss`. `optimizer` names one of several."""
        if optimizer not in self._replica.learners:
            names = ", ".join(self._replica.learners)
            raise refusal(f"optimizer={optimizer!r}", "The trainer has none of that name.", f"Name one of {names}.")
        if len(step._batches) > 1 and self._config.amp.level == "O3":
            raise Refusal(*check_rules(Config(amp=self._config.amp, aggregation_frequency=len(step._batches))))
        result, _ = self._replica.step(optimizer, step, loss)
        self._replica.check_skips(optimizer, step, loss, result)
        return result

    def validate(self, loader: Loader, loss: LossFunction) -> dict[str, float]:
        """The means of the loss and its metrics over one pass of `loader`'s dataset, and their `count`."""
        return validate(self._replica, loader, loss) or {}

    def state_dict(self) -> dict[str, Any]:
        """The model's `state_dict` with floats in fp32; at O2, the master weights."""
        tensors, others = self._replica.weights.state()
        return tensors | others

    def save(self, folder: str | os.PathLike[str], loader: Loader, extra: Any = None, keep: int = 2) -> None:
        """Writes `folder/step-N`, with the loader's position and `extra`, and keeps the latest `keep` of them."""
        if problems := check_rules(Config(checkpoint=Checkpoint(keep=keep))):
            raise Refusal(*problems)
        checkpoints = self._in(folder)
        checkpoints.keep = keep
        checkpoints.save(self._replica, loader, lambda: {"extra": extra})
        checkpoints.wait()

    def load(self, folder: str | os.PathLike[str], loader: Loader) -> Any:
        """Goes on from the latest sound checkpoint in `folder`, if there is one. Returns its `extra`, or None."""
        saved = self._in(folder).read_latest(lambda message: print(message, file=sys.stderr))
        if saved is None:
            return None
        saved.restore(self._replica, loader)
        if not loader._micro_batch_size_given:
            loader._resize(saved.own["loader"]["micro_batch_size"])
        return saved.own.get("extra")

    def close(self) -> None:
        """Gives torch its own autocast lists back. A process that ends after training need not call it."""
        self._replica.close()

    def _in(self, folder: str | os.PathLike[str]) -> Checkpoints:
        path = Path(folder).absolute()
        return self._checkpoints.setdefault(path, Checkpoints(path, self._replica.context, keep=2))
