"""Memory that the ranks of one node share."""

import os
from pathlib import Path

from launcher.distributed.shared_memory import SharedMemoryGroup


def test_a_python_without_memfd_create_has_it_too(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's builds
    group = SharedMemoryGroup.connect(0, lambda value: [value])
    with group.allocate(4096) as memory:
        assert memory[:] == bytes(4096) and "/memfd:amp-launcher" in Path("/proc/self/maps").read_text()
    group.close()
