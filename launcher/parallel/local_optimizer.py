"""Making a torch optimizer update master weights, or only this rank's shard of the weights.

Its state is saved as pieces. A piece is a dict with a parameter's `index`, the `span` of elements that it covers (None
for all), and their `state`. With a span, it also has the `strides` that give the elements their order.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_, is_not, methodcaller, ne
from typing import Any, NamedTuple

import torch
from torch import optim

from launcher.parallel.optimizer_list import has_replaced_step, members_of, parameters_of
from launcher.parallel.reducers.base import Gradients
from launcher.parallel.slices import ParameterSlice, Shard

Piece = dict[str, Any]

# These optimizers update each element independently, so they can be given a slice in place of a parameter.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adadelta, optim.Adagrad),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)


def not_elementwise(optimizer: optim.Optimizer) -> list[str]:
    """The names of those of the user's optimizers that cannot be given slices."""
    return [
        type(member).__name__ + (" with a replaced step()" if type(member) in _ELEMENTWISE else "")
        for member in members_of(optimizer)
        if type(member) not in _ELEMENTWISE or has_replaced_step(member)
    ]


def can_shard(optimizer: optim.Optimizer, weights: Sequence[torch.Tensor]) -> bool:
    return not not_elementwise(optimizer) and not any(weight.is_complex() for weight in weights)


def taking_sparse_gradients(optimizer: optim.Optimizer) -> set[int]:
    """The `id` of each parameter for which a sparse gradient gives the same update as a dense one, or is required."""

    def takes_them(member: optim.Optimizer, group: dict[str, Any]) -> bool:
        touches_all_rows = any(group.get(key) for key in ("momentum", "weight_decay", "fused"))
        return isinstance(member, optim.SparseAdam) or (
            type(member) in (optim.SGD, optim.Adagrad) and not touches_all_rows
        )

    groups = (group for member in members_of(optimizer) for group in member.param_groups if takes_them(member, group))
    return {id(parameter) for group in groups for parameter in group["params"]}


class _Target(NamedTuple):
    """A tensor that the optimizer updates: a parameter, its master weight, or a slice of either."""

    parameter_index: int
    part: ParameterSlice | None
    tensor: torch.Tensor


class LocalOptimizer:
    """Replaces the parameters in `optimizer.param_groups` with the tensors that this rank updates.

    `weights` has the master weight or the data of each parameter. `shard` is None if this rank updates all of them.
    """

    def __init__(
        self, optimizer: optim.Optimizer, weights: list[torch.Tensor], with_master: set[int], shard: Shard | None
    ) -> None:
        self._optimizer, self._weights = optimizer, weights
        self._targets: list[_Target] = []
        self._indices: list[range] = []  # of each group's parameters
        parts, index = {part.index: part for part in shard or ()}, 0
        for member, group in [(each, group) for each in members_of(optimizer) for group in each.param_groups]:
            tensors = []
            self._indices.append(range(index, index + len(group["params"])))
            for parameter in group["params"]:
                part, state = parts.get(index), member.state.pop(parameter, None)
                if part is not None or shard is None:
                    weight = weights[index]
                    tensor = part.of(weight) if part else weight if index in with_master else parameter
                    if state:
                        member.state[tensor] = _slice_state(state, weight, part)
                    tensors.append(tensor)
                    self._targets.append(_Target(index, part, tensor))
                index += 1
            group["params"][:] = tensors
        self._tensors = [target.tensor for target in self._targets]
        self.has_parameters = shard is None and not with_master  # whether the groups still have the model's own

    def set_gradients(self, gradients: Gradients, used: Sequence[bool]) -> None:
        """A parameter that no rank used gets no gradient, so the optimizer skips it, as in plain PyTorch."""
        sparse_adams = [each for each in members_of(self._optimizer) if isinstance(each, optim.SparseAdam)]
        if not sparse_adams and self._has(gradients, used):
            return
        sparse = {id(tensor) for each in sparse_adams for tensor in parameters_of(each)}
        for index, part, tensor in self._targets:
            gradient = gradients[index] if used[index] else None
            if gradient is not None:
                if gradient.is_sparse and id(tensor) not in taking_sparse_gradients(self._optimizer):
                    gradient = gradient.to_dense()  # A hook has changed the optimizer's settings.
                gradient = part.of(gradient) if part else gradient.to_sparse(1) if id(tensor) in sparse else gradient
                gradient = gradient if gradient.dtype is tensor.dtype else gradient.to(tensor.dtype)
            tensor.grad = gradient

    def _has(self, gradients: Gradients, used: Sequence[bool]) -> bool:
        """Whether the gradients are already in place. They are on one rank, and finding that out is quick."""
        now = list(map(attrgetter("grad"), self._tensors))
        if list(map(is_not, now, repeat(None))) != used or any(map(attrgetter("is_sparse"), compress(now, used))):
            return False
        return all(compress(map(is_, now, gradients), used))

    def added_parameters(self) -> list[torch.Tensor]:
        """The parameters that the optimizer has got since, as from `add_param_group`."""
        groups = self._optimizer.param_groups
        if sum(len(group["params"]) for group in groups) <= len(self._targets):
            return []
        known = {id(target.tensor) for target in self._targets}
        return [tensor for group in groups for tensor in group["params"] if id(tensor) not in known]

    def release(self, parameters: Sequence[torch.Tensor]) -> None:
        """Puts the parameters back in the place of their master weights. The optimizer must not be sharded."""
        original = {id(tensor): parameters[index] for index, _, tensor in self._targets}
        state = self._optimizer.state
        for group in self._optimizer.param_groups:
            for place, tensor in enumerate(group["params"]):
                group["params"][place] = original.get(id(tensor), tensor)
                if tensor in state:
                    state[group["params"][place]] = state.pop(tensor)

    @contextmanager
    def showing(self, parameters: Sequence[torch.Tensor]) -> Iterator[None]:
        """For a while, the optimizer has the parameters. Their state is that of the tensors that this rank updates."""
        if self.has_parameters:
            yield
            return
        tensors = {index: tensor for index, _, tensor in self._targets}
        no_slice = partial(torch.empty, 0, device=self._weights[0].device)
        for member, listed, indices in self._groups():
            listed[: sum(index in tensors for index in indices)] = [parameters[index] for index in indices]
            for index in indices:
                if index not in tensors:
                    member.state[parameters[index]] = defaultdict(no_slice)
                elif tensors[index] in member.state:
                    member.state[parameters[index]] = member.state.pop(tensors[index])
        try:
            yield
        finally:
            for member, listed, indices in self._groups():
                listed[: len(indices)] = [tensors[index] for index in indices if index in tensors]
                for index in indices:
                    if (state := member.state.pop(parameters[index], None)) and index in tensors:
                        member.state[tensors[index]] = state

    def _groups(self) -> list[tuple[optim.Optimizer, list[torch.Tensor], range]]:
        groups = [(member, group["params"]) for member in members_of(self._optimizer) for group in member.param_groups]
        return [(*group, indices) for group, indices in zip(groups, self._indices, strict=False)]

    def follow_weights(self) -> None:
        """Makes the slices views of `weights` again, after some of those have moved to other memory."""
        for index, part, tensor in self._targets:
            if part:
                tensor.data = part.of(self._weights[index])

    @torch.no_grad()
    def prepare_fused_kernels(self) -> None:
        """Goes before each update."""
        stride = torch.Tensor.stride
        for group in filter(methodcaller("get", "fused"), self._optimizer.param_groups):
            gradients = list(map(attrgetter("grad"), group["params"]))
            used = list(map(is_not, gradients, repeat(None)))
            tensors = list(compress(group["params"], used))
            # The CPU's kernels pair the elements in memory order, and do not check the strides.
            for tensor in compress(tensors, map(ne, map(stride, tensors), map(stride, compress(gradients, used)))):
                tensor.grad = _with_strides_of(tensor, tensor.grad)
        self._add_missing_momentum()

    def _add_missing_momentum(self) -> None:
        """Fused SGD fails if only some parameters lack a momentum buffer, as one does that is first used late.

        Each gets the buffer that this update turns into the gradient, which is what SGD's first update stores.
        """
        sgds = [each for each in members_of(self._optimizer) if isinstance(each, optim.SGD)]
        for state, group in [(each.state, group) for each in sgds for group in each.param_groups]:
            buffers = map(methodcaller("get", "momentum_buffer"), state.values())
            is_complete = sum(map(is_not, buffers, repeat(None))) >= len(self._tensors)
            for tensor in group["params"] if group.get("fused") and group["momentum"] and not is_complete else ():
                if tensor.grad is not None and state[tensor].get("momentum_buffer") is None:
                    gradient = (-tensor.grad if group["maximize"] else tensor.grad) + group["weight_decay"] * tensor
                    buffer = torch.empty_like(tensor).copy_(gradient)
                    state[tensor]["momentum_buffer"] = buffer.mul_(group["dampening"] / group["momentum"])

    def gradient_pieces(self) -> list[Piece]:
        """Copies of the current gradients on the CPU, each under the key "grad"."""
        return [
            _piece(index, part, {"grad": tensor.grad.to_dense().to("cpu", copy=True)})
            for index, part, tensor in self._targets
            if tensor.grad is not None
        ]

    def state_pieces(self) -> list[Piece]:
        state = self._optimizer.state
        return [
            _piece(index, part, state[tensor]) | ({"strides": self._weights[index].stride()} if part else {})
            for index, part, tensor in self._targets
            if state.get(tensor)
        ]

    def load(self, pieces: list[Piece], saved_groups: list[dict[str, Any]]) -> None:
        """Takes over pieces that cover exactly what this rank updates, as those of `state_pieces` do."""
        by_index = {piece["index"]: piece["state"] for piece in pieces}
        states = {place: by_index[index] for place, (index, _, _) in enumerate(self._targets) if index in by_index}
        groups = self._optimizer.state_dict()["param_groups"]
        for group, saved in zip(groups, saved_groups, strict=True):
            # The choice of kernels is not loaded, because the run may now be on another device.
            group.update({key: value for key, value in saved.items() if key not in ("fused", "foreach", "capturable")})
        self._optimizer.load_state_dict({"state": states, "param_groups": groups})


def join_pieces(pieces: list[Piece], weights: list[torch.Tensor]) -> dict[int, dict[str, Any]]:
    """The whole state of each parameter, by its index."""
    states: dict[int, dict[str, Any]] = {}
    for piece in pieces:
        index = piece["index"]
        whole = states.setdefault(index, {})
        for key, value in piece["state"].items():
            if piece["span"] and isinstance(value, torch.Tensor) and value.dim() == 1:
                if key not in whole:
                    whole[key] = torch.empty_like(weights[index], dtype=value.dtype, device="cpu")
                ParameterSlice(index, *piece["span"]).of(whole[key]).copy_(value)
            else:
                whole[key] = value
    return states


def has_weight_shape(key: str, shape: torch.Size, weight: torch.Tensor) -> bool:
    """Whether an entry of a parameter's optimizer state has one value for each element of the weight."""
    return shape == weight.shape and key not in ("step", "mu_product")


def _slice_state(state: dict[str, Any], weight: torch.Tensor, part: ParameterSlice | None) -> dict[str, Any]:
    """A parameter's optimizer state in the memory format of `weight`, or only the elements that `part` covers."""
    sliced = dict(state)
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and has_weight_shape(key, value.shape, weight):
            like_weight = torch.empty_like(weight, dtype=value.dtype).copy_(value)
            sliced[key] = part.of(like_weight).clone() if part else like_weight
    return sliced


def _with_strides_of(weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """A view if only dimensions of size 1 differ, so that a kernel that unscales it changes the gradient itself."""
    sizes = zip(weight.shape, weight.stride(), gradient.stride(), strict=True)
    if all(size == 1 or wanted == stride for size, wanted, stride in sizes):
        return gradient.as_strided(weight.shape, weight.stride())
    return torch.empty_like(weight).copy_(gradient)


def _piece(index: int, part: ParameterSlice | None, state: dict[str, Any]) -> Piece:
    return {"index": index, "span": part and [part.start, part.stop], "state": dict(state)}
