"""Advice for the operating system's errors, by their cause."""

import errno
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.errors import refusal

TOO_MANY_FILES = os.strerror(errno.EMFILE)


def open_files_advice() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"A process may have only {limit} files and sockets open here. "
        f"Raise that limit, for example with `ulimit -n {max(4096, 4 * limit)}`."
    )


def advice_for(error: OSError, otherwise: str) -> str:
    if error.errno == errno.EMFILE:
        return open_files_advice()
    if error.errno in (errno.EACCES, errno.EPERM):
        return "Check the owner and the permissions of that path, and of the folders above it."
    return otherwise


@contextmanager
def refusing_os_errors() -> Iterator[None]:
    """Turns an `OSError` into a refusal that names its path. It can also decorate a function."""
    try:
        yield
    except OSError as error:
        what = f"{error.filename or 'a file'} cannot be opened"
        raise refusal(what, f"{error.strerror or error}.", advice_for(error, "Check that path.")) from None
