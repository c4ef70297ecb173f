"""What the user's hooks see of the weights, the gradients and the optimizers. It is the same under every strategy."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch

from launcher.errors import TrainingError
from launcher.model.patching import before_first_use_of_grad
from launcher.parallel.reducers.base import clear_gradients
from launcher.parallel.strategy import ParallelOptimizer, Strategy
from launcher.torch_private import parameter_and_module_slots


class HookView:
    """`keeps_frozen` says that the strategy has copies of frozen parameters too, so that none may be replaced."""

    def __init__(
        self, model: torch.nn.Module, strategy: Strategy, optimizers: Sequence[ParallelOptimizer], keeps_frozen: bool
    ) -> None:
        self._model, self._strategy, self._optimizers = model, strategy, optimizers
        self._trained = list({id(p): p for optimizer in optimizers for p in optimizer.parameters}.values())
        self._kinds, trained = set(map(type, self._trained)), set(map(id, self._trained))
        self._fixed = {name: p for name, p in model.named_parameters() if keeps_frozen or id(p) in trained}
        self._slots: list[Any] = []
        self._members: list[Any] | None = None  # of those slots
        self._shows_optimizers = False
        self._open: ExitStack | None = None

    @contextmanager
    def opened(self, with_gradients: bool) -> Iterator[None]:
        """Goes around the hooks, on all ranks. Inside, one rank may read weights and gradients alone."""
        before = list(map(attrgetter("grad"), self._trained))  # They may be scaled, or only this rank's.
        clear_gradients(self._trained)
        with ExitStack() as stack:
            stack.enter_context(self._strategy.exposing(self._optimizers))
            if with_gradients:
                stack.enter_context(before_first_use_of_grad(self._kinds, self._add_gradients))
            for optimizer in self._optimizers if self._shows_optimizers else ():
                stack.enter_context(optimizer.showing_parameters())
            self._open = stack
            stack.callback(setattr, self, "_open", None)
            yield
        self._require_same_parameters()
        for optimizer in self._optimizers:
            optimizer.follow_parameters()
        for parameter, gradient in zip(self._trained, before, strict=True):
            parameter.grad = gradient

    @contextmanager
    def opened_in_update(self) -> Iterator[None]:
        """Goes around an optimizer's own step hooks."""
        with self.opened(with_gradients=True):
            self.show_optimizers()
            yield
            self._strategy.wait_for_passes()

    def show_optimizers(self) -> None:
        """Once a hook has asked for the optimizers, they have the model's own parameters in every hook."""
        if self._open and not self._shows_optimizers:
            self._shows_optimizers = True
            for optimizer in self._optimizers:
                self._open.enter_context(optimizer.showing_parameters())

    def _add_gradients(self) -> None:
        """Of a parameter that several phases have updated, the last one's gradient counts."""
        pairs = chain.from_iterable(zip(o.parameters, o.applied_gradients(), strict=True) for o in self._optimizers)
        for parameter, gradient in {id(p): (p, g) for p, g in pairs if g is not None}.values():
            # The hook may have run a backward pass by now.
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    def _require_same_parameters(self) -> None:
        def members() -> list[Any]:
            return list(chain.from_iterable(map(methodcaller("values"), self._slots)))

        now = members()
        if self._members is not None and len(now) == len(self._members) and all(map(is_, now, self._members)):
            return
        present = set(map(id, self._model.parameters()))
        if name := next((name for name, parameter in self._fixed.items() if id(parameter) not in present), None):
            raise TrainingError(
                f"A hook has replaced or removed the parameter {name}. Training would go on with the old one.\n"
                "  Change its values: with copy_() under torch.no_grad(), with `.data = ...`, or with "
                "load_state_dict() without assign=True."
            )
        self._slots = [slots for module in self._model.modules() for slots in parameter_and_module_slots(module)]
        self._members = members()
