"""Watching a pass for what a replay would leave out, since a replay runs no Python."""

import gc
import os
import pickle
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from operator import is_not
from types import FrameType
from typing import Any, Protocol

import numpy as np
import torch

from launcher.engine.graphs.cuda import kernel_choices
from launcher.engine.graphs.reasons import Reason
from launcher.model.users_code import is_users_file
from launcher.model.walk import generator_state
from launcher.model.watched_values import Values
from launcher.optim.managed import ManagedOptimizer
from launcher.torch_private import compiled_graphs, global_module_hooks, has_post_accumulate_hooks, never_compile

IN_A_TENSOR = "Keep a number that changes in a tensor on the GPU, such as a buffer, and change that in place."
_DRAW_ELSEWHERE = "Draw on the GPU, as torch.rand((), device=x.device) does, or draw in the dataset."

_DEFAULT_GENERATORS: dict[str, Callable[[], Any]] = {
    "torch's CPU generator": partial(generator_state, torch.default_generator),
    "NumPy's generator": lambda: pickle.dumps(np.random.get_state()),
    "Python's generator": random.getstate,
}
# Calls that leave no trace in any value. A library may look at the clock or at a file, as for its log.
_OF_ANY_CODE = dict.fromkeys(
    ("urandom", "Generator.seed", "Generator.initial_seed"),
    Reason("its pass makes a seed or a generator on the host", _DRAW_ELSEWHERE),
)
_CLOCKS = (time.time, time.time_ns, time.monotonic, time.perf_counter, time.process_time)
_OF_USERS_CODE = {
    **_OF_ANY_CODE,
    **dict.fromkeys(
        (*(each.__name__ for each in _CLOCKS), "datetime.now"), Reason("its pass reads the clock", IN_A_TENSOR)
    ),
    "open": Reason("its pass opens a file", "Do that in before_step or after_step."),
}


class ProgressUse(Protocol):
    """Whether the user's code has used its `progress` since this was last set to false."""

    was_used: bool


class Watch:
    """Knows the Python values from which a phase's graphs are captured. `optimizer` is that phase's."""

    def __init__(self, roots: Mapping[str, Any], progress: ProgressUse, optimizer: ManagedOptimizer) -> None:
        trained = optimizer.parallel.parameters
        of_process = {"torch's module hooks": global_module_hooks(), "os.environ": os.environ}
        self._roots = {**roots, "a parameter": tuple(trained), **of_process}
        self._progress, self._trained = progress, set(map(id, trained))
        self._caches: dict[str, Any] = {}  # the cached functions that a pass has called
        self._look()
        schedulers = optimizer.scheduler.schedulers if optimizer.scheduler else []
        updated = [*schedulers, *optimizer.members, *optimizer.optimizer.param_groups]
        # Whether even torch's own optimizer and schedulers may change a value, such as a rate that the loss reads.
        self.sees_update = bool(schedulers) and (
            any(map(self.values.reaches, updated)) or Values({"": schedulers}, all_files=False).has_users_functions
        )

    def _look(self) -> None:
        results = {f"{name}()": _results_of(each) for name, each in self._caches.items()}
        self.values = Values(self._roots | results)
        self._cache_calls = {name: _calls_of(each) for name, each in self._caches.items()}
        self._switches = kernel_choices(), compiled_graphs()
        self._generators = _DEFAULT_GENERATORS | self.values.generators
        self._iterators = {name: read for name, read in self.values.iterators.items() if read}

    def changed(self, effort: str = "thorough") -> list[str]:
        """The names of the values that are no longer as they were."""
        # After another compilation, an eager pass may run other kernels on a shape than it did before.
        has_switched = (kernel_choices(), compiled_graphs()) != self._switches
        cleared = [name for name, calls in self._cache_calls.items() if _calls_of(self._caches[name]) < calls]
        return self.values.changed(effort) + cleared + ["torch's choice of kernels"] * has_switched

    def begin_pass(self) -> None:
        """Comes after the seeding."""
        self._progress.was_used = False
        self._positions = {name: read() for name, read in (self._generators | self._iterators).items()}
        self._cache_states = {name: each.cache_info() for name, each in self.values.caches.items()}

    def follow_caches(self) -> None:
        """After a pass without a finding. What it has got from cached functions is watched from now on."""
        is_new = False
        for name, function in self.values.caches.items():
            before, now = self._cache_states[name], function.cache_info()
            if now.misses != before.misses or (now != before and name not in self._caches):
                self._caches[name], is_new = function, True
        if is_new:
            self._look()

    def finding(self) -> Reason | None:
        """What the pass has done so far that a replay would not do."""
        if self._progress.was_used:
            fix = "Use progress in before_step, and let that write what the loss needs into a tensor on the GPU."
            return Reason("its pass uses progress", fix)
        for name, read in self._generators.items():
            if read() != self._positions[name]:
                return Reason(f"its pass draws random numbers on the host, from {name}", _DRAW_ELSEWHERE)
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


@contextmanager
def finding_calls(found: list[Reason]) -> Iterator[None]:
    """Goes around a pass. `found` gets its calls whose result a replay would keep, such as those of the clock."""

    @never_compile
    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__qualname__ in _OF_USERS_CODE:
            lines = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]
            if reason := (_OF_USERS_CODE if is_users_file(lines[0][0]) else _OF_ANY_CODE).get(function.__qualname__):
                found.append(reason.at(next((line for line in lines if is_users_file(line[0])), None)))

    profiler: Any = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        profiler.enable() if hasattr(profiler, "enable") else sys.setprofile(profiler)  # The first is cProfile.


def _calls_of(cached: Any) -> int:
    return sum(cached.cache_info()[:2])


def _results_of(cached: Any) -> tuple[Any, ...]:
    """Only the garbage collector sees them: in a dict, or with a `maxsize` beside it. The function comes after both."""
    *beside, table = takewhile(partial(is_not, cached.__wrapped__), gc.get_referents(cached))
    return tuple(each for each in (*beside, *table.values()) if not isinstance(each, type))
