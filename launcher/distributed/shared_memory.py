"""Memory and a barrier shared by the ranks of one Linux node.

Both have no file name (a memfd and pipes, opened through /proc), so nothing is left behind however a rank dies, and the
size of /dev/shm does not matter.
"""

import mmap
import os
from collections.abc import Callable
from typing import Any

from launcher.anonymous_file import anonymous_file

Gather = Callable[[Any], list[Any]]
Handle = tuple[str, int, int]


def _handle(fd: int) -> Handle:
    status = os.fstat(fd)
    return f"/proc/{os.getpid()}/fd/{fd}", status.st_dev, status.st_ino


def _open(handle: Handle, flags: int) -> int:
    path, *identity = handle
    status = os.stat(path)
    # In another container the same path may lead to some other process's file.
    if [status.st_dev, status.st_ino] != identity:
        raise OSError(f"{path} is not the other rank's")
    return os.open(path, flags)


class SharedMemoryGroup:
    """Ranks that can allocate shared memory together. Their barrier uses two pipes from rank 0 to each other rank."""

    def __init__(self, rank: int, gather: Gather, readers: list[int], writers: list[int]) -> None:
        self._rank, self._gather, self._readers, self._writers = rank, gather, readers, writers

    @classmethod
    def connect(cls, rank: int, gather: Gather) -> "SharedMemoryGroup | None":
        """None on all ranks if any of them cannot reach rank 0 this way."""
        (up_read, up_write), (down_read, down_write) = os.pipe(), os.pipe()
        handles = gather((_handle(up_read), _handle(down_write)))
        readers, writers, reached = [down_read], [up_write], True
        if rank == 0:
            os.close(readers.pop())
            os.close(writers.pop())
            try:
                for up, down in handles[1:]:
                    readers.append(_open(up, os.O_RDONLY))
                    writers.append(_open(down, os.O_WRONLY))
            except OSError:
                reached = False
        group = cls(rank, gather, readers, writers)
        reached = all(gather(reached))
        # With each end in one process only, a rank's death shows as the end of its pipe.
        os.close(up_read)
        os.close(down_write)
        if reached:
            return group
        group.close()
        return None

    def barrier(self) -> None:
        if self._rank:
            os.write(self._writers[0], b".")
        for fd in self._readers:
            if not os.read(fd, 1):
                raise ConnectionResetError("Connection closed by peer: another rank is gone")
        if not self._rank:
            for fd in self._writers:
                os.write(fd, b".")

    def allocate(self, size: int) -> mmap.mmap | None:
        """Zeroed memory that all ranks see, or None on all ranks if there is not enough."""
        fd, memory = None, None
        try:
            if self._rank == 0:
                fd = anonymous_file()
                # Reserving it now turns a shortage into an error here, not a SIGBUS later.
                os.posix_fallocate(fd, 0, size)
            handle = None if fd is None else _handle(fd)
        except OSError:
            handle = None
        handle = self._gather(handle)[0]
        try:
            if handle is not None:
                fd = _open(handle, os.O_RDWR) if fd is None else fd
                memory = mmap.mmap(fd, size)
        except OSError:
            memory = None
        everywhere = all(self._gather(memory is not None))
        if fd is not None:
            os.close(fd)
        return memory if everywhere else None

    def close(self) -> None:
        while self._readers or self._writers:
            os.close((self._readers or self._writers).pop())
