"""A file without a name, for memory that processes share. Nothing is left of it however they end."""

import ctypes
import os
import tempfile

_MFD_CLOEXEC = 1


def anonymous_file() -> int:
    """Its descriptor. On Linux it is a memfd, which never goes to a disk."""
    # conda's Python lacks `os.memfd_create`, although the C library has it.
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    if (fd := int(create(b"amp-launcher", _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
