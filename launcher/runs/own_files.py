"""Which files of a run folder the run has made. All others are the user's, and are never replaced or uploaded.

The launcher's files are known by their names. Any other file is the run's if it has appeared while a launch held the
folder, as those of `export` and of hooks do. `.files.json` has what a launch `found`, and later what it `made`.
"""

import itertools
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from launcher.config.secrets import SECRETS_FILE
from launcher.errors import refusal
from launcher.runs import folder as files
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.links import leads_out

RECORD = ".files.json"

_NAMES = (
    *(files.CONFIG, files.SUMMARY, files.MODEL, files.BEST, files.METRICS, files.TIMING, files.EVENTS, files.LOGGED),
    *(files.REPORT, files.SOURCES, files.CHECKPOINTS, files.MODEL_STEP, SECRETS_FILE, "mlflow.json", "wandb.json"),
)
_PATTERNS = (f"{files.LOGS}/rank-[0-9]*.log", f"{files.MEDIA}/step-[0-9]*-*.png", "profile/rank-[0-9]*.json")
_MARKS = (RECORD, files.LOCK, files.OWNER, files.UPLOAD, files.UPLOADING, files.NODE_FOLDERS)
SWEEP_NAMES = (files.SWEEP, "sweep.csv", files.REPORT, "multirun.yaml", "optimization_results.yaml")
# What the built-in recipes export, by their module.
_EXPORTS = {"launcher.recipes.gan": ("samples.png",), "launcher.recipes.finetune": ("pretrained", "adapter")}
# Tools other than the run make these, also while it trains.
_NEVER_MADE = re.compile(r"(^|/)(\.env[^/]*|\.git|__pycache__)(/|$)")
# A folder of the user with more files than this is not searched. All that is in it stays the user's.
_MAX_LISTED = 1000


def is_launchers(name: str) -> bool:
    """Whether the launcher itself writes this path in a run folder, or the folder that it is in."""
    path = PurePosixPath(name)
    return path.parts[0] in (*_NAMES, *_MARKS) or (len(path.parts) == 2 and any(map(path.match, _PATTERNS)))


def launchers_files(folder: Path) -> list[Path]:
    named = [folder / name for name in _NAMES if os.path.lexists(folder / name)]
    return named + [path for pattern in _PATTERNS for path in folder.glob(pattern) if not path.parent.is_symlink()]


def was_used(folder: Path) -> bool:
    """Whether a run or a sweep has ever held the folder. A file such as config.yaml may also be the user's."""
    marks = (folder / RECORD, folder / files.OWNER, files.log_path(folder, 0))
    if any(path.exists() for path in marks) or "jobs" in files.read_json(folder / files.SWEEP):
        return True
    return any((path / files.MANIFEST).exists() for path in list_checkpoints(folder / files.CHECKPOINTS).values())


def require_room(folder: Path, recipe: str) -> None:
    """Refuses a folder in which a new run of this recipe would replace or delete a file."""
    if was_used(folder):
        # A run saves every key. The marks of an earlier run may have outlived its other files.
        config = folder / files.CONFIG
        is_saved = not config.is_file() or all(key in config.read_bytes() for key in (b"grace_seconds", b"script_args"))
        return refuse_replacing([] if is_saved else [config], "run_dir", folder)
    exports = [folder / name for name in _EXPORTS.get(recipe.partition(":")[0], ()) if (folder / name).exists()]
    refuse_replacing([*launchers_files(folder), *exports], "run_dir", folder)


def refuse_replacing(paths: Collection[Path], key: str, folder: Path) -> None:
    if paths:
        names = ", ".join(sorted(str(path.relative_to(folder)) for path in paths)[:5])
        why = f"That folder has {names}, which this command did not make and would replace."
        raise refusal(f"{key}={folder}", why, f"Choose another {key}, or move that away.")


def begin_launch(folder: Path) -> set[str]:
    """Notes the user's files, and returns them. The caller holds the lock. After a kill, the earlier note stays."""
    is_resumed = files.holds_run(folder)
    record = files.read_json(folder / RECORD) if is_resumed else {}
    if "found" not in record:
        made = set(made_files(folder) if is_resumed else ())
        parents = {str(parent) for name in made for parent in PurePosixPath(name).parents}
        found = []
        for entry in (name for name in os.listdir(folder) if not is_launchers(name)):
            names = (name for name in _walk(folder, entry) if name not in made and not is_launchers(name))
            listed = [entry] if entry.startswith(".") else list(itertools.islice(names, _MAX_LISTED + 1))
            if len(listed) > _MAX_LISTED:
                listed = [*listed, *names] if entry in parents else [entry]
            found += [name for name in listed if name not in made and name not in parents]
        files.write_json(folder / RECORD, record := {"format": files.FORMAT, "found": found})
    return set(record["found"])


def end_launch(folder: Path) -> None:
    """From now on, a new file is the user's."""
    made = [name for name in made_files(folder) if not is_launchers(name)]
    files.write_json(folder / RECORD, {"format": files.FORMAT, "made": made})


def made_files(folder: Path) -> Iterator[str]:
    """The paths of the run's files within its folder, without its checkpoints."""
    record = files.read_json(folder / RECORD)
    if "found" in record:
        yield from _walk(folder, "", {*record["found"], files.CHECKPOINTS, *_MARKS})
    elif "made" in record:
        paths = [*launchers_files(folder), *(folder / name for name in record["made"])]
        yield from (str(path.relative_to(folder)) for path in paths if path.is_file() and not leads_out(path, folder))
    else:
        # An earlier release has made the run, or another tool has copied it from a store.
        hidden = {name for name in os.listdir(folder) if name.startswith(".") and name not in _NAMES}
        names, started = _walk(folder, "", {*hidden, files.CHECKPOINTS, *_MARKS}), _first_start(folder)
        yield from (name for name in names if is_launchers(name) or (folder / name).stat().st_mtime >= started)


def _first_start(folder: Path) -> float:
    with suppress(OSError, ValueError, LookupError, TypeError), (folder / files.EVENTS).open("rb") as file:
        return float(json.loads(file.readline())["time"])
    return 0.0


def _walk(folder: Path, name: str, skipped: Collection[str] = ()) -> Iterator[str]:
    """The ordinary files at or under `name`. Links are left out, since they may lead to any file of the user."""
    path = folder / name
    if name in skipped or _NEVER_MADE.search(name) or (name and path.is_symlink()):
        return
    if path.is_file():
        yield name
        return
    with suppress(OSError), os.scandir(path) as entries:
        for entry in entries:
            yield from _walk(folder, os.path.join(name, entry.name), skipped)
