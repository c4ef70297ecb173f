"""A job with more slots than GPUs has fewer workers than slots. These parts find what would make it another run."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch.distributed as dist

from launcher.errors import Refusal, refusal

# The agent sets these for its workers: the slots of all nodes, and `device` as the user gave it.
ALL_SLOTS, ASKED_DEVICE = "LAUNCHER_SLOTS", "LAUNCHER_ASKED_DEVICE"

_answers: dict[str, int] = {}  # of `seeming_to_be`, by the name of the function


def too_few_workers(what: str, slots: int, workers: int, slots_per_gpu: int | None = None, other: str = "") -> Refusal:
    """For something that needs a worker for each slot. `slots_per_gpu` gives those, and `other` is one more way out."""
    why = f"This needs a worker for each of the {slots} slots, and the visible GPUs have room for {workers}."
    fewer = f"slots={workers}" if slots_per_gpu else "fewer slots"
    fix = f"Use {fewer}, or let the workers share the GPUs with slots_per_gpu={slots_per_gpu or 'N'}. {other}"
    return refusal(what, why, fix.rstrip())


@contextmanager
def seeming_to_be(rank: int, size: int) -> Iterator[None]:
    """Inside, the user's code gets this rank and world size, from torch.distributed and from the environment.

    Code often splits its data, or calls a collective, only if there are several ranks. One worker would not see that.
    """
    with ExitStack() as stack:
        for name, variable, value in (("get_rank", "RANK", rank), ("get_world_size", "WORLD_SIZE", size)):
            stand_in = _stand_in(name)
            for holder in _holders_of(name):
                stack.callback(holder.__setitem__, name, holder[name])
                holder[name] = stand_in
            stack.callback(os.environ.__setitem__, variable, os.environ[variable])
            os.environ[variable], _answers[name] = str(value), value
        stack.callback(_answers.clear)
        yield


@cache
def _stand_in(name: str) -> Callable[..., int]:
    """A module that is imported meanwhile keeps this function, so without an answer it is torch's."""
    real = getattr(dist, name)
    return lambda group=None: _answers[name] if _answers and group in (None, dist.group.WORLD) else real(group)


@cache
def _holders_of(name: str) -> list[dict[str, Any]]:
    """The globals of torch.distributed, and of the modules outside torch that have imported this function from it."""
    modules = [module for key, module in list(sys.modules.items()) if key.partition(".")[0] != "torch"]
    others = (getattr(module, "__dict__", {}) for module in modules)
    return [vars(dist), *(each for each in others if each.get(name) is getattr(dist, name))]
