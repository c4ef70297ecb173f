"""A replicated model's weights at full precision."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from launcher.precision.casting import LOW_DTYPES
from launcher.precision.levels import Precision

Tensors = dict[str, torch.Tensor]


class MasterWeights:
    """Applies the precision to the model. At O2 it keeps the fp32 values of the weights that this rounds.

    `trained` and `masters` identify parameters by their `id`.
    """

    def __init__(self, model: torch.nn.Module, precision: Precision, trained: Collection[int]) -> None:
        self._model = model
        before = {id(parameter): parameter.data for parameter in model.parameters()}
        precision.apply(model)
        rounded = [p for p in model.parameters() if p.dtype in LOW_DTYPES] if precision.amp.level == "O2" else []
        self.masters = {id(p): before[id(p)].to(torch.float32, copy=True) for p in rounded if id(p) in trained}
        # The fp32 values of frozen weights are needed only for saving, so they stay on the CPU.
        self._frozen = {id(p): before[id(p)].cpu().float() for p in rounded if id(p) not in trained}

    def start_training(self, parameter: torch.Tensor) -> None:
        """Gives a master weight to a rounded parameter that no optimizer had so far."""
        if (kept := self._frozen.pop(id(parameter), None)) is not None:
            kept, now = kept.to(parameter.device), parameter.detach()
            self.masters[id(parameter)] = torch.where(kept.to(now.dtype) == now, kept, now.float())

    def follow_change(self, parameter: torch.Tensor) -> None:
        """Adds to the master weight what other code has changed in the rounded parameter."""
        if (master := self.masters.get(id(parameter))) is not None:
            now, before = parameter.detach(), master.to(parameter.dtype)
            master.copy_(torch.where(now == before, master, now + (master - before)))

    @contextmanager
    def replaced(self, values: dict[int, torch.Tensor]) -> Iterator[None]:
        """For a while, the model has other values for some parameters, given by their `id`."""
        saved = [(p, p.detach().clone()) for p in self._model.parameters() if id(p) in values]
        for parameter, _ in saved:
            parameter.data.copy_(values[id(parameter)])
        try:
            yield
        finally:
            for parameter, value in saved:
                parameter.data.copy_(value)

    def state(self, replacements: dict[int, torch.Tensor]) -> tuple[Tensors, dict[str, Any]]:
        """The model's `state_dict` in two parts: plain tensors, with floats in fp32 or better, and everything else.

        `replacements` has other values for some parameters, by their `id`. The tensors are not copies.
        """
        tensors, others = {}, {}
        for name, value in self._model.state_dict(keep_vars=True).items():
            if not isinstance(value, torch.Tensor) or value.is_sparse or value.dtype is torch.complex128:
                others[name] = value
                continue
            key, value = id(value), value.detach()
            if key in self._frozen and torch.equal(self._frozen[key].to(value.dtype), value.cpu()):
                value = self._frozen[key]
            value = replacements.get(key, self.masters.get(key, value))
            tensors[name] = value.float() if value.dtype in LOW_DTYPES else value
        return tensors, others

    @torch.no_grad()
    def load(self, state: dict[str, Any]) -> None:
        """Takes the fp32 values from a `state_dict` that the model itself has already loaded."""
        for name, value in self._model.state_dict(keep_vars=True).items():
            for kept in (self.masters, self._frozen):
                if id(value) in kept:
                    kept[id(value)].copy_(state[name])
