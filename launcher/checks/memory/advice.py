"""What takes the memory of a job that has run out of it, and which settings would fit."""

import itertools
import os
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any, cast

import torch

from launcher.api.blocks import blocks_of
from launcher.api.progress import current_run
from launcher.api.recipe import Recipe
from launcher.checks.memory.activations import measure_activations
from launcher.checks.memory.sizes import bytes_of, reducer_bytes, state_bytes, state_per_weight
from launcher.config.amp import AMPConfig, casts
from launcher.config.classes import optimizer_class
from launcher.config.rules import check_rules
from launcher.config.schema import Config, show
from launcher.config.targets import arguments_of
from launcher.data.recipe_data import CannotShrink, RecipeData
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.engine.engine import Engine
from launcher.engine.step import is_out_of_memory
from launcher.errors import TrainingError
from launcher.parallel.local_optimizer import can_shard
from launcher.parallel.optimizer_list import needs_closure, parameters_of
from launcher.precision.casting import LOW_DTYPES
from launcher.tracebacks import place_of

# The rest of a GPU's memory is left for CUDA itself, for gaps between tensors, and for the error of the estimate.
_USABLE_SHARE = 0.9
# What is left of fp32 activations under AMP. It is more than half, because some ops stay in fp32.
_SHARE_UNDER_AMP = 0.6
_MAX_SLOTS = 1024
# What `shard_model` does not work with, and the values that it needs.
_FOR_SHARDING = {"exchange": "auto", "shard_optimizer": None, "gradient_compression": None, "reproducible": False}

Change = dict[str, Any]  # Settings by their keys. `slots` counts those of all nodes.


@contextmanager
def explaining_out_of_memory(
    recipe: Recipe, config: Config, context: Context, data: RecipeData | None = None
) -> Iterator[None]:
    """Gives an out-of-memory error its advice. Without `data`, training has not started yet."""
    try:
        yield
    except (CannotShrink, RuntimeError, MemoryError) as error:
        view = current_run()
        model, engine = view.model(), cast(Engine | None, view.engine())
        if model is None or not (isinstance(error, CannotShrink) or is_out_of_memory(error)):
            raise
        frames = traceback.format_exc()
        link, error.__context__, error.__cause__ = error.__traceback__, None, None
        while link:  # The frames hold the activations.
            link.tb_next, link = None, link.tb_next
        size = (data.train.micro_batch_tokens or data.train.micro_batch_size) if data else 1
        with context.heartbeat.long_timeout():
            advice = f"{place_of(frames)}\n{_Advisor(recipe, config, context, model, engine, size).describe()}"
        if isinstance(error, CannotShrink):
            error = TrainingError(f"{error}\n{advice}")
        elif size == 1 or config.micro_batch_size == "auto":
            # With `auto`, the error gets here only from outside the training passes: an update, or a validation.
            when = f"at {_key_of_cut(config)}={size}" if data else "before the first step"
            error = TrainingError(f"Out of memory on rank {context.rank} {when}: {error}\n{advice}")
        vars(error).update(memory_advice=advice, full_traceback=frames)  # for `ExitStatus`, and for the rank's log
        raise error from None


def _key_of_cut(config: Config) -> str:
    return "micro_batch_tokens" if config.micro_batch_tokens else "micro_batch_size"


def _limit(config: Config, device: torch.device) -> tuple[float | None, str]:
    """The bytes of its GPU that a worker may use, and the words that say so."""
    if not accelerator.is_gpu(device):
        return None, ""
    whole, workers = accelerator.gpu_memory(device), min(config.slots_per_gpu, int(os.getenv("LOCAL_WORLD_SIZE", 1)))
    shares = {"slots_per_gpu": 1 / workers, "set_per_process_memory_fraction": accelerator.memory_fraction(device)}
    share, cause = min((share, cause) for cause, share in shares.items())
    if share == 1:
        return whole, f", and its GPU has {_size(whole)}"
    return share * whole, f", and {cause} leaves it {_size(share * whole)} of its GPU's {_size(whole)}"


class _Advisor:
    """Measures what the job holds, and works out what each setting would change in that."""

    def __init__(
        self, recipe: Recipe, config: Config, context: Context, model: torch.nn.Module, engine: Engine | None, size: int
    ) -> None:
        self._config, self._slots, self._size, self._blocks = config, context.size, size, blocks_of(recipe, model)
        self._shards = engine.sharded.shards if engine and engine.sharded else context.size if config.shard_model else 1
        self._key = _key_of_cut(config)
        self._level = config.amp.level if engine else "O0"  # that the model's tensors have now
        self._capacity, self._limit = _limit(config, context.device)
        optimizers = [phase.optimizer for phase in engine.phases.values()] if engine else []
        self._can_slice = all(can_shard(each.optimizer, each.parallel.weights) for each in optimizers)
        self._can_slice &= all(each.parallel.shard is None for each in optimizers)
        self._can_shard = not any(needs_closure(each.optimizer) for each in optimizers)
        trained = {parameter for each in optimizers for parameter in each.parallel.parameters}
        trained = trained or {parameter for parameter in model.parameters() if parameter.requires_grad}
        tensors, members = [*model.parameters(), *model.buffers()], [m for each in optimizers for m in each.members]
        self._weights, self._trained = self._at_o0(tensors), self._at_o0(trained)
        self._outside = self._at_o0({*model.parameters()} - {p for block in self._blocks for p in block.parameters()})
        self._largest = max((self._at_o0(block.parameters()) for block in self._blocks), default=0)
        state = sum(map(state_bytes, members))
        if engine:
            self._state_per_weight = state / max(1, sum(p.nbytes for each in members for p in parameters_of(each)))
        else:
            self._state_per_weight = state_per_weight(optimizer_class(config), arguments_of(config.optimizer)) or 0.0
        self._activations = measure_activations(engine, self._blocks) if engine else None
        self._held = (self._weights, self._trained * min(self._slots, 2.0), self._trained * self._state_per_weight)
        if engine and not engine.sharded:
            weights = bytes_of([*tensors, *(weight for each in optimizers for weight in each.parallel.weights)])
            sums = sum(reducer_bytes(each.parallel, self._slots) for each in optimizers)
            self._held = weights, sum(parameter.nbytes for parameter in trained) + sums, state

    def _at_o0(self, tensors: Iterable[torch.Tensor]) -> int:
        is_rounded = self._level in ("O2", "O3")
        return sum(t.numel() * (4 if is_rounded and t.dtype in LOW_DTYPES else t.element_size()) for t in tensors)

    def _parts(self, change: Change) -> dict[str, float]:
        """The bytes on one slot after the `change`, by what they hold."""
        config, trained, copies = self._changed(change), self._trained, min(self._slots, 2)
        shards = change.get("slots", self._slots) if config.shard_model is True else self._shards
        weights, gradients, state = self._held
        ema = trained / shards if config.ema.decay is not None else 0.0
        if shards > 1:
            # FSDP2 gathers the next block while one runs. Each gather and each reduction also has a buffer.
            weights = self._weights // shards + self._outside + 3 * self._largest
            gradients = trained / shards + 2 * (self._outside + self._largest) * trained / max(self._weights, 1)
            state = trained * self._state_per_weight / shards
        elif config.reproducible != self._config.reproducible:
            gradients = trained * copies
        state /= self._slots if config.shard_optimizer and self._can_slice else 1
        if config.amp.level == "O3" != self._level:
            sums_in_fp32 = config.reproducible or config.micro_batch_size == "auto"
            gradients = gradients - (self._level != "O2") * trained / 2 if sums_in_fp32 else trained * copies / 2
            weights, state = self._weights // 2, state / 2
        weights += self._weights // 2 if config.amp.level == "O1" else 0  # A pass keeps autocast's copies.
        parts = {"weights": weights, "gradients": gradients, "optimizer state": state}
        parts |= {"EMA": ema / 2 if config.amp.level == "O3" else ema} if ema else {}
        if self._activations:
            kept = self._activations.checkpointed if config.activation_checkpointing else self._activations.plain
            kept *= _SHARE_UNDER_AMP if casts(config.amp) and not casts(self._config.amp) else 1
            parts["activations"] = kept * change.get(self._key, self._size) / self._size
        return parts

    def describe(self) -> str:
        total, is_known = self._need({}), self._activations is not None and self._activations.is_complete
        lines = [f"  A slot needs {'about' if is_known else 'at least'} {_size(total)}{self._limit}:"]
        shown = {name: _size(size) for name, size in self._parts({}).items()}
        if not is_known:
            shown["activations"] = f"at least {shown['activations']}" if self._activations else "not known"
        lines += [f"    {name:<16} {size}" for name, size in shown.items()]
        options = self._options()
        if self._fits({}):  # The estimate lacks something, so it cannot tell what would fit.
            if is_known:
                lines.append("  That should fit. Look for other processes on the GPU, and tensors that the code keeps.")
            groups = {"Each of these needs less:": options}
        else:
            fitting = list(filter(self._fits, options))
            rest = "but is not enough by itself" if self._capacity else "on each slot"
            groups = {
                "Each of these would fit" + (":" if is_known else ", if the activations leave room:"): fitting,
                f"Each of these needs less, {rest}:": [option for option in options if option not in fitting],
            }
        for title, group in groups.items():
            lines += [f"  {title}", *map(self._describe, group)] if group else []
        if self._size > 1:
            is_new = self._config.micro_batch_size != "auto"
            can_shrink = is_new and not check_rules(self._changed({"micro_batch_size": "auto"}))
            auto = " micro_batch_size=auto halves it until a step fits." if can_shrink else ""
            lines.append(f"  A smaller {self._key} gives the same gradient.{auto}")
        lines.append("  A smaller model needs less too, as do frozen layers and an optimizer with less state.")
        return "\n".join(lines)

    def _describe(self, change: Change) -> str:
        words = " ".join(f"{key}={show(value)}" for key, value in change.items() if key != "slots")
        slots = f" on {change['slots']} slots" if "slots" in change else ""
        warning = " Small updates are then lost." if change.get("amp.level") == "O3" else ""
        return f"    {(words + slots).strip()}: {_size(self._need(change))}.{warning}"

    def _options(self) -> list[Change]:
        """Each switch that saves memory, and the fewest that fit together if none of those that keep the run does."""
        config = self._config
        sharding: Change = {} if config.shard_model is True else {"shard_model": True}
        sharding |= {key: value for key, value in _FOR_SHARDING.items() if (getattr(config, key) or value) != value}
        sharding |= {"micro_batch_size": self._size} if config.micro_batch_size == "auto" else {}
        smaller: list[Change] = [{self._key: 1}] if self._size > 1 else []
        smaller += [{"activation_checkpointing": True}] if self._blocks else []
        keeping = smaller + ([{"shard_optimizer": True}] if self._can_slice and self._shards == 1 else [])
        keeping += [sharding] if self._can_shard and self._slots > self._shards else []
        changing: list[Change] = [{"amp.level": "O1"}] if config.amp.level == "O0" else []
        # A sharded model has no copies at O2, and at O1 a pass keeps one of each weight.
        changing += [{"amp.level": "O2"}] if config.amp.level != "O2" and self._shards > 1 else []
        changing += [{"reproducible": False}, {"ema.decay": None}, {"amp.level": "O3"}]
        options = [each for each in self._allowed(keeping + changing) if self._need(each) < 0.99 * self._need({})]
        if self._capacity is None or any(map(self._fits, self._allowed([{}, *keeping]))):
            return options
        more_slots = [n for n in (self._slots << k for k in range(1, 11)) if n <= _MAX_SLOTS and self._can_shard]
        unions = itertools.chain(_unions(keeping, {}), *(_unions(smaller, sharding | {"slots": n}) for n in more_slots))
        return [*itertools.islice(filter(self._fits, self._allowed(unions)), 1), *options]

    def _allowed(self, changes: Iterable[Change]) -> Iterator[Change]:
        """Those that no rule refuses. One with smaller micro-batches gets the largest that fit, if any do."""
        for change in changes:
            halves = range(1, self._size.bit_length() if change.get(self._key) == 1 else 0)
            best = next(filter(self._fits, (change | {self._key: self._size >> k} for k in halves)), change)
            if not check_rules(self._changed(best)):
                yield best

    def _changed(self, change: Change) -> Config:
        config = replace(self._config, **{k: value for k, value in change.items() if "." not in k and k != "slots"})
        if "amp.level" in change:
            config = replace(config, amp=AMPConfig(level=change["amp.level"], dtype=config.amp.dtype))
        return replace(config, ema=replace(config.ema, decay=None)) if "ema.decay" in change else config

    def _need(self, change: Change) -> float:
        return sum(self._parts(change).values())

    def _fits(self, change: Change) -> bool:
        return self._capacity is not None and self._need(change) <= _USABLE_SHARE * self._capacity


def _unions(changes: Sequence[Change], base: Change) -> Iterator[Change]:
    """`base` with each choice of the `changes`, the fewest first."""
    for number in range(len(changes) + 1):
        for chosen in itertools.combinations(reversed(changes), number):
            yield reduce(dict.__or__, chosen, base)


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 1000 * 2**20 else f"{size / 2**20:.3g} MiB"
