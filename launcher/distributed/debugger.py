"""`breakpoint()` in a worker. A worker's output goes to its log, so pdb gets the launcher's terminal instead."""

import fcntl
import io
import os
import pdb
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TextIO

from launcher.distributed.heartbeat import RankStatus
from launcher.runs.folder import LOGS


class _UnbufferedInput(io.TextIOBase):
    """Standard input, which all workers of a node share. Reading ahead would take lines from other workers."""

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        with open(0, "rb", buffering=0, closefd=False) as stdin:
            return stdin.readline().decode(errors="replace")


class WorkerDebugger(pdb.Pdb):
    """pdb with the rank in its prompt. Ranks take turns at the prompt, and waiting there is not a hang."""

    def __init__(self, terminal: TextIO, status: RankStatus, run_dir: str | None) -> None:
        stdin: Any = _UnbufferedInput()
        super().__init__(stdin=stdin, stdout=terminal, nosigint=True)
        self.prompt = f"[rank {os.environ['RANK']}] (Pdb) " if "RANK" in os.environ else "(Pdb) "
        self._status, self._run_dir = status, run_dir

    def interaction(self, *arguments: Any) -> None:
        self._status.debugging += 1
        try:
            with ExitStack() as stack:
                # On a file system without locks, the prompts of several ranks may mix.
                with suppress(OSError):
                    stack.callback(os.close, fd := os.open(Path(str(self._run_dir), LOGS), os.O_RDONLY))
                    fcntl.flock(fd, fcntl.LOCK_EX)
                super().interaction(*arguments)
        finally:
            self._status.debugging -= 1


def send_pdb_to(terminal: TextIO, status: RankStatus, run_dir: str | None) -> Callable[[], None]:
    """Replaces `pdb.set_trace`, which `breakpoint()` calls by default. Returns a function that puts it back."""

    def set_trace(*, header: str | None = None, **_: Any) -> None:
        debugger = WorkerDebugger(terminal, status, run_dir)
        if header is not None:
            debugger.message(header)
        debugger.set_trace(sys._getframe(1))  # noqa: SLF001

    original, pdb.set_trace = pdb.set_trace, set_trace
    return lambda: setattr(pdb, "set_trace", original)
