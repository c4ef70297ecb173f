"""An optimizer together with its scheduler and its EMA."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch.optim import Optimizer

from launcher.checkpoint.optimizer_state import follow_sharding, read_pieces
from launcher.checkpoint.serialization import encode
from launcher.checkpoint.shards import copy_saved
from launcher.checkpoint.weights import plain_name
from launcher.errors import refusal
from launcher.optim.schedule import Schedule
from launcher.parallel.hook_view import HookView
from launcher.parallel.local_optimizer import Piece
from launcher.parallel.optimizer_list import members_of, needs_closure, parameters_of
from launcher.parallel.step_hooks import step_with_hooks
from launcher.parallel.strategy import ParallelOptimizer
from launcher.torch_private import foreach_copy_, foreach_lerp_, has_step_hooks


def _has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))


def _has_own_state(optimizer: Optimizer) -> bool:
    has_own_method = getattr(optimizer.state_dict, "__func__", None) is not Optimizer.state_dict
    return has_own_method or not all(map(torch.is_tensor, optimizer.state))


class ManagedOptimizer:
    """A torch optimizer, and all that moves exactly when it applies an update: its scheduler and its weights' EMA.

    `optimizer` may be an `OptimizerList`, and `members` are the user's own optimizers.
    `parallel` is the same optimizer as the parallel strategy runs it. `names` has the model's parameters by `id`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        parallel: ParallelOptimizer,
        scheduler: Schedule | None,
        names: dict[int, str],
        ema_decay: float | None,
        hook_view: Callable[[], HookView],
    ) -> None:
        self._hook_view = hook_view
        self.optimizer, self.parallel, self.scheduler = optimizer, parallel, scheduler
        self.names = [names.get(id(p), f"(parameter {i} of the optimizer)") for i, p in enumerate(parallel.parameters)]
        self._outside_model = [i for i, parameter in enumerate(parallel.parameters) if id(parameter) not in names]
        self._ema = [weight.clone() for weight in parallel.weights] if ema_decay is not None else []
        self._ema_decay = ema_decay or 0.0
        self._ema_updates: int | None = 0  # None in a stored run that began without the warm-up
        self.members = members_of(optimizer)
        # In torch's ZeroRedundancyOptimizer, each rank has a part of the state, in an inner optimizer.
        self._spread: list[Any] = [each for each in self.members if hasattr(each, "consolidate_state_dict")]
        if self._spread and not all(map(is_, parameters_of(optimizer), parallel.parameters)):
            why = "Its inner optimizer would not get the fp32 master weights, and would train nothing."
            fix = "Use a plain optimizer with shard_optimizer=true."
            raise refusal(f"{type(self._spread[0]).__name__} at O2", why, fix)
        self._needs_closure = needs_closure(optimizer)
        # A schedule-free optimizer trains at one set of weights, and its eval() moves them to the ones to use.
        self._has_modes = any(map(_has_modes, self.members))
        parts = [*self.members, *(scheduler.schedulers if scheduler else ())]
        self.is_torchs_own = all(type(each).__module__.startswith(("torch.", "launcher.")) for each in parts)

    @property
    def lr(self) -> float | None:
        lr = self.optimizer.param_groups[0].get("lr")
        return None if lr is None else float(lr)

    def update(self, closure: Callable[[], float]) -> None:
        self.change_weights(closure)
        self.after_update()

    def change_weights(self, closure: Callable[[], float]) -> None:
        """Only an optimizer that requires `closure`, such as L-BFGS, gets it."""
        arguments = [closure] if self._needs_closure else []
        if any(map(has_step_hooks, self.members)):
            step_with_hooks(self._hook_view(), self.parallel, self.members, *arguments)
        else:
            self.parallel.step(*arguments)

    def after_update(self) -> None:
        """The part of an update whose numbers change in each step, and which a CUDA graph must not have."""
        if self._ema:
            decay = self._ema_decay
            if self._ema_updates is not None:  # Without a warm-up, a short run's average is mostly the first weights.
                self._ema_updates += 1
                decay = min(decay, (1 + self._ema_updates) / (10 + self._ema_updates))
            with torch.no_grad():
                ema, weights = map(self.parallel.own_parts, (self._ema, self.parallel.weights))
                foreach_lerp_(ema, weights, 1.0 - decay)
        if self.scheduler is not None:
            self.scheduler.after_update()

    def train(self) -> None:
        """Calls the optimizer's `train()`, if it has one."""
        if self._has_modes:
            self._set_mode("train")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Holds an optimizer that has `eval()` in that mode. Afterwards the weights have the bits that they had."""
        if not self._has_modes:
            yield
            return
        self.parallel.follow_parameters()
        before = [weight.clone() for weight in self.parallel.weights]
        self._set_mode("eval")
        # If nothing has moved, a hand-written loop may have called eval() itself. The next step calls train().
        has_moved = not all(map(torch.equal, before, self.parallel.weights))
        try:
            yield
        finally:
            if has_moved:
                self._set_mode("train")
                # The way there and back rounds, so the run would depend on when it is validated or saved.
                foreach_copy_(self.parallel.own_parts(self.parallel.weights), self.parallel.own_parts(before))
                self.parallel.copy_masters_to_model()

    def _set_mode(self, method: str) -> None:
        self.parallel.follow_parameters()
        for member in filter(_has_modes, self.members):
            getattr(member, method)()
        self.parallel.copy_masters_to_model()

    def ema_weights(self) -> dict[int, torch.Tensor]:
        """The EMA of each parameter, by its `id`. Empty without `ema.decay`."""
        return {id(parameter): ema for parameter, ema in zip(self.parallel.parameters, self._ema, strict=False)}

    def eval_weights(self) -> dict[int, torch.Tensor]:
        """Each parameter's value after the optimizer's `eval()`, by its `id`. Empty if it has no such method."""
        if not self._has_modes:
            return {}
        with self.evaluating():
            return {id(p): w.clone() for p, w in zip(self.parallel.parameters, self.parallel.weights, strict=True)}

    def state_pieces(self) -> list[Piece]:
        """What this rank saves of the optimizer's state. All ranks must call it before any calls `shared_state`."""
        for member in self._spread:
            member.consolidate_state_dict()
        pieces = self.parallel.state_pieces()
        return [] if pieces and self._own_state() is not None else pieces

    def _own_state(self) -> dict[str, Any] | None:
        """The `state_dict` of an optimizer that has more than a state per parameter, such as a wrapper of another."""
        if not any(map(_has_own_state, self.members)):
            return None
        states = [member.state_dict() for member in self.members]
        return states[0] if len(states) == 1 else {"members": states}

    def require_savable(self) -> None:
        """Raises the error that the first checkpoint would raise."""
        if not self._spread:
            encode({"optimizer": self._own_state()})

    def shared_state(self) -> dict[str, Any]:
        """The state that is the same on all ranks. The keys are stored in checkpoints."""
        groups = [{key: value for key, value in g.items() if key != "params"} for g in self.optimizer.param_groups]
        # The weights from which training goes on, where the checkpoint's model does not have them.
        loose = range(len(self.names)) if self._has_modes else self._outside_model
        return {
            "names": self.names,
            "groups": groups,
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "ema": self._ema or None,
            "ema_updates": self._ema_updates,
            "own_state": self._own_state(),
            "loose_weights": {index: self.parallel.weights[index] for index in loose},
        }

    @torch.no_grad()
    def load_state(self, shared: dict[str, Any], pieces: list[Piece]) -> None:
        """`pieces` are the `state_pieces()` of all the ranks that saved. Their tensors have not been read yet."""
        self.parallel.follow_parameters()
        weights = self.parallel.weights
        same_names = list(map(plain_name, shared["names"])) == list(map(plain_name, self.names))
        if not same_names or len(shared["groups"]) != len(self.optimizer.param_groups):
            raise ValueError("They trained other parameters, or had them in other groups")
        for index, weight in shared["loose_weights"].items():
            copy_saved(weights[index], weight)
        if self._ema:
            self._ema_updates = shared["ema_updates"] if shared["ema"] else 0
            for ema, saved in zip(self._ema, shared["ema"] or weights, strict=True):
                copy_saved(ema, saved)
        if shared["own_state"] is not None:
            self.optimizer.load_state_dict(shared["own_state"])
            follow_sharding(self.optimizer)
        else:
            self.parallel.load_state_pieces(read_pieces(pieces, weights, self.parallel.shard), shared["groups"])
        if self.scheduler is not None and shared["scheduler"] is not None:
            self.scheduler.load_state_dict(shared["scheduler"])
        self.parallel.copy_masters_to_model()
