"""Starting a loader process by fork, in a process that has other threads."""

import itertools
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.context import ForkContext, ForkProcess
from multiprocessing.popen_fork import Popen

from launcher.lifetime import die_with_parent

_FIRST_WAIT_SECONDS = 1.0


class _CheckedProcess(ForkProcess):
    """If another thread holds a lock during a fork, the new process can wait for that lock forever.

    Before Python 3.12, that happens to about one in 3,000 forks that follow a collective of gloo. So the new process
    answers before it does anything, and one that does not answer is replaced.
    """

    to_parent: Connection

    @staticmethod
    def _Popen(process: "_CheckedProcess") -> Popen:  # type: ignore[override]
        for attempt in itertools.count():
            to_child, process.to_parent = Pipe()
            with to_child, process.to_parent:
                child = Popen(process)
                if to_child.poll(_FIRST_WAIT_SECONDS * 2**attempt):
                    to_child.send(to_child.recv())
                    break
            if child.poll() is not None:  # The DataLoader reports how it has ended.
                break
            child.kill()
            child.wait()
            child.close()
        return child

    def run(self) -> None:
        die_with_parent()
        with self.to_parent:
            self.to_parent.send(None)
            self.to_parent.recv()
        super().run()


class CheckedForks(ForkContext):
    """For a DataLoader's `multiprocessing_context`."""

    Process = _CheckedProcess
