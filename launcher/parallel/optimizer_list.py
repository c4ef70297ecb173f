"""Several optimizers that the engine handles as one, so that they share the gradients' reduction, clip and check."""

import inspect
from collections import ChainMap, Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from launcher.errors import refusal


class OptimizerList(Optimizer):
    """Its groups and its state are those of `members`, one after the other. It keeps no copy of them.

    `Optimizer.__init__` is not called, since it would make groups of its own.
    """

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members, self.defaults = list(members), {}
        if with_closure := [type(member).__name__ for member in members if needs_closure(member)]:
            why = "It computes the loss several times per step, and the optimizers of a list share one backward pass."
            raise refusal(f"{with_closure[0]} in a list of optimizers", why, "Give it a phase of its own.")
        owners = Counter(key for each in members for key in {id(p): p for p in parameters_of(each)})
        if shared := [parameter for parameter in parameters_of(self) if owners[id(parameter)] > 1]:
            why = f"Both have a parameter of shape {tuple(shared[0].shape)}, so each step would update it twice."
            raise refusal("two optimizers of a list overlap", why, "Give each parameter to one optimizer.")

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> "_JoinedState":  # type: ignore[override]
        return _JoinedState(self.members)

    def step(self) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The groups and the state per parameter, as one optimizer with all these groups would give them."""
        groups, state, first = [], dict[int, Any](), 0
        for group in self.param_groups:
            numbers = range(first, first + len(group["params"]))
            groups.append(group | {"params": list(numbers)})
            state |= {n: self.state[p] for n, p in zip(numbers, group["params"], strict=True) if p in self.state}
            first = numbers.stop
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gives, or the members' own `state_dict`s in a list under the key "members"."""
        if "members" in state_dict:
            for member, saved in zip(self.members, state_dict["members"], strict=True):
                member.load_state_dict(saved)
            return
        saved_groups = iter(state_dict["param_groups"])
        for member in self.members:
            groups = [next(saved_groups) for _ in member.param_groups]
            own = {number for group in groups for number in group["params"]}
            state = {number: value for number, value in state_dict["state"].items() if number in own}
            member.load_state_dict({"state": state, "param_groups": groups})


class _JoinedState(ChainMap[Any, Any]):
    """The `state` of several optimizers. A new entry goes to the optimizer that has that tensor in its groups."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        super().__init__(*(member.state for member in members))
        self._members = members

    def _state_with(self, key: Any) -> Any:
        for state in self.maps:
            if key in state:
                return state
        return next(each.state for each in self._members if any(key is p for p in parameters_of(each)))

    def __getitem__(self, key: Any) -> Any:
        return self._state_with(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._state_with(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._state_with(key)[key]

    def pop(self, key: Any, *default: Any) -> Any:
        return next((state for state in self.maps if key in state), self.maps[0]).pop(key, *default)


def join_optimizers(given: Any) -> Optimizer:
    """One optimizer for what a user gave: an optimizer, or a list of them."""
    if not isinstance(given, list | tuple):
        return given
    if not given or not all(hasattr(each, "param_groups") for each in given):
        why = f"It holds {', '.join(type(each).__name__ for each in given) or 'nothing'}."
        raise refusal("the list of optimizers is wrong", why, "Give one optimizer or more, and nothing else.")
    return given[0] if len(given) == 1 else OptimizerList(given)


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    """The user's own optimizers."""
    return optimizer.members if isinstance(optimizer, OptimizerList) else [optimizer]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_replaced_step(optimizer: Optimizer) -> bool:
    """A scheduler's wrapper does not count: it wraps the class's own function. Any other may do more."""
    wrapper = vars(optimizer).get("step")
    return wrapper is not None and getattr(wrapper, "__wrapped__", None) is not type(optimizer).step


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether `step` cannot do without a closure, as in L-BFGS."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
