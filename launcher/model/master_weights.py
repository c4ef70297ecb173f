"""A replicated model's weights at full precision."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from launcher.errors import TrainingError
from launcher.model.places import fingerprint
from launcher.precision.casting import LOW_DTYPES
from launcher.precision.levels import Precision
from launcher.precision.widening import widens
from launcher.torch_private import foreach_copy_, is_unwritten, version_of, watch_for_writes

Tensors = dict[str, torch.Tensor]

# Hooks get frozen weights in fp32 if those have at most this many elements, or twice as many as the trained ones.
_FEW_FROZEN_ELEMENTS = 1 << 26


class MasterWeights:
    """Applies the precision to the model. At O2 it keeps the fp32 values of the weights that this rounds.

    `trained` and `masters` identify parameters by their `id`. A sharded model has no `round_weights`, because FSDP2
    rounds each block as it gathers it.
    """

    def __init__(
        self, model: torch.nn.Module, precision: Precision, trained: Collection[int], round_weights: bool = True
    ) -> None:
        self._model, self._widens = model, widens(precision.amp)
        before = {id(parameter): parameter.data for parameter in model.parameters()}
        precision.apply(model, round_weights)
        has_masters = round_weights and precision.amp.level == "O2"
        rounded = [p for p in model.parameters() if p.dtype in LOW_DTYPES] if has_masters else []
        self.masters = {id(p): before[id(p)].to(torch.float32, copy=True) for p in rounded if id(p) in trained}
        # The fp32 values of frozen weights are needed only for saving, so they stay on the CPU.
        self._frozen = {id(p): before[id(p)].cpu().float() for p in rounded if id(p) not in trained}
        self._rounded = rounded
        self._changed: dict[int, torch.Tensor] = {}  # fingerprints of the 16-bit weights that a hook has written to

    def start_training(self, parameter: torch.Tensor) -> None:
        """Gives a master weight to a rounded parameter that no optimizer had so far."""
        if (kept := self._frozen.pop(id(parameter), None)) is not None:
            kept, now = kept.to(parameter.device), parameter.detach()
            self.masters[id(parameter)] = torch.where(kept.to(now.dtype) == now, kept, now.float())
        elif self._widens and parameter.dtype in LOW_DTYPES and id(parameter) not in self.masters:
            parameter.data = parameter.data.float()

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

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        """For a while, the rounded parameters are their fp32 values. Afterwards they are rounded from those again.

        In 16 bits, a small change would be lost: in bf16, 1 + 0.001 is 1.
        """
        exact = self.masters | self._frozen_on_device()
        parameters = [parameter for parameter in self._rounded if id(parameter) in exact]
        rounded, values = [p.data for p in parameters], [exact[id(p)] for p in parameters]
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value
        left = [parameter for parameter in self._rounded if id(parameter) not in exact]
        marks = [(p, version_of(p), p.detach() if watch_for_writes(p) else None) for p in left]
        reshaped = []
        try:
            yield
        finally:
            for parameter, low, value in zip(parameters, rounded, values, strict=True):
                if parameter.shape != value.shape:
                    reshaped.append(f"{self._name_of(parameter)} the shape {tuple(parameter.shape)}")
                elif not parameter.data.is_set_to(value):  # after `parameter.data = ...`
                    value.copy_(parameter.data.clone())
                parameter.data, parameter.grad = low, None
            if parameters:
                foreach_copy_(rounded, values)
        if reshaped:
            raise TrainingError(f"A hook has given {reshaped[0]}.\n  Give it its final shape before training starts.")
        for parameter, version, view in marks:
            if (is_certain := version_of(parameter) != version) or not is_unwritten(parameter, view):
                self._refuse_second_change(parameter, is_certain)

    def _refuse_second_change(self, parameter: torch.Tensor, is_certain: bool) -> None:
        """One change of a 16-bit weight is rounded once, as the passes would round it. More changes would drift."""
        before, self._changed[id(parameter)] = self._changed.get(id(parameter)), fingerprint(parameter)
        if before is not None and (is_certain or not torch.equal(before, self._changed[id(parameter)])):
            raise TrainingError(
                f"Hooks keep changing the frozen weight {self._name_of(parameter)}, which has 16 bits, so small "
                "changes are lost. The frozen weights are too many to keep in fp32 as well.\n"
                "  Name its module in amp.keep_fp32, or use amp.level=O1."
            )

    def _name_of(self, parameter: torch.Tensor) -> str:
        return next((name for name, each in self._model.named_parameters() if each is parameter), "a parameter")

    def _frozen_on_device(self) -> dict[int, torch.Tensor]:
        """The fp32 values of the frozen weights, which move to the device for good. None of them if they are many."""
        frozen, trained = (sum(value.numel() for value in kept.values()) for kept in (self._frozen, self.masters))
        if frozen > max(_FEW_FROZEN_ELEMENTS, 2 * trained):
            return {}
        for parameter in self._rounded:
            if (kept := self._frozen.get(id(parameter))) is not None:
                self._frozen[id(parameter)] = kept = kept.to(parameter.device)
                # A forward pass may have changed the rounded weight.
                torch.where(kept.to(parameter.dtype) == parameter.data, kept, parameter.data, out=kept)
        return self._frozen

    def state(self, replacements: dict[int, torch.Tensor], widen: bool = True) -> tuple[Tensors, dict[str, Any]]:
        """The model's `state_dict` in two parts: plain tensors, with floats in fp32 or better, and everything else.

        `replacements` has other values for some parameters, by their `id`. Without `widen`, floats that exist only in
        16 bits stay so, and then no tensor is a copy.
        """
        tensors, others = {}, {}
        for name, value in self._model.state_dict(keep_vars=True).items():
            if not isinstance(value, torch.Tensor) or value.is_sparse or value.dtype is torch.complex128:
                others[name] = value
                continue
            key, value = id(value), value.detach()
            if key in self._frozen and torch.equal(self._frozen[key].to(value.dtype).cpu(), value.cpu()):
                value = self._frozen[key]
            value = replacements.get(key, self.masters.get(key, value))
            tensors[name] = value.float() if widen and value.dtype in LOW_DTYPES else value
        return tensors, others

    @torch.no_grad()
    def load(self, state: dict[str, Any]) -> None:
        """Takes the fp32 values from a `state_dict` that the model itself has already loaded."""
        for name, value in self._model.state_dict(keep_vars=True).items():
            for kept in (self.masters, self._frozen):
                if id(value) in kept:
                    kept[id(value)].copy_(state[name])
