"""Taking an engine back to the end of its last whole step, on one rank alone."""

from collections.abc import Callable
from itertools import compress
from operator import attrgetter, is_, methodcaller, ne
from typing import Any

import torch

from launcher.engine.engine import Engine
from launcher.model.snapshot import Found, Snapshot
from launcher.model.undo import CannotUndo, WriteLog, copier_of
from launcher.torch_private import versions_of

_COPY, _REQUIRES_GRAD = methodcaller("copy"), attrgetter("requires_grad")


class Rollback:
    """The weights and the optimizers change only in an update, so a plain step copies nothing.

    The passes change buffers, which `ForwardState` has copied. `before_step` may change anything: `writes` sees its
    tensors. With several phases, one updates before the next has run, and only a small model is copied for that.
    """

    def __init__(self, engine: Engine, skipped: list[Any], has_before_step: bool) -> None:
        self._engine = engine
        self._changes_early = has_before_step or len(engine.phases) > 1
        self._optimizers = [each for phase in engine.phases.values() for each in phase.optimizer.members]
        self.model = Snapshot({"model": engine.model}, [*skipped, *self._optimizers], is_model=True)
        self.writes = WriteLog()
        self._sizes: list[int] = []
        self._containers: list[Any] = []
        self._of_optimizers: list[torch.Tensor] = []
        self._copied: list[torch.Tensor] = []
        self._copy: Callable[[bool], None] | None = None

    def mark(self, has_hooks: bool) -> None:
        """Comes at the end of a whole step."""
        self._tensors, self._names = self.model.tensors, self.model.tensor_names
        self._versions = self._versions_after_hook = versions_of(self._tensors)
        self._is_copied = self._has_updated = self.passes_have_begun = False
        self._requires_grad = list(map(_REQUIRES_GRAD, self._tensors)) if has_hooks else []
        if not self._changes_early:
            return
        if (sizes := [len(each.state) for each in self._optimizers]) != self._sizes:
            self._sizes = sizes
            self._find_optimizer_state()
        self.writes.clear()
        self._contents = list(map(_COPY, self._containers))
        self._scales = [phase.scale for phase in self._engine.phases.values()]

    def _find_optimizer_state(self) -> None:
        parts: list[Any] = [self._engine.strategy.state.findings]
        for phase in self._engine.phases.values():
            managed = phase.optimizer
            parts += [vars(managed), managed.members, managed.parallel.weights, vars(managed.scheduler or managed)]
        model = self._engine.model
        found = Found({"": parts}, {id(each): each for each in (*model.modules(), *model.parameters())})
        self._containers = [each.live for each in found.holders if isinstance(each.live, dict | list)]
        self._of_optimizers = [each for _, each in found.tensors]

    def after_hook(self) -> None:
        self._versions_after_hook = versions_of(self._tensors)

    def before_phases(self, count: int) -> None:
        if count > 1 and all(phase.optimizer.is_torchs_own for phase in self._engine.phases.values()):
            tensors = self._tensors + self._of_optimizers
            if len(tensors) != len(self._copied) or not all(map(is_, tensors, self._copied)):
                self._copied, self._copy = tensors, copier_of(tensors)
            if self._copy:
                self._copy(False)
                self._is_copied = True

    def before_passes(self) -> None:
        self.passes_have_begun = True

    def before_update(self) -> None:
        self._has_updated = True

    @torch.no_grad()
    def restore(self, is_in_hook: bool) -> None:
        """Raises `CannotUndo` if it is in doubt. The model's Python values are left to `model`."""
        engine, state = self._engine, self._engine.strategy.state
        if self._has_updated and not self._is_copied:
            raise CannotUndo("one phase of the next step has updated its weights")
        if not self.writes.is_complete:
            raise CannotUndo("before_step has changed tensors that are too large to copy in each step")
        if is_in_hook:
            self.after_hook()
        self._require_known(self._versions, self._versions_after_hook, self.writes.has)
        if not self._is_copied:
            copied = set(map(id, state.copied_values())) if self.passes_have_begun else set()
            self._require_known(self._versions_after_hook, versions_of(self._tensors), lambda each: id(each) in copied)
        engine.end_pause()
        for tensor, old in zip(self._tensors, self._requires_grad, strict=False):
            tensor.requires_grad_(old)
        if self.passes_have_begun:
            state.abandon_step(set(map(id, self._tensors)))
        if self._copy and self._is_copied:
            self._copy(True)
        if not self._changes_early:
            return
        self.writes.undo()
        for live, old in zip(self._containers, self._contents, strict=True):
            live.clear()
            (live.extend if isinstance(live, list) else live.update)(old)
        for phase, scale in zip(engine.phases.values(), self._scales, strict=True):
            phase.scale = scale

    def _require_known(self, before: list[int], after: list[int], is_known: Callable[[torch.Tensor], bool]) -> None:
        for name, tensor in compress(zip(self._names, self._tensors, strict=True), map(ne, before, after)):
            if not is_known(tensor):
                raise CannotUndo(f"the next step has changed {name}")
