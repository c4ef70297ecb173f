"""`_target_` values: `file.py:Name`, `pkg.module:Name` or `pkg.module.Name`."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from launcher.config.secrets import plain_values

# In the section of an object from Python, this key describes its attributes.
OBJECT = "_object_"
_NOT_ARGUMENTS = ("_target_", "_recursive_", "_convert_", OBJECT)


@dataclass(frozen=True)
class Given:
    """Objects or classes from Python, which are used in place of their `_target_`."""

    recipe: Any = None
    callbacks: dict[str, Any] = field(default_factory=dict)


def split_target(target: str) -> tuple[str, str]:
    """The file or module, and the name within it."""
    source, _, name = target.rpartition(":" if ":" in target else ".")
    return source, name


def has_target(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("_target_"))


def arguments_of(spec: dict[str, Any]) -> dict[str, Any]:
    return plain_values({key: value for key, value in spec.items() if key not in _NOT_ARGUMENTS})


def targets_in(value: Any) -> Iterator[str]:
    """Every `_target_` in a value, at any depth."""
    if has_target(value):
        yield str(value["_target_"])
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from targets_in(item)


def locate_target(target: str, folders: Sequence[str]) -> str:
    """A target whose file has a relative path, with the first of the folders that has this file."""
    source, name = split_target(target)
    found = [path for folder in folders if source.endswith(".py") and (path := Path(folder, source)).is_file()]
    return f"{found[0]}:{name}" if found else absolute_target(target)


def is_found_in(folder: str, target: str) -> bool:
    """Whether the target's file or package is in the folder, and its name alone does not say so."""
    source, _ = split_target(target)
    if source.endswith(".py"):
        return not os.path.isabs(source) and os.path.isfile(os.path.join(folder, source))
    top = source.partition(".")[0]
    return top.isidentifier() and top != "launcher" and PathFinder.find_spec(top, [folder]) is not None


def absolute_target(target: str) -> str:
    """The same target, valid from any working directory."""
    source, name = split_target(target)
    return f"{Path(source).expanduser().absolute()}:{name}" if source.endswith(".py") else target


def is_module(script: str | None) -> bool:
    """Whether the value of `script` is a module's name, such as `pkg.train`, and not a file."""
    if not script or script.endswith(".py") or os.path.isfile(script):
        return False
    return all(part.replace("-", "_").isidentifier() for part in script.split("."))


def script_file(script: str | None, folders: Sequence[str]) -> str:
    """The file that `script` runs: for a package, its `__main__.py`. Empty if there is none. Imports nothing."""
    if not is_module(script):
        return script or ""
    path = source_file(f"{script}:", folders)
    if path is None or path.name == "__init__.py":
        path = source_file(f"{script}.__main__:", folders)
    return str(path or "")


def source_file(target: str, folders: Sequence[str] = ()) -> Path | None:
    """The file that defines the target, found without importing anything. `folders` are searched first."""
    source, _ = split_target(target)
    if source.endswith(".py"):
        return Path(source)
    top, *rest = source.split(".")
    try:
        nearby = PathFinder.find_spec(top, [*folders, *sys.path]) if folders else None
        spec = nearby or importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if not rest:
        return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None
    # A package that is already imported may have extended its path.
    imported = sys.modules.get(top)
    is_same = not nearby or (spec.origin and spec.origin == getattr(imported, "__file__", None))
    extended = getattr(imported, "__path__", None) if is_same else None
    for root in extended or spec.submodule_search_locations or ():
        base = Path(root, *rest)
        for candidate in (base / "__init__.py", base.with_suffix(".py")):
            if candidate.is_file():
                return candidate
    return None


def load_target(target: str) -> Any:
    source, name = split_target(target)
    return reduce(getattr, name.split("."), import_source(source))


def import_source(source: str) -> ModuleType:
    return _import_file(Path(source).absolute()) if source.endswith(".py") else importlib.import_module(source)


def _import_file(path: Path) -> ModuleType:
    # The module gets the file's name if that is free, so that files beside it can import it and pickle can find it.
    name = path.stem
    taken = sys.modules.get(name)
    if not name.isidentifier() or (taken is not None and getattr(taken, "__file__", None) != str(path)):
        name = f"_recipe_{hashlib.sha1(str(path).encode()).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
