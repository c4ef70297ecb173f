"""Advice for the operating system's errors, by their cause."""

import errno
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from launcher.errors import refusal

# The second is what torch raises when a DataLoader worker's batch arrives, and no descriptor is free for it.
_TOO_MANY_FILES = (os.strerror(errno.EMFILE), "received 0 items of ancdata")


def open_files_advice() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"A process may have only {limit} files and sockets open here. "
        f"Raise that limit, for example with `ulimit -n {max(4096, 4 * limit)}`."
    )


def with_open_files_advice(text: str) -> str:
    """`text`, which describes an error, with the advice added if too many open files caused it."""
    is_cause = any(words in text for words in _TOO_MANY_FILES) and "ulimit -n" not in text
    return f"{text}\n{open_files_advice()}" if is_cause else text


def check_open_files(slots: int, warn: Callable[[str], None]) -> None:
    """Checks the limit before the start, because torch's store waits, and does not fail, when it runs out."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    # The agent alone holds 19 descriptors and 4 per slot. Rank 0 held 61 with 4 slots of 2 DataLoader workers each.
    if 0 <= limit < 19 + 4 * slots:
        raise refusal(f"slots={slots}", "The job needs more open files than it is allowed.", open_files_advice())
    if 0 <= limit < 48 + 8 * slots:
        warn(f"The job may run out of open files. {open_files_advice()}")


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
