"""Fetching a run from a store into a run folder, so that it can be resumed there."""

import shutil
import time
from collections.abc import Callable
from functools import partial as bind
from pathlib import Path
from typing import TypeVar

from launcher.background import in_background
from launcher.config.schema import show
from launcher.errors import refusal
from launcher.object_store import Store, StoreError
from launcher.runs import checkpoints
from launcher.runs.folder import CHECKPOINTS, CONFIG, MANIFEST, METRICS, MODEL, TIMING, replacing, sync, writing
from launcher.runs.links import leads_out
from launcher.storage.mirror import Downloaded, version_of
from launcher.storage.stored_run import StoredCheckpoint, is_result, stored_checkpoints

T = TypeVar("T")

_RETRY_SECONDS = (1.0, 4.0)
_PARTS_AT_ONCE = 8


def download_run(store: Store, folder: Path, only: str | None, warn: Callable[[str], None]) -> Downloaded:
    """Fetches the latest intact checkpoint, or the one named `only`, with the best ones and the files beside them.

    If the folder has that step or a later one, nothing is fetched. Raises `Refusal` or `StoreError`.
    """
    sizes, url, local = store.sizes(), show(store.url), folder / CHECKPOINTS
    stored, downloaded = stored_checkpoints(store, sizes), Downloaded()
    candidates = [each for each in stored if only in (None, each.name)]
    if only and not candidates:
        names = ", ".join(each.name for each in stored if not each.damage) or "none"
        raise refusal(f"{url} has no checkpoint {only}", f"Its checkpoints are: {names}.", "Resume from one of them.")
    passed_over: list[str] = []
    for checkpoint in candidates:
        if not checkpoint.damage and _has_intact(local, checkpoint.step):
            return downloaded
        if not checkpoint.damage:
            warn(f"Downloading {checkpoint.name} from {url}.")
        partial = local / checkpoints.partial_name(checkpoint.step)
        try:
            if damage := _fetch_checkpoint(store, checkpoint, partial):
                passed_over.append(f"The checkpoint {checkpoint.name} at {url} cannot be used: {damage}")
                downloaded.damaged += [checkpoint] if MANIFEST in checkpoint.sizes else []
                continue
            for message in passed_over:
                warn(f"{message}. Using {checkpoint.name} instead.")
            _fetch_best(store, [each for each in stored if each.step < checkpoint.step], checkpoint, local)
            # A run that starts from an earlier checkpoint must not get the weights of later steps.
            _fetch_results(store, [CONFIG, METRICS, TIMING] if only else list(sizes), sizes, folder, downloaded)
            _put_in_place(partial, checkpoint.step)
            return downloaded
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    if _has_intact(local, 0):
        return downloaded
    if downloaded.damaged or only:
        fix = "Restore one from a copy, or start again with another upload_to."
        raise refusal(f"no checkpoint at {url} can be used", ".\n  ".join(passed_over) + ".", fix)
    if not checkpoints.list_checkpoints(local):
        # A run with final weights and no checkpoint is refused. But after an unfinished upload, it may start again.
        _fetch_results(store, [CONFIG] if passed_over else [CONFIG, MODEL], sizes, folder, downloaded)
    return downloaded


def _has_intact(local: Path, step: int) -> bool:
    """Whether the folder has an intact checkpoint of that step, or of a later one."""
    found = checkpoints.list_checkpoints(local).items()
    return any(checkpoints.find_damage(path) is None for saved, path in found if saved >= step)


def _fetch_checkpoint(store: Store, checkpoint: StoredCheckpoint, partial: Path) -> str | None:
    """Returns what is wrong with it, or None."""
    if checkpoint.damage:
        return checkpoint.damage
    for name in (*checkpoint.manifest["files"], MANIFEST):
        with writing(partial):
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            fetch_file(store, checkpoint.path(name), partial / name)
            sync(partial / name)
    return checkpoints.find_damage(partial)


def _fetch_best(store: Store, earlier: list[StoredCheckpoint], latest: StoredCheckpoint, local: Path) -> None:
    missing = set(checkpoints.kept_steps(latest.manifest)) - set(checkpoints.list_checkpoints(local))
    for checkpoint in earlier:
        partial = local / checkpoints.partial_name(checkpoint.step)
        if checkpoint.step in missing and _fetch_checkpoint(store, checkpoint, partial) is None:
            _put_in_place(partial, checkpoint.step)
            missing.remove(checkpoint.step)
        shutil.rmtree(partial, ignore_errors=True)


def _fetch_results(store: Store, names: list[str], sizes: dict[str, int], folder: Path, downloaded: Downloaded) -> None:
    for name in names:
        if name in sizes and is_result(name) and not leads_out((folder / name).parent, folder):
            with writing(folder / name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as partial:
                fetch_file(store, name, partial)
            downloaded.results[name] = version_of(folder / name)


def fetch_file(store: Store, name: str, file: Path) -> None:
    """Only a part that fails is fetched again."""
    calls = [bind(store.read_part, name, part) for part in _retried(lambda: store.parts(name))]
    with file.open("wb") as target:
        for first in range(0, len(calls), _PARTS_AT_ONCE):
            for answer in [in_background("download", bind(_retried, call)) for call in calls[first:][:_PARTS_AT_ONCE]]:
                target.write(answer.result())


def _retried(call: Callable[[], T]) -> T:
    for attempt, pause in enumerate(_RETRY_SECONDS):
        try:
            return call()
        except StoreError as error:
            # A refused login gets one more attempt, since it may have been renewed.
            if attempt and not error.is_down:
                raise
            time.sleep(pause * error.is_down)
    return call()


def _put_in_place(partial: Path, step: int) -> None:
    """A local checkpoint of that step is damaged, or it would not have been fetched. It is kept under another name."""
    final = partial.with_name(f"step-{step}")
    with writing(final):
        if final.exists():
            final.rename(final.with_name(f"damaged-{final.name}-{partial.name[-6:]}"))
        partial.rename(final)
        sync(final.parent)
