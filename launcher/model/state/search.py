"""Finding out which parameters, buffers and attributes a model's forward pass changes."""

from collections.abc import Collection
from typing import Any

import torch

from launcher.model.places import Place, different, fingerprint, is_dense, layout_of
from launcher.torch_private import own_buffers

# A larger tensor is compared by its fingerprint, since copies of all of them would not fit on the device.
_MAX_COPIED_ELEMENTS = 1 << 16


class ModelPlaces:
    """The places that may hold state, by their names in the model: parameters, buffers, numbers and tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        # torch.compile's wrapper gets the name of the module in it, and is then replaced by that module.
        self.modules = {
            ".".join(part for part in prefix.split(".") if part != "_orig_mod"): module
            for prefix, module in model.named_modules()
        }
        self.all: dict[str, Place] = {}
        seen: set[int] = set()
        for prefix, module in self.modules.items():
            parameters = dict(module.named_parameters(recurse=False))
            names = [name for name, p in parameters.items() if is_dense(p) and id(p) not in seen]
            seen.update(map(id, parameters.values()))
            names += [name for name, buffer in own_buffers(module).items() if buffer is None or is_dense(buffer)]
            for name, value in vars(module).items():
                # The older spectral_norm and weight_norm compute an attribute from such parameters in every pass.
                is_derived = f"{name}_orig" in parameters or f"{name}_g" in parameters
                if name != "training" and not is_derived and _is_plain(value) and not isinstance(value, str | None):
                    names.append(name)
            self.all |= {_key(prefix, name): Place(module, name) for name in names}

    def find(self, key: str) -> Place | None:
        """Also finds an attribute that was None or missing at the start. None if the model has no such module."""
        prefix, _, name = key.rpartition(".")
        return self.all.get(key) or (Place(self.modules[prefix], name) if prefix in self.modules else None)


class Search:
    """Remembers a whole model before a step, except the places that are `ignored`, and tells what has changed since.

    `old` has the earlier values, of large parameters only with `copy_weights`. `copies` are the ones that the caller
    already has.
    """

    def __init__(
        self, places: ModelPlaces, copies: dict[str, Any], ignored: Collection[str], copy_weights: bool = False
    ) -> None:
        self._places, self.old = places, {key: value for key, value in copies.items() if key not in ignored}
        self._fingerprints: dict[str, torch.Tensor] = {}
        self._attributes = {prefix: _attributes(module) for prefix, module in places.modules.items()}
        for key, place in places.all.items():
            if key in copies or key in ignored:
                continue
            value = place.get()
            if not is_dense(value) or value.numel() <= _MAX_COPIED_ELEMENTS:
                self.old[key] = place.copy()
                continue
            self._fingerprints[key] = fingerprint(value)
            if copy_weights or not place.is_parameter:
                self.old[key] = value.detach().to("cpu", copy=True)
        self._searched = {key: place for key, place in places.all.items() if key not in ignored}
        self._layouts = {key: layout_of(place.get()) for key, place in self._searched.items()}

    def changed(self) -> set[str]:
        pairs = {}
        for key, place in self._searched.items():
            now = place.get()
            if place.is_parameter and layout_of(now) != self._layouts[key]:
                continue  # That is an error, which the optimizer reports.
            if key in self._fingerprints:
                pairs[key] = self._fingerprints[key], fingerprint(now) if is_dense(now) else None
            elif _is_plain(now) or place.is_in_state_dict:
                pairs[key] = self.old[key], now
        found = different(pairs)
        for prefix in {key.rpartition(".")[0] for key in found if not self._searched[key].is_in_state_dict}:
            found = self._with_related_attributes(prefix, found)
        return found

    def old_value(self, key: str) -> Any:
        prefix, _, name = key.rpartition(".")
        return self.old.get(key, self._attributes[prefix].get(name))

    def _with_related_attributes(self, prefix: str, found: set[str]) -> set[str]:
        """What changes together in a module must stay together, as a cache and its length do. So it is all or none."""
        module, before = self._places.modules[prefix], self._attributes[prefix]
        related = set()
        for name, value in _attributes(module).items():
            key = _key(prefix, name)
            has_graph = isinstance(value, torch.Tensor) and value.requires_grad
            if value is before.get(name) or key in self._places.all or has_graph or name == "training":
                continue
            if not _is_plain(value) or name in own_buffers(module):
                return {k for k in found if k.rpartition(".")[0] != prefix or self._searched[k].is_in_state_dict}
            related.add(key)
        return found | related


def _key(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    return vars(module) | own_buffers(module)


def _is_plain(value: Any) -> bool:
    """Whether it can be state. A tensor with a graph is an output that was kept, such as an auxiliary loss."""
    return not value.requires_grad if is_dense(value) else type(value) in (bool, int, float, str, type(None))
