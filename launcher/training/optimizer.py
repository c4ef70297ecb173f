"""One optimizer with what goes with it: its parameters, their master weights, its schedule and its loss scale."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import optim

from launcher.config.rules import needs_flat_buffers
from launcher.config.schema import Config
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.parallel.ddp_reducer import DdpReducer
from launcher.parallel.flat_reducer import FlatReducer
from launcher.parallel.layout import Span, share_out
from launcher.parallel.reducer import GradientReducer, Gradients, LocalReducer, norms
from launcher.precision.scale import LossScale
from launcher.torch_private import foreach_copy_, foreach_lerp_

# These update each element by itself, so a piece of a parameter can stand in for the parameter.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adadelta, optim.Adagrad),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)
# Below this many elements, the extra barrier of a sharded update costs more than it saves.
_WORTH_SHARDING = 1 << 15


class ManagedOptimizer:
    def __init__(
        self,
        optimizer: optim.Optimizer,
        scheduler: Any,
        names: dict[int, str],
        masters: dict[int, torch.Tensor],
        context: Context,
        config: Config,
        sparse: bool,
    ) -> None:
        self.optimizer, self.scheduler, self._context = optimizer, scheduler, context
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.names = [names.get(id(p), f"(parameter {i} of the optimizer)") for i, p in enumerate(self.parameters)]
        # What the optimizer moves: a parameter's own storage, or its fp32 master.
        self.weights = [masters.get(id(parameter), parameter.detach()) for parameter in self.parameters]
        self._mastered = [i for i, parameter in enumerate(self.parameters) if id(parameter) in masters]
        self.scale = LossScale.initial(config.amp)
        self.ema = None if config.ema.decay is None else [weight.clone() for weight in self.weights]
        self._ema_decay = config.ema.decay or 0.0
        self.needs_closure = _needs_closure(optimizer)

        self._shares = share_out([weight.numel() for weight in self.weights], context.size)
        # The norm is summed from the ranks' shares, except where its bits must not depend on them.
        self._measured = self._shares[context.rank]
        if config.reproducible:
            self._measured = share_out([w.numel() for w in self.weights], 1)[0] if context.rank == 0 else []
        self.sharded = self._wants_shards(config)
        self.exchange = self._choose_exchange(config, sparse)
        self._targets = self._point_optimizer()

    def _wants_shards(self, config: Config) -> bool:
        able = type(self.optimizer) in ELEMENTWISE and not any(weight.is_complex() for weight in self.weights)
        if config.shard_optimizer and not able:
            why = f"{type(self.optimizer).__name__} is not known to update each element of a weight by itself."
            raise refusal("shard_optimizer=true", why, "Use shard_optimizer=false.")
        if config.shard_optimizer is not None:
            return config.shard_optimizer and self._context.size > 1
        large = sum(weight.numel() for weight in self.weights) >= _WORTH_SHARDING
        return able and large and self._shares_memory(config)

    def _shares_memory(self, config: Config) -> bool:
        on_one_cpu = self._context.shared_memory is not None and self._context.device.type == "cpu"
        return on_one_cpu and config.exchange != "ddp" and not config.gradient_compression

    def _choose_exchange(self, config: Config, sparse: bool) -> GradientReducer:
        context = self._context
        if context.size == 1 and not self._mastered and not config.reproducible:
            return LocalReducer(self.parameters)
        awkward = sparse or not all(isinstance(p, torch.nn.Parameter) and p.requires_grad for p in self.parameters)
        if awkward and (config.exchange == "ddp" or config.gradient_compression):
            what = "exchange=ddp" if config.exchange == "ddp" else f"gradient_compression={config.gradient_compression}"
            why = "That needs DDP, and this optimizer has sparse gradients or frozen parameters."
            raise refusal(what, why, "Use exchange=auto and gradient_compression=null.")
        if awkward or needs_flat_buffers(config) or config.exchange == "buffers" or self._shares_memory(config):
            share = self._shares[context.rank]
            return FlatReducer(self.parameters, self.weights, share, context, config.reproducible, self.sharded)
        return DdpReducer(self.parameters, context, config.bucket_mb, config.gradient_compression)

    def _point_optimizer(self) -> list[tuple[int, Span | None, torch.Tensor]]:
        """Puts masters or this rank's pieces in the place of the optimizer's parameters."""
        spans = {span.index: span for span in self._shares[self._context.rank]}
        mastered, targets, index = set(self._mastered), [], 0
        for group in self.optimizer.param_groups:
            kept = []
            for parameter in group["params"]:
                span = spans.get(index) if self.sharded else None
                state = self.optimizer.state.pop(parameter, None)
                if span is not None or not self.sharded:
                    weight = self.weights[index]
                    target = span.of(weight) if span else weight if index in mastered else parameter
                    if state:
                        self.optimizer.state[target] = _cut(state, weight, span)
                    kept.append(target)
                    targets.append((index, span, target))
                index += 1
            group["params"][:] = kept
        return targets

    @property
    def lr(self) -> float | None:
        lr = self.optimizer.param_groups[0].get("lr")
        return None if lr is None else float(lr)

    def partial_norms(self, gradients: Gradients) -> list[torch.Tensor]:
        """Norms whose squares, summed over the ranks, give the square of the whole gradient's."""
        pieces = []
        for span in self._measured:
            gradient = gradients[span.index]
            if gradient is not None:
                pieces.append(gradient if span.stop - span.start == gradient.numel() else span.of(gradient))
        return norms(pieces)

    def set_gradients(self, gradients: Gradients, used: Sequence[bool]) -> None:
        """A parameter that no rank used keeps no gradient, so that the optimizer leaves it alone, as torch does."""
        sparse = isinstance(self.optimizer, optim.SparseAdam)
        for index, span, target in self._targets:
            gradient = gradients[index] if used[index] else None
            if gradient is not None:
                gradient = span.of(gradient) if span else gradient.to_sparse(1) if sparse else gradient
            target.grad = gradient

    def update(self, closure: Callable[[], float]) -> None:
        self.optimizer.step(*([closure] if self.needs_closure else []))
        with torch.no_grad():
            if self.sharded:
                self.exchange.publish(self.weights, self._shares)
            self.refresh()
            if self.ema is not None:
                foreach_lerp_(self.ema, self.weights, 1.0 - self._ema_decay)
        if self.scheduler is not None:
            self.scheduler.step()

    @torch.no_grad()
    def refresh(self) -> None:
        """Rounds the masters into the model."""
        if self._mastered:
            foreach_copy_([self.parameters[i] for i in self._mastered], [self.weights[i] for i in self._mastered])

    def gradients(self) -> dict[str, torch.Tensor]:
        """The last update's gradients by name, on rank 0. All ranks must call it."""
        pieces = [
            _piece(i, span, {"": t.grad.to_dense().to("cpu", copy=True)})
            for i, span, t in self._targets
            if t.grad is not None
        ]
        if self.sharded:
            pieces = [piece for own in self._context.gather_on_rank_0(pieces) for piece in own]
        return {self.names[index]: state[""] for index, state in _assemble(pieces, self.weights).items()}

    def shared_state(self) -> dict[str, Any]:
        """What is the same on all ranks."""
        groups = [{key: value for key, value in g.items() if key != "params"} for g in self.optimizer.param_groups]
        return {
            "names": self.names,
            "groups": groups,
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "scale": self.scale.state_dict(),
            "ema": self.ema,
            "loose_weights": {i: w for i, w in enumerate(self.weights) if self.names[i].startswith("(")},
        }

    def optimizer_state(self) -> list[dict[str, Any]]:
        """This rank's part of the optimizer's state. A piece says which elements of its parameter it covers."""
        if self._context.rank and not self.sharded:
            return []
        return [
            _piece(index, span, self.optimizer.state[target])
            for index, span, target in self._targets
            if self.optimizer.state.get(target)
        ]

    @torch.no_grad()
    def load_state(self, shared: dict[str, Any], pieces: list[dict[str, Any]]) -> None:
        """`pieces` are those of all the ranks that saved, however many they were."""
        if shared["names"] != self.names or len(shared["groups"]) != len(self.optimizer.param_groups):
            raise ValueError("They trained other parameters, or had them in other groups")
        for index, weight in shared["loose_weights"].items():
            self.weights[index].copy_(weight)
        if self.ema is not None:
            for average, saved in zip(self.ema, shared["ema"] or self.weights, strict=True):
                average.copy_(saved)
        self.scale = LossScale(self.scale.amp, **shared["scale"])
        held = {index for index, _, _ in self._targets}
        whole = _assemble([piece for piece in pieces if piece["index"] in held], self.weights)
        states = {
            place: _cut(whole[index], self.weights[index], span)
            for place, (index, span, _) in enumerate(self._targets)
            if index in whole
        }
        groups = self.optimizer.state_dict()["param_groups"]
        for group, saved in zip(groups, shared["groups"], strict=True):
            # How an optimizer computes belongs to this start, which may be on another device.
            group.update({key: value for key, value in saved.items() if key not in ("fused", "foreach", "capturable")})
        self.optimizer.load_state_dict({"state": states, "param_groups": groups})
        if self.scheduler is not None and shared["scheduler"] is not None:
            self.scheduler.load_state_dict(shared["scheduler"])
        self.refresh()


def _needs_closure(optimizer: optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _cut(state: dict[str, Any], weight: torch.Tensor, span: Span | None) -> dict[str, Any]:
    """A parameter's optimizer state in the memory format of `weight`, or the part of it that `span` covers."""
    cut = dict(state)
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.shape == weight.shape and key not in ("step", "mu_product"):
            laid_out = torch.empty_like(weight, dtype=value.dtype).copy_(value)
            cut[key] = span.of(laid_out).clone() if span else laid_out
    return cut


def _piece(index: int, span: Span | None, state: dict[str, Any]) -> dict[str, Any]:
    return {"index": index, "span": span and [span.start, span.stop], "state": dict(state)}


def _assemble(pieces: list[dict[str, Any]], weights: list[torch.Tensor]) -> dict[int, dict[str, Any]]:
    """Each parameter's whole state, from pieces that any ranks held."""
    states: dict[int, dict[str, Any]] = {}
    for piece in pieces:
        index = piece["index"]
        whole = states.setdefault(index, {})
        for key, value in piece["state"].items():
            if piece["span"] and isinstance(value, torch.Tensor) and value.dim() == 1:
                if key not in whole:
                    whole[key] = torch.empty_like(weights[index], dtype=value.dtype, device="cpu")
                Span(index, *piece["span"]).of(whole[key]).copy_(value)
            else:
                whole[key] = value
    return states
