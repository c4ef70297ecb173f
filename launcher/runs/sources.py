"""The fingerprint of the user's code: the SHA-256 of each loaded Python file that is not part of a library."""

import functools
import hashlib
import sys
import sysconfig
from dataclasses import asdict, dataclass
from pathlib import Path

from launcher.runs.folder import FORMAT, SOURCES, read_json, write_json
from launcher.runs.ownership import FolderToken

_OWN_PACKAGES = ("launcher", "hydra_plugins")
_OWN_FOLDER = f"{Path(__file__).parents[1]}/"
_OWN_MAIN = f"{_OWN_FOLDER}__main__.py"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"


@dataclass(frozen=True)
class SourceFile:
    """One of the user's Python files."""

    path: str
    sha256: str


# By module name, which stays the same when a project is moved.
Sources = dict[str, SourceFile]


@dataclass(frozen=True)
class SourceRecord:
    """The code that a run last trained with. `is_live` if the launcher that wrote it still holds the run folder."""

    sources: Sources
    is_live: bool


def loaded_sources(recipe_module: str) -> Sources:
    """The user's files that this process has imported. The recipe's package counts even if it is installed."""
    paths = {name: _file_of(module) for name, module in sys.modules.copy().items()}
    sources = {}
    for name, path in paths.items():
        package = name.partition(".")[0]
        if package in _OWN_PACKAGES or path == _OWN_MAIN or not path.endswith(".py"):
            continue
        # A library may load code that it has generated, from anywhere, under its own package name.
        is_library = _is_installed(path) or _is_installed(paths.get(package, ""))
        if (package == recipe_module.partition(".")[0] or not is_library) and (digest := _first_digest(path)):
            sources[name] = SourceFile(path, digest)
    return sources


def is_users_file(path: str) -> bool:
    """Whether it is neither a library's file nor the launcher's. A notebook's cell has a name such as `<cell 1>`."""
    return not (_is_installed(path) or path.startswith((_OWN_FOLDER, "<frozen")))


def current_sources(earlier: Sources, recipe_module: str) -> Sources:
    """The loaded files, and those of `earlier` as they are on disk, since this process may import them later."""
    on_disk = {
        name: SourceFile(file.path, digest) for name, file in earlier.items() if (digest := digest_of(file.path))
    }
    return on_disk | loaded_sources(recipe_module)


def changed_files(earlier: Sources, now: Sources) -> list[str]:
    """The paths of the modules that both have, with different contents."""
    return sorted({file.path for name, file in now.items() if name in earlier and earlier[name].sha256 != file.sha256})


def edited_files(folder: Path) -> list[str]:
    """The paths of the run's files whose contents on disk are no longer those that it trained with."""
    sources = read_record(folder).sources.values()
    return sorted({file.path for file in sources if digest_of(file.path) not in (None, file.sha256)})


def read_record(folder: Path) -> SourceRecord:
    """Has no sources if the folder has no record, or a damaged one."""
    saved = read_json(folder / SOURCES)
    try:
        sources = {name: SourceFile(str(file["path"]), file["sha256"]) for name, file in saved["modules"].items()}
        return SourceRecord(sources, FolderToken(folder, saved["launch"]).find() is not None)
    except (KeyError, TypeError, AttributeError):
        return SourceRecord({}, False)


def write_record(token: FolderToken, sources: Sources) -> None:
    modules = {name: asdict(file) for name, file in sources.items()}
    write_json(token.locate() / SOURCES, {"format": FORMAT, "launch": token.value.split(".")[0], "modules": modules})


def digest_of(path: str) -> str | None:
    """None if that is not a file that can be read."""
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest() if Path(path).is_file() else None
    except (OSError, ValueError):
        return None


# A file may be edited after its import, while this process still runs the old code.
_first_digest = functools.cache(digest_of)


def _file_of(module: object) -> str:
    # `getattr` would make a lazy module import itself.
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return ""
    return path if isinstance(path, str) else ""


def _is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_STANDARD_LIBRARY)
