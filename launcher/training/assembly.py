"""A recipe put together on one rank: its data, its model and its optimizers."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from launcher.config.schema import Config
from launcher.data.loader import Loader, Step
from launcher.data.seeding import seed_generators
from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal
from launcher.precision.levels import resolve_amp
from launcher.training.build import build_optimizer, is_default
from launcher.training.metrics import LossFunction, call_loss
from launcher.training.recipe import Phase, Recipe
from launcher.training.replica import Replica
from launcher.training.schedule import build_scheduler
from launcher.training.step import OutOfMemory, Riders, StepResult
from launcher.training.weights import load_into, read_weights


class Assembly:
    """`config` is the job's with nothing left open. `schedule_steps` is the length that an earlier start fixed."""

    def __init__(
        self, recipe: Recipe, config: Config, context: Context, resumed: bool = False, schedule_steps: int | None = None
    ) -> None:
        self.recipe, self.context = recipe, context
        # Where nodes may join later, they must find micro-batches to take.
        most_slots = max(context.size, int(config.slots or 1) * config.node_range[1])
        micro = config.micro_batch_size or math.ceil(config.global_batch_size / most_slots)
        self.config = config = replace(config, amp=resolve_amp(config.amp, context.device), micro_batch_size=micro)
        _set_up_torch(config, context.device)
        self.loader, self.validation = self._loaders()
        self.schedule_steps = config.scheduler.total_steps or schedule_steps or self.loader.total_steps

        model = self._model(initial=not resumed)
        self.phases = _check_phases(recipe.phases(model))
        optimizers = {phase.name: build_optimizer(phase, config, context.device) for phase in self.phases}
        total = self.schedule_steps
        schedulers = {
            phase.name: build_scheduler(
                optimizers[phase.name], config.scheduler, total and max(1, total // phase.every)
            )
            for phase in self.phases
        }
        self.replica = Replica(model, optimizers, schedulers, context, config)
        self._losses = {
            phase.name: torch.compile(phase.loss) if config.compile else phase.loss for phase in self.phases
        }
        self.validation_loss: LossFunction = self.phases[0].loss if is_default(recipe, "loss") else recipe.loss
        self._steps = iter(self.loader)

    def next_step(self) -> Step | None:
        return next(self._steps, None)

    def train(
        self, step: Step, riders: Riders = tuple, again: Callable[[str, StepResult], bool] | None = None
    ) -> tuple[Step, dict[str, StepResult], list[float]]:
        """Runs the step's phases. Out of memory, it cuts the step anew, which is why that is returned too.

        `again(phase, result)` may ask for a phase to be run once more.
        """
        results: dict[str, StepResult] = {}
        agreed: list[float] = []
        due = [phase for phase in self.phases if step.number % phase.every == 0]
        while due:
            name = due[0].name
            try:
                results[name], agreed = self.replica.step(name, step, self._losses[name], riders)
                if not (again and again(name, results[name])):
                    del due[0]
            except OutOfMemory:
                step = self._shrink()
        return step, results, agreed

    def check_skips(self, step: Step, results: dict[str, StepResult]) -> None:
        for phase in self.phases:
            if phase.name in results:
                self.replica.check_skips(phase.name, step, phase.loss, results[phase.name])

    @property
    def micro_batch_size(self) -> int:
        return self.loader._cutter.micro_batch_size

    def resize(self, micro_batch_size: int) -> None:
        for loader in filter(None, (self.loader, self.validation)):
            loader._resize(micro_batch_size)
        self._steps = iter(self.loader)

    def _shrink(self) -> Step:
        size = self.micro_batch_size
        if size == 1:
            raise TrainingError(
                "Out of memory with micro-batches of one example. Use a smaller model, or amp.level=O2."
            )
        if not self.loader._shared:
            raise TrainingError(
                f"Out of memory, and streams per slot cannot be recut. Use micro_batch_size={size // 2}."
            )
        if self.context.rank == 0:
            print(f"Out of memory at micro_batch_size={size}; going on with {(size + 1) // 2}.")
        if self.context.device.type == "cuda":
            torch.cuda.empty_cache()
        self.loader._rewind()
        self.resize((size + 1) // 2)
        return next(self._steps)

    def _loaders(self) -> tuple[Loader, Loader | None]:
        config, recipe = self.config, self.recipe
        seed_generators(config.seed)
        train, held_out = recipe.dataset("train"), recipe.dataset("validation")
        if train is None:
            raise refusal('dataset("train") returned None', "There is nothing to train on.", "Return a dataset.")
        if held_out is None and config.early_stop.patience:
            why = 'Patience counts validations, and dataset("validation") returned None.'
            raise refusal(f"early_stop.patience={config.early_stop.patience}", why, "Return a dataset there.")
        both: dict[str, Any] = {
            "global_batch_size": config.global_batch_size,
            "micro_batch_size": None if config.micro_batch_size == "auto" else config.micro_batch_size,
            "seed": config.seed,
            "workers": config.loader.workers,
            "streams": config.loader.streams,
            "collate": recipe.collate,
            "count": None if is_default(recipe, "count") else recipe.count,
        }
        order = {key: getattr(config, key) for key in ("aggregation_frequency", "shuffle", "drop_last")}
        loader = Loader(train, self.context, **both, **order, **asdict(config.max_length))
        if config.reproducible and not loader._shared:
            why = "Each slot has a stream of its own, so the data depend on the slots."
            raise refusal("reproducible=true", why, "Give all slots the same stream, or use reproducible=false.")
        return loader, None if held_out is None else Loader(held_out, self.context, **both, split="validation")

    def _model(self, initial: bool) -> torch.nn.Module:
        config, device = self.config, self.context.device
        seed_generators(config.seed, device)
        model = self.recipe.build_model()
        if not isinstance(model, torch.nn.Module):
            why = f"It returned {type(model).__name__}."
            raise refusal("build_model() gave no model", why, "Return a torch.nn.Module; several go into a ModuleDict.")
        model.to(device)
        if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            self._materialise(model)
        if not model.training:
            model.train()
        if initial and config.init_from:
            load_into(model, read_weights(Path(config.init_from)), Path(config.init_from))
        return torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) if config.sync_batchnorm else model

    def _materialise(self, model: torch.nn.Module) -> None:
        """Lazy layers learn their shapes from a forward pass, which in eval mode leaves no statistics behind."""
        batch = self.loader._sample().on(self.context.device)
        seed_generators(self.config.seed, self.context.device)
        for phase in self.recipe.phases(model.eval()):
            call_loss(phase.loss, model, batch)
        if lazy := [name for name, p in model.named_parameters() if torch.nn.parameter.is_lazy(p)]:
            why = "It is lazy, and a forward pass in eval mode did not reach it."
            raise refusal(f"{lazy[0]} has no shape", why, "Give that layer its sizes, or call it in build_model().")


def _check_phases(phases: Any) -> list[Phase]:
    phases = list(phases)
    if not phases or not all(isinstance(phase, Phase) for phase in phases):
        raise refusal("phases() is wrong", "It must return a list of launcher.Phase.", "Return one for each optimizer.")
    if len({phase.name for phase in phases}) < len(phases):
        raise refusal("phases() is wrong", "Two phases have one name.", "Give each its own.")
    if not all(isinstance(phase.every, int) for phase in phases) or min(phase.every for phase in phases) != 1:
        raise refusal("phases() is wrong", "Every step must train something.", "Give one phase every=1, and none less.")
    return phases


def _set_up_torch(config: Config, device: torch.device) -> None:
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = bool(config.tf32)
    if config.reproducible:
        # The number of threads changes the order of sums, and it would follow the slots.
        torch.set_num_threads(1)
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.backends.cudnn.benchmark = False
            torch.use_deterministic_algorithms(True)
