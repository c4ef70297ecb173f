"""One upload of a run folder: its latest and its best checkpoints, and the files beside them that have changed."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from launcher.object_store import Store
from launcher.redaction import redact
from launcher.runs import checkpoints
from launcher.runs.folder import CHECKPOINTS, FORMAT, MANIFEST, SUMMARY, UPLOAD, UPLOADING, Record, read_json
from launcher.runs.own_files import made_files
from launcher.storage.stored_run import (
    StoredCheckpoint,
    differing_step,
    is_result,
    read_owner,
    remove_checkpoint,
    stored_checkpoints,
)

# Changes when a file is written or replaced.
Version = tuple[int, int, int]


class PlaceTaken(Exception):
    """The store has files that this launch must not overwrite."""


@dataclass
class Downloaded:
    """What a resume has learned about the store, which saves uploading the same files again."""

    results: dict[str, Version] = field(default_factory=dict)
    damaged: list[StoredCheckpoint] = field(default_factory=list)


def version_of(file: Path) -> Version:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Mirror:
    """Brings a store up to date with the run folder that `locate` returns. It may be interrupted at any point."""

    def __init__(self, store: Store, locate: Callable[[], Path], keep: int, downloaded: Downloaded) -> None:
        self.store, self._locate, self._keep, self._damaged = store, locate, keep, downloaded.damaged
        self._owner = {"format": FORMAT, "run": read_json(locate() / UPLOAD)["run"], "launch": uuid.uuid4().hex}
        self._has_claimed = False
        # What the store has from us: the version of each result, and the manifest's entry of each checkpoint's file.
        self._sent: dict[str, Version | Record] = dict(downloaded.results)
        self.uploads = 0  # the number of files so far
        # The checkpoints of earlier launches may have been damaged since they were saved.
        self._earlier = {step: read_json(path / MANIFEST) for step, path in self._local().items()}

    def _local(self) -> dict[int, Path]:
        return checkpoints.list_checkpoints(self._locate() / CHECKPOINTS)

    def latest_version(self) -> Version | None:
        """Changes with each new local checkpoint."""
        with suppress(OSError, StopIteration):
            return version_of(next(iter(self._local().values())) / MANIFEST)
        return None

    def update(self, is_final: bool, is_outdated: Callable[[], bool] = lambda: False) -> None:
        """Raises `StoreError`, `OSError` or `PlaceTaken`. It returns early if `is_outdated()` between two files."""
        self._claim()
        for step in self._local():
            with self._held(step) as (folder, manifest):
                if self._is_intact(folder, manifest):
                    if not self._upload_checkpoint(folder, manifest, is_outdated):
                        return
                    best = checkpoints.kept_steps(manifest)
                    break
        else:
            self._upload_results(is_final)
            return
        for other in self._also_needed(step, best):
            # The run may have removed it by now.
            with suppress(FileNotFoundError), self._held(other) as (folder, manifest):
                if self._is_intact(folder, manifest) and not self._upload_checkpoint(folder, manifest, is_outdated):
                    return
        self._remove_old({step, *best})
        self._upload_results(is_final)

    def _also_needed(self, latest: int, best: list[int]) -> list[int]:
        """The best steps. While the store has fewer than `keep`, also earlier ones, in case the latest gets damaged."""
        earlier = [step for step in self._local() if step < latest]
        stored = {each.step for each in self._stored() if not each.damage}
        missing = [step for step in earlier[: self._keep - 1] if step not in stored]
        return [*(step for step in earlier if step in best), *missing[: max(0, self._keep - len(stored))]]

    def _claim(self) -> None:
        """Marks the place in the store as this launch's. An earlier launch of the same run then stops uploading."""
        owner = read_owner(self.store)
        if owner and owner.get("run") != self._owner["run"]:
            raise PlaceTaken("it holds the files of another run")
        if self._has_claimed:
            if owner and owner.get("launch") != self._owner["launch"]:
                raise PlaceTaken("this run was resumed somewhere else, and now uploads from there")
            if owner:
                return
            self._sent.clear()  # Someone has emptied it.
        for checkpoint in self._damaged:
            remove_checkpoint(self.store, checkpoint)
        self._damaged = []
        latest = next((each.step for each in self._stored() if not each.damage), -1)
        if not self._has_claimed and latest > max(self._earlier, default=-1):
            raise PlaceTaken(f"it has step {latest} of this run, which is later than what the local folder had")
        if not self._has_claimed and (step := differing_step(self.store, self._locate(), self._earlier)):
            raise PlaceTaken(f"its copy of this run has trained differently, at step {step} or before")
        self.store.write(UPLOAD, json.dumps(self._owner).encode())
        self.store.remove(SUMMARY)
        self.store.drop_unfinished_parts()
        self._has_claimed = True

    def _stored(self) -> list[StoredCheckpoint]:
        return stored_checkpoints(self.store, self.store.sizes())

    def _is_intact(self, folder: Path, manifest: Record) -> bool:
        if manifest and self._earlier.get(manifest.get("step", -1)) != manifest:
            return True
        is_stored = any(each.manifest == manifest and not each.damage for each in self._stored())
        return is_stored or checkpoints.find_damage(folder) is None

    @contextmanager
    def _scratch(self, parent: Path) -> Iterator[Path]:
        folder = parent / UPLOADING / uuid.uuid4().hex
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _held(self, step: int) -> Iterator[tuple[Path, Record]]:
        """A folder with hard links to a checkpoint's files. They stay there when the run removes the checkpoint."""
        source = self._local().get(step, self._locate() / CHECKPOINTS / f"step-{step}")
        with self._scratch(source.parent) as folder:
            before = source.stat().st_ino
            for file in [file for file in source.iterdir() if file.is_file() and not file.is_symlink()]:
                _link_or_copy(file, folder / file.name)
            if source.stat().st_ino != before:
                raise FileNotFoundError(f"{source} was saved again")
            yield folder, read_json(folder / MANIFEST)

    def _upload_checkpoint(self, folder: Path, manifest: Record, is_outdated: Callable[[], bool]) -> bool:
        """Returns whether the store has the checkpoint now."""
        step, stored = manifest["step"], {each.name: each for each in self._stored()}
        there = stored.get(f"step-{step}") or StoredCheckpoint(f"step-{step}", step, {}, {})
        if not there.damage:
            if there.manifest == manifest:
                return True
            self._keep_earlier_save(there, stored.get(f"{there.name}.old"))
            self._sent |= {there.path(name): entry for name, entry in there.manifest["files"].items()}
        for name in sorted(there.sizes.keys() - manifest["files"].keys(), key=lambda name: name != MANIFEST):
            self.store.remove(there.path(name))
        for name, entry in manifest["files"].items():
            if is_outdated():
                return False
            if self._sent.get(there.path(name)) != entry or name not in there.sizes:
                self._upload(folder / name, there.path(name), entry)
        # A resume from this checkpoint needs the records and the best weights up to its step.
        self._claim()
        self._upload_results(is_final=False)
        self.store.upload(folder / MANIFEST, there.path(MANIFEST))
        return True

    def _keep_earlier_save(self, earlier: StoredCheckpoint, copy: StoredCheckpoint | None) -> None:
        """A step is saved again after its validation. While that is uploaded, the first save is `step-N.old`."""
        if copy and not copy.damage:
            return
        if copy:
            remove_checkpoint(self.store, copy)
        for name in (*earlier.manifest["files"], MANIFEST):
            self.store.copy(earlier.path(name), f"{CHECKPOINTS}/{earlier.name}.old/{name}")

    def _remove_old(self, needed: set[int]) -> None:
        stored, complete = self._stored(), dict[int, str]()
        for each in stored:
            if not each.damage:
                complete.setdefault(each.step, each.name)
        kept = {*list(complete)[: self._keep], *needed}
        for each in stored:
            if each.step not in kept or complete.get(each.step) != each.name:
                remove_checkpoint(self.store, each)
                for name in each.sizes:
                    self._sent.pop(each.path(name), None)

    def _upload_results(self, is_final: bool) -> None:
        """The summary goes last, so a reader who finds it knows that all else is there."""
        run = self._locate()
        for name in sorted(filter(is_result, made_files(run)), key=lambda name: name == SUMMARY):
            # The user's code may remove a file at any time.
            with suppress(FileNotFoundError):
                version = version_of(run / name)
                if is_final if name == SUMMARY else self._sent.get(name) != version:
                    with self._scratch(run) as folder:
                        self._upload(_snapshot(run / name, folder), name, version)

    def _upload(self, file: Path, name: str, version: Version | Record) -> None:
        self._sent.pop(name, None)
        self.store.upload(file, name)
        self._sent[name] = version
        self.uploads += 1


def _snapshot(file: Path, folder: Path) -> Path:
    """The file as it is now. Logs and records grow while they are read. A log may have a secret that was printed."""
    copy = folder / file.name
    if file.suffix == ".log":
        with file.open("rb") as lines, copy.open("wb") as hidden:
            for line in lines:
                hidden.write(redact(line.decode(errors="surrogateescape")).encode(errors="surrogateescape"))
    elif file.suffix == ".jsonl":
        shutil.copyfile(file, copy)
    else:
        _link_or_copy(file, copy)
    return copy


def _link_or_copy(file: Path, copy: Path) -> None:
    try:
        os.link(file, copy)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(file, copy)
