"""What has changed in some objects since a moment, as an entry of a checkpoint, and making those changes again."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from launcher.data.seeding import set_state, state_of
from launcher.model.lost_values import (
    functions_in,
    has_tensor,
    hooks_of,
    is_copy_of,
    is_iterator_of_data,
    is_large_state,
)
from launcher.model.places import is_dense, is_writable_array
from launcher.model.state_walk import MAX_ENTERED, StateWalk, digest, is_public, is_same, overwrite
from launcher.model.users_code import is_users_class
from launcher.model.value_packing import ITERATOR, TOO_LARGE, CannotSave, Packer, name_of_class, unpack
from launcher.model.walk import Holder, copy_of, generator_state, is_name, position_of
from launcher.precision.modules import CastForward, Scope
from launcher.redaction import redact
from launcher.structure import is_dtensor
from launcher.torch_private import unsaved_buffer_names, version_of

_MAX_COMPARED_KEYS = 1 << 18
# A dict with more changed keys is saved as one value.
_MAX_SINGLE_KEYS = 64
_HOOK = "a hook was added or removed"
_GRADIENT_HOOK = "a hook of its gradient was added or removed"
ONLY_FOR_TRAINING = (ITERATOR, _GRADIENT_HOOK)  # reasons for a loss that `evaluate` can bear
_UNKNOWN = object()  # In a copy, it differs from any value.


class ChangedValues(StateWalk):
    """Remembers what `roots` hold now. The numbers in the tensors `saved_elsewhere` are not its job.

    A change is a list: what to do, the name of something that is there now, and a packed key and value. That form is
    stored in checkpoints.
    """

    def __init__(self, roots: Mapping[str, Any], skipped: Iterable[Any], saved_elsewhere: Iterable[Any]) -> None:
        super().__init__(skipped)
        self._saved_elsewhere = set(map(id, saved_elsewhere))
        self.generators: dict[str, Any] = {}
        self.new_generators: list[str] = []  # the changes that had one, in the last call of `changes`
        # The training state that this call could not save: for each, its place and the functions that were there.
        self.lost: dict[str, list[Any]] = {}
        self._objects: dict[str, Any] = {}
        self._too_long: dict[str, int] = {}  # A cache that was too large is not packed again until it is shorter.
        self._times_named: Counter[str] = Counter()
        self._requires_grad: dict[str, Any] = {}
        self._gradient_hooks: dict[str, list[str]] = {}
        # For tensors, arrays, generators and iterators: a function that reads their state, and what it gave.
        self._states: dict[str, tuple[Callable[[], Any], Any]] = {}
        for name, root in roots.items():
            self._walk({name: root})
        holders = {f"{each.name} {each.part} {each.owner is None}": each for each in self._holders}
        self._copies = {name: replace(each, copy=copy_of(each.live)) for name, each in holders.items()}
        # A copy of the model shares this with it. In a job without AMP, it is one that casts nothing.
        scopes = (each.scope for each in self._objects.values() if type(each) is CastForward)
        self._objects["the precision"] = next(scopes, Scope("none", "cpu", torch.float32, False, False))
        self._names = {id(value): name for name, value in self._objects.items()}
        self._classes = {name_of_class(kind): kind for kind in set(map(type, self._objects.values()))}

    def _visit(self, name: str, value: Any, depth: int) -> None:
        self._times_named[name] += 1
        if name in self._objects:  # The items of a deque have one name.
            name = f"{name}#{self._times_named[name]}"
        self._objects[name] = value
        super()._visit(name, value, depth)

    def _add_numbers(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._requires_grad[name], self._gradient_hooks[name] = value.requires_grad, hooks_of(value)
        if id(value) in self._saved_elsewhere:
            return
        if is_dtensor(value):  # All ranks must save their shards, and only some may have changed.
            self._states[name] = object, None
        elif is_dense(value) or is_writable_array(value):
            is_on_gpu = isinstance(value, torch.Tensor) and not value.is_cpu
            self._watch(name, partial(digest, value, is_on_gpu or self.may_read(value.nbytes)))
        elif isinstance(value, torch.Tensor):
            self._watch(name, partial(version_of, value))

    def _add_generator(self, name: str, generator: Any) -> None:
        self.generators[name] = generator
        self._watch(name, partial(generator_state, generator))

    def _add_iterator(self, name: str, iterator: Any) -> None:
        self._watch(name, position_of(iterator) or object)

    def _watch(self, name: str, read: Callable[[], Any]) -> None:
        self._states[name] = read, read()

    def count_copies_as_changed(self, weights: Iterable[torch.Tensor]) -> None:
        """A copy of a weight must be saved although it does not change: after a resume, it would be of a later step."""
        tensors = {name: self._objects[name] for name in self._states if is_dense(self._objects[name])}
        shapes = {tensor.shape for tensor in tensors.values()}
        weights = [each for each in weights if is_dense(each) and each.shape in shapes]
        starts, dtypes = {_start_of(each, each.dtype) for each in weights}, {each.dtype for each in weights}
        shapes = {each.shape for each in weights}
        for name, tensor in tensors.items():
            if tensor.shape in shapes and any(_start_of(tensor, dtype) in starts for dtype in dtypes):
                self._states[name] = object, None

    def changes(self, max_bytes: int) -> tuple[dict[str, list[Any]], dict[str, str]]:
        """The changes by their names, and the reason for each that cannot be saved."""
        packer, changes, unsaved = Packer(self._names, self._classes, max_bytes), {}, {}
        self.lost = {}
        for label, action, target, key, value in self._differences():
            try:
                if sampled := next((each for each in self._sampled if label.startswith(f"{each}[")), None):
                    label, value = sampled, CannotSave(TOO_LARGE)
                elif label in self._too_long and isinstance(value, dict | list) and len(value) >= self._too_long[label]:
                    value = CannotSave(TOO_LARGE)
                if isinstance(value, CannotSave):
                    raise value
                changes[f"{label} {action}"] = [action, target, *packer.pack(f"{label} {action}", key, value)]
            except CannotSave as error:
                unsaved[label] = str(error)
                if (
                    not sampled
                    and redact(label) == label
                    and (lost := self._as_lost(action, target, key, value, str(error)))
                ):
                    self.lost[label] = lost
                if str(error) == TOO_LARGE and isinstance(value, dict | list) and len(value) > MAX_ENTERED:
                    self._too_long[label] = len(value)
        self.new_generators = [label.rpartition(" ")[0] for label in packer.with_generators]
        return changes, unsaved

    def _as_lost(self, action: str, target: str, key: Any, value: Any, why: str) -> list[Any] | None:
        """The entry of `lost` for a change that cannot be saved. None unless it is plainly training state."""
        if why == _GRADIENT_HOOK:
            return [target, None, hooks_of(self._objects[target])]
        if (holder := self._copies.get(target)) is None:
            is_state = why == TOO_LARGE if action == "numbers" else is_iterator_of_data(self._objects[target])
            return [target, None, None] if is_state else None
        if why == _HOOK or (action == "set" and isinstance(key, str | int)):
            old, new = (functions_in(holder, each, key) for each in (holder.copy, holder.live))
            if old != new if why == _HOOK else old and new and why != TOO_LARGE:
                return [target, key, new if old != new else None]
        if action == "set" and is_copy_of(value, self._objects.values()):
            return [target, None, None]
        if action == "set" and why == TOO_LARGE and holder.owner is not None:
            return [target, None, None] if is_large_state(value, holder.copy.get(key)) else None
        return [target, None, None] if is_iterator_of_data(value) else None

    def has_again(self, target: str, key: Any, functions: list[str] | None) -> bool:
        """For an entry of `lost`: whether the user's code has put those functions back."""
        if target in self._gradient_hooks:
            return self._gradient_hooks[target] == functions
        holder = self._copies.get(target)
        return holder is not None and functions is not None and functions_in(holder, holder.live, key) == functions

    def has_place(self, target: str) -> bool:
        return target in self._copies or target in self._objects

    def _differences(self) -> Iterator[tuple[str, str, str, Any, Any]]:
        """For each: its name, what to do, to which holder or object, and a key and a value."""
        for target, holder in self._copies.items():
            if holder.part != "_parameters" and not is_same(holder):
                for label, action, key, value in _differences_in(holder):
                    yield label, action, target, key, value
        for name, old in self._requires_grad.items():
            if (tensor := self._objects[name]).is_leaf and tensor.requires_grad is not old:
                yield name, "requires_grad", name, None, tensor.requires_grad
            if hooks_of(tensor) != self._gradient_hooks[name]:
                yield name, "", name, None, CannotSave(_GRADIENT_HOOK)
        for name, (read, old) in self._states.items():
            if read() != old:
                value = self._objects[name]
                if isinstance(value, Iterator):
                    yield name, "", name, None, CannotSave(ITERATOR)
                elif name in self.generators:
                    yield name, "state", name, None, state_of(value)
                else:  # Another object, since this one would be packed as its name.
                    yield name, "numbers", name, None, value.detach() if torch.is_tensor(value) else value.view()

    def apply(self, changes: Mapping[str, list[Any]], device: torch.device) -> dict[str, bool]:
        """Makes the changes, which are then saved again whatever their values.

        Returns those that do not fit, and for each whether it is plainly training state.
        """
        objects, failed = dict(self._objects), {}
        for label, (action, target, *packed) in changes.items():
            try:
                self._apply(action, target, *(unpack(each, objects, self._classes, device) for each in packed))
            except (LookupError, RuntimeError, TypeError, ValueError, AttributeError):
                is_state = action in ("numbers", "requires_grad") or label.endswith(".training set")
                failed[label.removesuffix(f" {action}")] = is_state or (action != "state" and has_tensor(packed))
        return failed

    @torch.no_grad()
    def _apply(self, action: str, target: str, key: Any, value: Any) -> None:
        if action == "requires_grad":
            self._objects[target].requires_grad_(value)
            self._requires_grad[target] = _UNKNOWN
        elif action in ("state", "numbers"):
            (set_state if action == "state" else overwrite)(self._objects[target], value)
            self._states[target] = self._states[target][0], _UNKNOWN
        elif action == "fill":
            self._copies[target].fill(value)
            self._copies[target].copy.append(_UNKNOWN)
        elif action == "order":
            live = self._copies[target].live
            for each in filter(live.__contains__, value):
                live[each] = live.pop(each)
        else:
            holder, entries = self._copies[target], {key: value} if action == "set" else value
            holder.copy.update(dict.fromkeys(entries, _UNKNOWN))
            for each in entries:
                holder.remove(each) if action == "delete" else holder.put(each, entries[each])


def _start_of(tensor: torch.Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    return tensor.shape, *tensor.detach().flatten()[:8].to(dtype).tolist()


def _differences_in(holder: Holder) -> Iterator[tuple[str, str, Any, Any]]:
    live, name = holder.live, holder.name
    if not isinstance(live, Mapping):
        yield name, "fill", None, list(live)
        return
    if len(live) > _MAX_COMPARED_KEYS:
        yield name, "", None, CannotSave(TOO_LARGE)
        return
    keys = [key for key in holder.changed_keys() if _is_state(holder, key)]
    if holder.has_hooks:
        yield from [(name, "", None, CannotSave(_HOOK))] * bool(keys)
        return
    entries = {key: live[key] for key in keys if key in live}
    if len(entries) < len(keys):
        yield name + holder.part, "delete", None, [key for key in keys if key not in live]
    if holder.owner is None and (len(entries) > _MAX_SINGLE_KEYS or not all(map(is_name, entries))):
        yield name, "update", None, entries
    else:
        yield from ((holder.label(key), "set", key, value) for key, value in entries.items())
    if holder.owner is None and list(map(id, live)) != [id(key) for key in holder.copy | entries if key in live]:
        yield name, "order", None, list(live)


def _is_state(holder: Holder, key: Any) -> bool:
    owner, value = holder.owner, holder.live.get(key)
    if holder.part == "_buffers":
        return key in unsaved_buffer_names(owner) or value is None
    if issubclass(type(owner), torch.nn.Module) and torch.is_tensor(value) and not value.is_leaf:
        return False  # an output that was kept, or a weight that each pass computes
    if _is_mark_of_a_library(holder, key, value):
        return False
    return owner is None or is_public(owner, key)


def _is_mark_of_a_library(holder: Holder, key: Any, value: Any) -> bool:
    """A library marks a module for what it does once, such as adding its hooks. A new process must do that again."""
    if value is not True or not issubclass(type(holder.owner), torch.nn.Module) or not str(key).startswith("_"):
        return False
    return "hook" in key or (key not in holder.copy and not is_users_class(type(holder.owner)))
