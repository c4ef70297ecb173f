"""The folder of a run with `smoke=true`. It never writes into a real run, and is never in the way of a later one."""

import itertools
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from launcher.config.schema import Config
from launcher.runs import folder

# It names the files that the smoke run has made. The folder may also have files of the user.
_MARK = ".smoke.json"


def is_smoke(config: Config) -> bool:
    return config.smoke and not config.script


def beside_real_run(config: Config, source: Path | None, target: Path | None) -> Config:
    """If the smoke run's folder holds a run, the config with a free folder beside it. A resume then uses a copy."""
    if not (is_smoke(config) and target and folder.holds_run(target)):
        return config
    return replace(config, run_dir=str(_free_sibling(target)), resume=str(source) if source else None)


def holds_smoke_run(path: Path | None) -> bool:
    return path is not None and (path / _MARK).is_file()


def mark(path: Path, earlier_names: Collection[str]) -> None:
    folder.write_json(path / _MARK, {"names": sorted(set(os.listdir(path)) - {*earlier_names, folder.LOCK})})


def move_aside(path: Path, warn: Callable[[str], None]) -> None:
    """Makes room for a new run. The caller must hold the folder's lock."""
    aside, names = _free_sibling(path), folder.read_json(path / _MARK).get("names", [])
    folder.make_folder(aside)
    for name in os.listdir(path):
        if name in names:
            (path / name).rename(aside / name)
    (path / _MARK).rename(aside / _MARK)
    warn(f"{path} held a smoke run, which is now in {aside}.")


def _free_sibling(path: Path) -> Path:
    names = (f"{path.name}-smoke{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(sibling for name in names if not os.path.lexists(sibling := path.with_name(name)))
