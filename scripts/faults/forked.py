"""Running the launcher's command without waiting for `import torch`, which is most of what a start costs.

The launcher is forked from a process that has imported torch, and so is its own fork server. Each launch still has its
own launcher, fork server, agent and workers, and no process that has seen a run starts another.
"""

import atexit
import os
import signal
import socket
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NoReturn
from unittest.mock import patch

import psutil

from launcher.cli.main import main
from launcher.launch.forkserver import client
from launcher.launch.forkserver.server import serve
from launcher.lifetime import STOP_SIGNALS


class _ForkedServer(client.ForkServer):
    def __init__(self, simulated: bool) -> None:
        self.requests, theirs = socket.socketpair()
        if (pid := os.fork()) == 0:
            os.setsid()
            self.requests.close()
            serve(theirs.detach(), False, simulated)
        theirs.close()
        self._forked = psutil.Process(pid)

    @property
    def is_alive(self) -> bool:
        return self._forked.is_running()

    def close(self, timeout: float = 0.3) -> None:
        self.requests.close()
        for process in psutil.wait_procs([self._forked], timeout)[1]:
            process.kill()


def run_command(_: Connection, __: Sequence[int], words: list[str], folder: str, simulated: bool) -> NoReturn:
    """The entry of a fork server's child. It is `python -m launcher WORDS` in `folder`."""
    os.chdir(folder)
    # This comes first, so that the server gets none of the launcher's locks, handlers and state.
    server = _ForkedServer(simulated)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with patch.object(client, "ForkServer", lambda *_, **__: server):
        status = main(words)
    atexit._run_exitfuncs()  # noqa: SLF001
    os._exit(status)
