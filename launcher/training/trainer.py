"""The launcher's step and checkpoints, for a hand-written loop."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from launcher.api.blocks import checked_blocks
from launcher.api.step_result import StepResult
from launcher.build.settings import resolve_settings
from launcher.checkpoint.manager import Checkpoints
from launcher.checks.cut.first_step import LossTrials
from launcher.checks.overflow.watch import OverflowWatch
from launcher.config.amp import AMPConfig
from launcher.config.rules import check_rules
from launcher.config.schema import Checkpoint, Config
from launcher.data.batches import StepData
from launcher.data.loader import Loader, Step, internal_of, loader_of
from launcher.data.seeding import preserving_generators
from launcher.distributed.context import Context
from launcher.distributed.team import Team, context_of
from launcher.engine.engine import Engine, PhaseSpec
from launcher.engine.item_count import ItemCounter
from launcher.engine.loss import LossFunction
from launcher.engine.saving import checkpoint_state, load_checkpoint
from launcher.errors import Refusal, refusal
from launcher.evaluation.validate import validate
from launcher.model.blocks import repeated_modules
from launcher.optim.schedule import Schedule
from launcher.parallel.fsdp.mesh import count_shards, require_unsharded
from launcher.parallel.optimizer_list import join_optimizers
from launcher.precision.levels import Precision
from launcher.precision.widening import widen_with_optimizers
from launcher.reporting.terminal import describe_missing_size

if TYPE_CHECKING:
    from launcher.parallel.fsdp.model import ShardedModel

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]

_MAIN = "main"


class Trainer:
    """Trains `model`, which must be on `team.device`. The model, optimizer and scheduler stay your own objects.

    For several optimizers, give `optimizer` and `scheduler` as dicts by name if each has its own loss, or as lists if
    they share one. With `shard_model`, the model may be on the CPU, and it is sharded in place, by its `blocks`.
    Every rank must make the same calls.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizers | Mapping[str, Optimizers],
        team: Team,
        *,
        amp: AMPConfig | None = None,
        scheduler: Any = None,
        clip_norm: float | None = None,
        average_aggregated_gradients: bool = True,
        reproducible: bool = False,
        seed: int = 0,
        shard_model: bool | str = False,
        blocks: Iterable[torch.nn.Module] | None = None,
    ) -> None:
        config = Config(
            amp=amp or AMPConfig(),
            clip_norm=clip_norm,
            average_aggregated_gradients=average_aggregated_gradients,
            reproducible=reproducible,
            seed=seed,
            shard_model=shard_model,
            # Sharding would replace the parameters with slices, in an optimizer that the caller still uses.
            shard_optimizer=False,
        )
        if problems := check_rules(config):
            raise Refusal(*problems)
        require_unsharded(model)
        allowed = (team.device, torch.device("cpu")) if shard_model else (team.device,)
        if elsewhere := [name for name, p in model.named_parameters() if p.device not in allowed]:
            fix = "Call model.to(team.device) before making the optimizer."
            raise refusal(f"{elsewhere[0]} is not on {team.device}", "Each rank trains on its own device.", fix)
        optimizers = dict(optimizer) if isinstance(optimizer, Mapping) else {_MAIN: optimizer}
        schedulers = dict(scheduler) if isinstance(scheduler, Mapping) else {_MAIN: scheduler}
        if unknown := [name for name, each in schedulers.items() if each is not None and name not in optimizers]:
            raise refusal(f"the scheduler {unknown[0]}", "No optimizer has that name.", "Give it its optimizer's name.")
        self._context = context_of(team)
        members = [one for each in optimizers.values() for one in (each if isinstance(each, Sequence) else [each])]
        widen_with_optimizers(model, config.amp, members)
        sharded = _place(model, members, blocks, config, self._context) if shard_model else None
        specs = [_phase_spec(name, each, schedulers.get(name)) for name, each in optimizers.items()]
        self._engine = Engine(model, specs, resolve_settings(config, self._context), self._context, sharded)
        self._overflows = OverflowWatch(self._engine)
        self._counters: dict[str, ItemCounter] = {}
        self._decided: set[str] = set()
        self._warn_of_default_size = reproducible and team.rank == 0
        self._checkpoints: dict[Path, Checkpoints] = {}

    def step(self, step: Step, loss: LossFunction, optimizer: str = _MAIN) -> StepResult:
        """One update from `loss(model, batch)`, which is like `Recipe.loss`. `optimizer` names one of several."""
        if optimizer not in self._engine.phases:
            names = ", ".join(self._engine.phases)
            raise refusal(
                f"optimizer={optimizer!r}", "The trainer has no optimizer of that name.", f"Name one of {names}."
            )
        data, amp = internal_of(step), self._engine.settings.amp
        if len(data.batches) > 1 and amp.level == "O3":
            raise Refusal(*check_rules(Config(amp=amp, aggregation_frequency=len(data.batches))))
        if self._warn_of_default_size and data.default_micro_batch_size:
            self._warn_of_default_size = False
            print(describe_missing_size(data.default_micro_batch_size), file=sys.stderr)
        self._engine.wait_for_passes()
        self._engine.adopt_new_parameters()
        with preserving_generators(self._context.device):
            data = self._counted(step, optimizer, loss)
            return self._engine.train_phase(optimizer, data, loss, self._overflows.check)

    def _counted(self, step: Step, name: str, loss: LossFunction) -> StepData:
        """The step with the counts of its loss, as for a recipe without `count`. Each optimizer has its own rule."""
        engine, loader, data = self._engine, loader_of(step), internal_of(step)
        if not loader.counts_examples:
            return data
        counter = engine.counter = self._counters.setdefault(name, ItemCounter())
        if name not in self._decided:
            slots_decide_cut = self._context.slots > 1 and data.default_micro_batch_size
            trials = LossTrials(engine, {name: loss}, loader.collate)
            counter.find = partial(trials.in_first_step, loader.first_examples if slots_decide_cut else None)
        try:
            data = engine.made_step(data)
            self._decided |= set() if counter.find else {name}
        finally:
            counter.find, engine.counter = None, ItemCounter()  # A closure may hold large tensors.
        return data

    def validate(self, loader: Loader, loss: LossFunction) -> dict[str, float]:
        """The means of the loss and its metrics over one pass of `loader`'s dataset, and their `count`.

        The pass ends early at the loader's length, if that is given in steps, batches or records.
        """
        engine, steps = self._engine, internal_of(loader)
        if steps.counts_examples:  # As in a recipe, the first optimizer's loss decides what the items are.
            engine.counter = self._counters.get(next(iter(engine.phases)), engine.counter)
        try:
            with preserving_generators(self._context.device):
                return validate(engine, steps, loss) or {}
        finally:
            engine.counter = ItemCounter()

    def state_dict(self) -> dict[str, Any]:
        """The model's `state_dict` with floats in fp32; at O2, the master weights."""
        if self._engine.sharded:  # One rank may call this alone, and an optimizer's eval() would need all.
            return self._engine.whole_weights() | self._engine.other_state()
        tensors, others = self._engine.model_state(ema=True)
        return tensors | others

    def save(self, folder: str | os.PathLike[str], loader: Loader, extra: Any = None, keep: int = 2) -> None:
        """Writes `folder/step-N`, with the loader's position and `extra`, and keeps the latest `keep` of them."""
        if problems := check_rules(Config(checkpoint=Checkpoint(keep=keep))):
            raise Refusal(*problems)
        self._engine.adopt_new_parameters()
        checkpoints = self._checkpoints_in(folder)
        checkpoints.keep = keep
        step, own = internal_of(loader).position.steps, {"loader": loader.state_dict(), "extra": extra}
        own["item_counts"] = {name: self._counters[name].state_dict() for name in self._decided}
        checkpoints.save(step, lambda: checkpoint_state(self._engine, own, step), wait=True)

    def load(self, folder: str | os.PathLike[str], loader: Loader) -> Any:
        """Loads the latest undamaged checkpoint in `folder`, if there is one. Returns its `extra`, or None."""
        saved = self._checkpoints_in(folder).read_latest(lambda message: print(message, file=sys.stderr))
        if saved is None:
            return None
        steps = internal_of(loader)
        steps.load_state_dict(saved.own["loader"])
        self._engine.adopt_new_parameters()
        load_checkpoint(self._engine, saved)
        # A checkpoint without them is of a loop that has counted its examples.
        counts = saved.own.get("item_counts", dict.fromkeys(self._engine.phases))
        self._counters, self._decided = {name: ItemCounter() for name in counts}, set(counts)
        for name, state in counts.items():
            self._counters[name].load_state_dict(state)
        if steps.micro_batch_size_is_default:
            steps.set_micro_batch_size(saved.own["loader"]["micro_batch_size"])
        return saved.own.get("extra")

    def close(self) -> None:
        """Restores torch's own autocast lists. A process that ends after training need not call it."""
        self._engine.close()

    def _checkpoints_in(self, folder: str | os.PathLike[str]) -> Checkpoints:
        path = Path(folder).absolute()
        return self._checkpoints.setdefault(path, Checkpoints(path, self._context, keep=2))


def _place(
    model: torch.nn.Module,
    members: Sequence[torch.optim.Optimizer],
    blocks: Iterable[torch.nn.Module] | None,
    config: Config,
    context: Context,
) -> "ShardedModel | None":
    """Puts the model and its optimizers' state on the device: sharded, or whole if there is only one shard."""
    chosen = repeated_modules(model) if blocks is None else checked_blocks(blocks, model)
    sharded = None
    if (shards := count_shards(config.shard_model, context)) > 1:
        from launcher.parallel.fsdp.model import ShardedModel  # Importing FSDP2 is slow.

        sharded = ShardedModel(model, chosen, shards, Precision(config.amp, context.device), context)
        for member in members:
            sharded.adopt(member)
    else:
        model.to(context.device)
    for member in members:
        if member.state:  # Loading moves the state to its parameters' device.
            member.load_state_dict(member.state_dict())
    return sharded


def _phase_spec(name: str, optimizers: Optimizers, schedulers: Any) -> PhaseSpec:
    optimizer = join_optimizers(optimizers)
    listed = schedulers if isinstance(schedulers, list | tuple) else [schedulers]
    listed = [each for each in listed if each is not None]
    return PhaseSpec(name, optimizer, Schedule(optimizer, listed) if listed else None)
