"""What takes the memory of a job that has run out of it, and which settings would fit."""

import itertools
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch

import launcher
from launcher.config.amp import AMPConfig
from launcher.config.rules import check_rules
from launcher.config.schema import Config, show
from launcher.config.targets import arguments_of
from launcher.data.recipe_data import CannotShrink, RecipeData
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import TrainingError
from launcher.parallel.optimizer_list import needs_closure, parameters_of
from launcher.training.blocks import blocks_of
from launcher.training.engine import Engine
from launcher.training.hooks.attached import attached_to
from launcher.training.messages.activations import measure_activations
from launcher.training.messages.footprint import Layout, Sizes, parts, state_per_weight
from launcher.training.optimizers.build import optimizer_class
from launcher.training.recipe import Recipe
from launcher.training.step import is_out_of_memory

# The rest of a GPU's memory is left for CUDA itself, for gaps between tensors, and for the error of the estimate.
_USABLE_SHARE = 0.9
_MAX_SLOTS = 1024
# What `shard_model` does not work with, and the values that it needs.
_FOR_SHARDING = {"exchange": "auto", "shard_optimizer": None, "gradient_compression": None, "reproducible": False}

# Settings by their keys. `slots` counts those of all nodes.
Change = dict[str, Any]


@contextmanager
def explaining_out_of_memory(
    recipe: Recipe, config: Config, context: Context, data: RecipeData | None = None
) -> Iterator[None]:
    """Gives an out-of-memory error its advice. Without `data`, training has not started yet."""
    try:
        yield
    except (CannotShrink, RuntimeError, MemoryError) as error:
        view = attached_to(recipe).view
        model, engine = view.model(), view.engine()
        if model is None or not (isinstance(error, CannotShrink) or is_out_of_memory(error)):
            raise
        place = _drop_frames(error)
        size = data.train.micro_batch_size if data else 1
        with context.heartbeat.long_timeout():
            advice = place + _Advisor(recipe, config, context, model, engine, size).describe()
        if isinstance(error, CannotShrink):
            raise TrainingError(f"{error}\n{advice}") from None
        if size > 1 and config.micro_batch_size != "auto":
            vars(error)["memory_advice"] = advice  # `ExitStatus` puts it below the traceback.
            raise
        # With `auto`, the error gets here only from outside the training passes: an update, or a validation.
        when = f"at micro_batch_size={size}" if data else "before the first step"
        raise TrainingError(f"Out of memory on rank {context.rank} {when}: {error}\n{advice}") from None


def _drop_frames(error: BaseException) -> str:
    """Empties the traceback, which holds the activations. Returns a line with its last place in the user's code."""
    libraries = tuple(f"{Path(str(package.__file__)).parent}{os.sep}" for package in (torch, launcher))
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    link, error.__context__, error.__cause__ = error.__traceback__, None, None
    while link:
        following, link.tb_next = link.tb_next, None
        link = following
    return f"  That was at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}\n" if own else ""


@dataclass(frozen=True)
class _Option:
    change: Change
    need: float


class _Advisor:
    def __init__(
        self, recipe: Recipe, config: Config, context: Context, model: torch.nn.Module, engine: Engine | None, size: int
    ) -> None:
        self._blocks = blocks_of(recipe, model)
        optimizers = [phase.optimizer for phase in engine.phases.values()] if engine else []
        self._can_slice = all(each.parallel.can_shard for each in optimizers)
        self._can_shard = not any(needs_closure(each.optimizer) for each in optimizers)
        if engine:
            trained = {id(parameter) for each in optimizers for parameter in each.parallel.parameters}
            state = _state_of(engine)
        else:
            trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
            state = state_per_weight(optimizer_class(config), arguments_of(config.optimizer)) or 0.0
        is_rounded = engine is not None and config.amp.level in ("O2", "O3")
        self._sizes = Sizes.of(model, self._blocks, trained, state, is_rounded)
        if any(each.parallel.is_sharded for each in optimizers):
            config = replace(config, shard_optimizer=True)
        shards = engine.sharded.shards if engine and engine.sharded else context.size if config.shard_model else 1
        self._now = Layout(config, context.size, shards, size)
        self._activations = measure_activations(engine, self._blocks) if engine else None
        self._capacity = accelerator.gpu_memory(context.device) if accelerator.is_gpu(context.device) else None

    def describe(self) -> str:
        held = self._parts(self._now)
        total, is_known = sum(held.values()), self._activations is not None and self._activations.is_complete
        capacity = f", and its GPU has {_size(self._capacity)}" if self._capacity else ""
        lines = [f"  A slot needs {'about' if is_known else 'at least'} {_size(total)}{capacity}:"]
        shown = {name: _size(size) for name, size in held.items()}
        if not is_known:
            shown["activations"] = f"at least {shown['activations']}" if self._activations else "not known"
        lines += [f"    {name:<16} {size}" for name, size in shown.items()]
        options = self._options(total)
        if self._fits(total):  # The estimate lacks something, so it cannot tell what would fit.
            if is_known:
                lines.append("  That should fit. Look for other processes on the GPU, and tensors that the code keeps.")
            groups = {"Each of these needs less:": options}
        else:
            fitting = [option for option in options if self._fits(option.need)]
            rest = "but is not enough by itself" if self._capacity else "on each slot"
            groups = {
                "Each of these would fit" + (":" if is_known else ", if the activations leave room:"): fitting,
                f"Each of these needs less, {rest}:": [option for option in options if option not in fitting],
            }
        for title, group in groups.items():
            lines += [f"  {title}", *map(self._describe, group)] if group else []
        if self._now.micro_batch_size > 1:
            can_shrink = self._now.config.micro_batch_size != "auto" and self._layout({"micro_batch_size": "auto"})
            auto = " micro_batch_size=auto halves it until a step fits." if can_shrink else ""
            lines.append(f"  A smaller micro_batch_size gives the same gradient.{auto}")
        lines.append("  A smaller model needs less too, as do frozen layers and an optimizer with less state.")
        return "\n".join(lines)

    def _describe(self, option: _Option) -> str:
        words = " ".join(f"{key}={show(value)}" for key, value in option.change.items() if key != "slots")
        slots = f" on {option.change['slots']} slots" if "slots" in option.change else ""
        warning = " Small updates are then lost." if option.change.get("amp.level") == "O3" else ""
        return f"    {(words + slots).strip()}: {_size(option.need)}.{warning}"

    def _options(self, total: float) -> list[_Option]:
        """Each switch that saves memory, and the fewest that fit together if none of those that keep the run does."""
        now, config = self._now, self._now.config
        keeping: list[Change] = [{"micro_batch_size": 1}] if now.micro_batch_size > 1 else []
        keeping += [{"activation_checkpointing": True}] if self._blocks else []
        keeping += [{"shard_optimizer": True}] if self._can_slice and now.shards == 1 else []
        keeping += [self._sharding()] if self._can_shard and now.slots > now.shards else []
        changing: list[Change] = [{"amp.level": "O1"}] if config.amp.level == "O0" else []
        # A sharded model has no copies at O2, and at O1 a pass keeps one of each weight.
        changing += [{"amp.level": "O2"}] if config.amp.level != "O2" and now.shards > 1 else []
        changing += [{"reproducible": False}, {"ema.decay": None}, {"amp.level": "O3"}]
        options = [each for each in map(self._option, keeping + changing) if each and each.need < 0.99 * total]
        if self._fits(total) or self._capacity is None:
            return options
        if not any(self._fits(option.need) for option in options if option.change.keys() <= _keys(keeping)):
            more_slots = [n for n in (now.slots << k for k in range(1, 11)) if n <= _MAX_SLOTS and self._can_shard]
            others = [change for change in keeping if change.keys().isdisjoint({"shard_model", "shard_optimizer"})]
            searches = [_unions(keeping), *(_unions(others, self._sharding() | {"slots": n}) for n in more_slots)]
            found = (each for each in map(self._option, itertools.chain(*searches)) if each and self._fits(each.need))
            options = [*itertools.islice(found, 1), *options]
        return options

    def _sharding(self) -> Change:
        config = self._now.config
        change: Change = {} if config.shard_model is True else {"shard_model": True}
        change |= {key: value for key, value in _FOR_SHARDING.items() if (getattr(config, key) or value) != value}
        return change | ({"micro_batch_size": self._now.micro_batch_size} if config.micro_batch_size == "auto" else {})

    def _option(self, change: Change) -> _Option | None:
        """None if a rule refuses it. With smaller micro-batches, it has the largest that fit, if any do."""
        changes = [change]
        if change.get("micro_batch_size") == 1:
            size = self._now.micro_batch_size
            changes = [change | {"micro_batch_size": size >> k} for k in range(1, size.bit_length())] or changes
        layouts = [(each, layout) for each in changes if (layout := self._layout(each))]
        options = [_Option(each, sum(self._parts(layout).values())) for each, layout in layouts]
        return next((option for option in options if self._fits(option.need)), options[-1] if options else None)

    def _layout(self, change: Change) -> Layout | None:
        now, config = self._now, self._now.config
        config = replace(config, **{key: value for key, value in change.items() if "." not in key and key != "slots"})
        if "amp.level" in change:
            config = replace(config, amp=AMPConfig(level=change["amp.level"], dtype=config.amp.dtype))
        if "ema.decay" in change:
            config = replace(config, ema=replace(config.ema, decay=None))
        slots, size = change.get("slots", now.slots), change.get("micro_batch_size", "auto")
        shards = slots if config.shard_model is True else now.shards
        layout = Layout(config, slots, shards, now.micro_batch_size if size == "auto" else size)
        return None if check_rules(config) else layout

    def _parts(self, layout: Layout) -> dict[str, float]:
        return parts(self._sizes, layout, self._activations, self._now)

    def _fits(self, need: float) -> bool:
        return self._capacity is not None and need <= _USABLE_SHARE * self._capacity


def _keys(changes: Sequence[Change]) -> set[str]:
    return {key for change in changes for key in change}


def _unions(changes: Sequence[Change], base: Change | None = None) -> Iterator[Change]:
    """`base` with each choice of the `changes`, the fewest first."""
    for number in range(len(changes) + 1):
        for chosen in itertools.combinations(reversed(changes), number):
            yield reduce(dict.__or__, chosen, base or {})


def _state_of(engine: Engine) -> float:
    """The state of all optimizers, as a multiple of the trained weights."""
    state = weights = 0.0
    for phase in engine.phases.values():
        for member in phase.optimizer.members:
            own = sum(parameter.nbytes for parameter in parameters_of(member))
            multiple = state_per_weight(type(member), getattr(member, "defaults", {}))
            values = (value for of_weight in member.state.values() for value in of_weight.values())
            state += sum(v.nbytes for v in values if torch.is_tensor(v)) if multiple is None else multiple * own
            weights += own
    return state / max(weights, 1.0)


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 1000 * 2**20 else f"{size / 2**20:.3g} MiB"
