"""Which examples a micro-batch has, so that an error can name them."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from launcher.distributed import accelerator
from launcher.errors import add_note

# A GPU reports these at some later call, which may belong to another micro-batch.
_LATE = re.compile(r"CUDA error|CUBLAS_STATUS|CUDNN_STATUS|\[CUDA\]")
_MAX_LISTED = 4096


@dataclass(frozen=True, slots=True)
class Examples:
    """Some examples of a dataset. As a context, it adds them to an error. The default knows none, and adds nothing."""

    numbers: Sequence[int] = ()  # indices, or positions in a stream's epoch, from 0
    source: str = ""  # such as `dataset("train")`
    epoch: int | None = None  # only for a stream

    def __str__(self) -> str:
        numbers, is_one = self.numbers, len(self.numbers) == 1
        listed = ", ".join(map(str, numbers[:_MAX_LISTED])) + ", ..." * (len(numbers) > _MAX_LISTED)
        if self.epoch is None:
            return f"{'index' if is_one else 'indices'} {listed} of {self.source}"
        return f"position{'' if is_one else 's'} {listed} of {self.source} in epoch {self.epoch}"

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if self.numbers and isinstance(error, Exception) and not _may_be_late(error):
            add_note(error, f"  The micro-batch has the {self}.")

    def take(self, items: Iterator[Any]) -> list[Any]:
        """The next items, which are these examples. An error names the one that could not be read."""
        taken: list[Any] = []
        try:
            taken.extend(itertools.islice(items, len(self.numbers)))
        except Exception as error:
            add_note(error, f"  That was in reading the {replace(self, numbers=[self.numbers[len(taken)]])}.")
            raise
        return taken


UNKNOWN = Examples()


def _may_be_late(error: Exception) -> bool:
    is_queued = accelerator.is_built() and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1"
    return is_queued and bool(_LATE.search(str(error)))
