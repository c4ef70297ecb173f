"""Reading a stream for a check or a validation, so that its next iteration is the same as without that."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from launcher.data.inspection import fingerprint
from launcher.data.position import has_state
from launcher.data.streams import hugging_face


class Rewinder:
    """Restores the state of a stream that goes on where its last iteration stopped.

    A stream that starts from the beginning by itself is left alone. Its `state_dict` still describes the last
    iteration, so loading that state would make the next one start at the end.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._goes_on: bool | None = None if has_state(stream) else False

    @contextmanager
    def borrow(self) -> Iterator[Any]:
        """Gives the object to iterate."""
        stream = self._stream
        if hugging_face.is_hugging_face(stream):
            yield hugging_face.independent_copy(stream)
            return
        before = None if self._goes_on is False else copy.deepcopy(stream.state_dict())
        if self._goes_on is None:
            self._goes_on = self._state_after_one_example() != self._state_after_one_example()
            self._restore(before)
        try:
            yield stream
        finally:
            self._restore(before)

    def _state_after_one_example(self) -> tuple[int, int]:
        items = iter(self._stream)
        return len(list(itertools.islice(items, 1))), fingerprint([self._stream.state_dict()], max_depth=32)

    def _restore(self, state: Any) -> None:
        if self._goes_on:
            self._stream.load_state_dict(copy.deepcopy(state))
            hugging_face.forget_loaded_state(self._stream)
