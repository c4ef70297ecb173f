"""Which files and classes are the user's own, and not a library's."""

import sys
from functools import cache
from typing import Any

from launcher.runs.sources import is_users_file as _is_outside_libraries

_users_folders = ["/launcher/recipes/"]  # They count as the user's even if they are installed.


def count_as_users(package: str) -> None:
    _users_folders.extend([f"/{package}/", f"/{package}.py"])
    is_users_file.cache_clear()


@cache
def is_users_file(path: str) -> bool:
    return _is_outside_libraries(path) or any(map(path.__contains__, _users_folders))


def is_users_class(kind: type) -> bool:
    name = kind.__module__
    return name == "__main__" or name not in sys.modules or is_users_module(sys.modules[name])


def is_users_module(module: Any) -> bool:
    path = attributes_of(module).get("__file__")
    return isinstance(path, str) and path.endswith(".py") and is_users_file(path)


def attributes_of(value: Any) -> Any:
    """Unlike `vars`, it runs no code of a lazy object."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
