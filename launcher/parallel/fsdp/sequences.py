"""What a rank asks of the others in a pass, and what it expects to ask in the next one."""

import hashlib
from collections.abc import Hashable
from enum import IntEnum
from typing import NamedTuple

import torch

_MAX_REMEMBERED = 64


class Kind(IntEnum):
    """What a rank asks of the others. Of several requests, the largest is served first."""

    NOTHING = 0
    START_BACKWARD = 1
    WHOLE_TENSOR = 2  # Its `unit` is a place in `Requests.exposed`.
    COPY = 3
    FORWARD_GATHER = 4
    # FSDP2 is already inside these when they are announced, so the rank cannot serve another request first.
    BACKWARD_GATHER = 5
    REDUCE = 6


class Request(NamedTuple):
    """The last three fields describe a collective of the backward pass, so that a rank can join it with zeros."""

    kind: Kind
    unit: int = 0
    part: int = 0  # the elements of one rank's part
    dtype: torch.dtype | None = None
    sums_replicas: bool = False  # in this pass, FSDP2 follows a reduce-scatter with an all-reduce of the replicas


class Sequence(NamedTuple):
    """The requests of a forward or a backward pass. `digest` is 0 if the next such pass may well have others."""

    requests: tuple[Request, ...] = ()
    digest: int = 0


class Sequences:
    """Notes this rank's requests, and expects a pass to repeat the last one that had the same key and first request."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Sequence] = {}
        self._key: Hashable = None
        self._running: list[Request] | None = None

    def begin(self, key: Hashable) -> None:
        self.end()
        self._key, self._running = key, []

    def add(self, request: Request) -> Sequence:
        """For the first request of a pass, it returns all that are expected."""
        if self._running is None:
            return Sequence()
        self._running.append(request)
        return self._last.get((self._key, request), Sequence()) if len(self._running) == 1 else Sequence()

    def end(self) -> tuple[Request, ...]:
        requests, self._running = tuple(self._running or ()), None
        if requests:
            key = self._key, requests[0]
            last = self._last.pop(key, Sequence(requests))
            # Following a wrong sequence costs collectives. So after a change, it must first come a second time.
            digest = (last.digest or _digest(requests)) if last.requests == requests else 0
            self._last[key] = Sequence(requests, digest)
            if len(self._last) > _MAX_REMEMBERED:
                del self._last[next(iter(self._last))]
        return requests


def _digest(requests: tuple[Request, ...]) -> int:
    """The same in every process, above 0, and exact as a float."""
    return 1 + int.from_bytes(hashlib.blake2b(repr(requests).encode(), digest_size=6).digest(), "big")
