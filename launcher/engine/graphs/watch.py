"""Watching a pass for what a replay would leave out, since a replay runs no Python."""

import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, Protocol

import numpy as np
import torch

from launcher.engine.graphs.cuda import kernel_choices
from launcher.engine.graphs.reasons import Reason
from launcher.model.users_code import is_users_file
from launcher.model.walk import generator_state
from launcher.model.watched_values import Values
from launcher.torch_private import compiled_graphs, global_module_hooks, has_post_accumulate_hooks

IN_A_TENSOR = "Keep a number that changes in a tensor on the GPU, such as a buffer, and change that in place."

_DEFAULT_GENERATORS: dict[str, Callable[[], Any]] = {
    "torch's CPU generator": partial(generator_state, torch.default_generator),
    "NumPy's generator": lambda: pickle.dumps(np.random.get_state()),
    "Python's generator": random.getstate,
}


class ProgressUse(Protocol):
    """Whether the user's code has used its `progress` since this was last set to false."""

    was_used: bool


class Watch:
    """Knows the Python values from which a phase's graphs are captured. `trained` are that phase's parameters."""

    def __init__(self, roots: Mapping[str, Any], progress: ProgressUse, trained: list[torch.Tensor]) -> None:
        of_process = {"torch's module hooks": global_module_hooks(), "os.environ": os.environ}
        self.values = Values({**roots, "a parameter": tuple(trained), **of_process})
        self._progress, self._trained = progress, set(map(id, trained))
        self._switches = kernel_choices(), compiled_graphs()
        self._generators = _DEFAULT_GENERATORS | self.values.generators
        self._iterators = {name: read for name, read in self.values.iterators.items() if read}

    def changed(self, effort: str = "thorough") -> list[str]:
        """The names of the values that are no longer as they were."""
        # After another compilation, an eager pass may run other kernels on a shape than it did before.
        has_switched = (kernel_choices(), compiled_graphs()) != self._switches
        return self.values.changed(effort) + ["torch's choice of kernels"] * has_switched

    def begin_pass(self) -> None:
        """Comes after the seeding."""
        self._progress.was_used = False
        self._positions = {name: read() for name, read in (self._generators | self._iterators).items()}

    def finding(self) -> Reason | None:
        """What the pass has done so far that a replay would not do."""
        if self._progress.was_used:
            fix = "Use progress in before_step, and let that write what the loss needs into a tensor on the GPU."
            return Reason("its pass uses progress", fix)
        for name, read in self._generators.items():
            if read() != self._positions[name]:
                fix = "Draw on the GPU, as torch.rand((), device=x.device) does, or draw in the dataset."
                return Reason(f"its pass draws random numbers on the host, from {name}", fix)
        moved = [name for name, read in self._iterators.items() if read() != self._positions[name]]
        if names := moved + self.changed():
            return Reason(f"its pass changes {names[0]}", IN_A_TENSOR)
        return None

    def lasting_finding(self) -> Reason | None:
        """After a pass: what rules out graphs, whether or not the next pass does it too."""
        for name, read in self.values.iterators.items():
            if read is None:
                cause = f"its pass might take values from the iterator {name}, which cannot be watched"
                return Reason(cause, "Put those values into the batch.")
        for name, tensor in zip(self.values.tensor_names, self.values.tensors, strict=True):
            if has_post_accumulate_hooks(tensor) and tensor.requires_grad:
                return Reason(f"{name} has a hook that runs when its gradient is accumulated")
            if tensor.is_leaf and tensor.requires_grad and id(tensor) not in self._trained and tensor.grad is not None:
                cause = f"{name} gets a gradient, and is not in the optimizer"
                return Reason(cause, "If it is not to be trained, call requires_grad_(False) on it.")
        return None

    @contextmanager
    def locating(self, expected: Reason, found: list[tuple[str, int]]) -> Iterator[None]:
        """Goes around a pass that is expected to repeat a finding. `found` gets the user's line that causes it."""
        last: tuple[str, int] | None = None

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last
            if not found and last and self.finding() == expected:
                found.append(last)
            while event == "return" and frame.f_back and not is_users_file((frame := frame.f_back).f_code.co_filename):
                pass
            last = frame.f_code.co_filename, frame.f_lineno
            return None if found else on_line

        def on_call(frame: FrameType, event: str, _: Any) -> Any:
            return on_line(frame, event, None) if not found and is_users_file(frame.f_code.co_filename) else None

        debugger = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            if sys.gettrace() is on_call:
                sys.settrace(debugger)
