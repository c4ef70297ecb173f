"""The start of a job that uses a store: checking the URLs, fetching the run that it resumes, and taking its folder."""

import os
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.config.schema import Config, show
from launcher.config.stores import open_store, split_checkpoint
from launcher.errors import refusal
from launcher.object_store import Store, StoreError, in_time, is_url
from launcher.os_errors import refusing_os_errors
from launcher.runs import folder as files
from launcher.runs.folder import CHECKPOINTS, CONFIG, FORMAT, LOCK, UPLOAD, Record
from launcher.runs.resume import LockedFolder, check_changes, check_folder, continued_folder, take_folder
from launcher.runs.smoke import is_smoke
from launcher.storage.download import download_run
from launcher.storage.mirror import Downloaded, Mirror
from launcher.storage.stored_run import read_owner
from launcher.storage.uploader import Uploader, describe_outage

Warn = Callable[[str], None]


@dataclass
class StoreCheck:
    """What a job found in its stores. `source` has the run to fetch, and `checkpoint` names one of its checkpoints."""

    source: Store | None = None
    checkpoint: str | None = None
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_down: bool = False


def take_folder_and_store(config: Config, warn: Warn) -> tuple[LockedFolder, Uploader | None]:
    """`take_folder` for any job. The uploader is not started yet, so a refused job changes nothing there."""
    config = _unless_smoke(config)
    found, downloaded = check_stores(config, warn), Downloaded()
    if found.source:
        folder, downloaded = _fetch(config, found.source, found, warn)
        config = replace(config, run_dir=str(folder), resume=str(folder) if files.holds_run(folder) else None)
        if found.source.url.rstrip("/") != str(config.upload_to).rstrip("/"):
            downloaded = Downloaded()
    locked = take_folder(config, warn)
    if config.upload_to is None:
        return locked, None
    try:
        mirror = make_mirror(config, locked.token.locate, found.run_id, downloaded)
    except BaseException:
        locked.abandon()
        raise
    return locked, Uploader(mirror, config, warn, has_warned=found.is_down)


def check_folder_and_store(config: Config, warn: Warn) -> Config:
    """`check_folder` for any job."""
    return config if check_stores(_unless_smoke(config), warn).source else check_folder(config, warn)


def _unless_smoke(config: Config) -> Config:
    """A smoke run uses no store, since the real run would find its URL taken."""
    if config.smoke and is_url(config.resume):
        why = "A smoke run does not fetch a run from a store."
        raise refusal(f"smoke=true with resume={show(config.resume)}", why, "Give a local folder, or smoke=false.")
    return replace(config, upload_to=None) if is_smoke(config) else config


def make_mirror(config: Config, locate: Callable[[], Path], run_id: str, downloaded: Downloaded) -> Mirror:
    files.write_json(locate() / UPLOAD, {"format": FORMAT, "run": run_id})
    store = open_store(str(config.upload_to), config.storage_options)
    return Mirror(store, locate, config.checkpoint.keep, downloaded)


@refusing_os_errors()
def check_stores(config: Config, warn: Warn) -> StoreCheck:
    """Refuses a URL that cannot be used, or that holds another run. It changes nothing."""
    found = StoreCheck()
    if not (config.upload_to or is_url(config.resume)):
        return found
    local = continued_folder(config)
    own_id = files.read_json(local / UPLOAD).get("run") if local else None
    found.run_id = own_id or found.run_id
    if is_url(config.resume):
        url, found.checkpoint = split_checkpoint(str(config.resume))
        found.source = open_store(url, config.storage_options)
        stored_id = _check_source(config, found.source, f"resume={show(config.resume)}")
        found.run_id = f"{stored_id}/{found.checkpoint}" if found.checkpoint else stored_id
        if local and own_id != found.run_id:
            raise refusal(f"run_dir={local}", "That folder holds another run.", "Choose another run_dir.")
    if config.upload_to:
        _check_destination(config, found, is_new=not (local or found.source), warn=warn)
    return found


def _check_destination(config: Config, found: StoreCheck, is_new: bool, warn: Warn) -> None:
    url, what = str(config.upload_to), f"upload_to={show(config.upload_to)}"
    _refuse_overlap(url, continued_folder(config) or Path(config.run_dir or "outputs"), what)
    store, looks_for_run = open_store(url, config.storage_options), is_new and config.resume == "auto"
    try:
        owner = in_time(lambda: _owner_if_writable(store))
    except StoreError as error:
        # Without the store, resume=auto cannot tell whether it is to start a run or to continue one.
        if looks_for_run or not error.is_down:
            raise error.as_refusal(f"{what} with resume=auto" if looks_for_run else what) from None
        warn(describe_outage(show(config.upload_to), error))
        found.is_down = True
        return
    if looks_for_run and owner.get("run"):
        found.run_id = _check_source(config, store, what)
    if owner and owner.get("run") != found.run_id:
        why = "That URL holds another run." if owner.get("run") else "That URL holds other files."
        fix = "Continue that run with resume=URL, or choose another upload_to."
        raise refusal(what, why, fix if is_new and owner.get("run") else "Choose another upload_to, or upload_to=null.")
    # Another machine may have got further than the local folder.
    found.source = found.source or (store if owner else None)


def _owner_if_writable(store: Store) -> Record:
    owner, name = read_owner(store), f".{uuid.uuid4().hex}.partial"
    store.write(name, b"")
    store.remove(name)
    return owner


def _check_source(config: Config, store: Store, what: str) -> str:
    """Refuses settings that would make it a different run, before its large files are fetched. Returns its id."""
    try:
        owner, saved = in_time(lambda: (read_owner(store), store.read(CONFIG)))
    except StoreError as error:
        raise error.as_refusal(what) from None
    if saved is not None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, CONFIG).write_bytes(saved)
            check_changes(Path(folder), config, lambda _: None)
    return str(owner.get("run"))


def _refuse_overlap(url: str, folder: Path, what: str) -> None:
    if url.startswith("file://"):
        there, here = Path(url.removeprefix("file://")).resolve(), folder.resolve()
        if there.is_relative_to(here) or here.is_relative_to(there):
            fix = "Choose two separate folders. To continue a run that was uploaded there, use resume=file://..."
            raise refusal(what, f"It overlaps with {here}, where the run is written.", fix)


def _fetch(config: Config, source: Store, found: StoreCheck, warn: Warn) -> tuple[Path, Downloaded]:
    """Returns the run folder. If this is interrupted, the same command can use the folder again."""
    folder = continued_folder(config) or (Path(config.run_dir) if config.run_dir else files.new_folder())
    existed = bool(config.run_dir) and folder.exists()
    files.make_folder(folder)
    lock = files.lock_folder(folder)
    try:
        files.write_json(folder / UPLOAD, {"format": FORMAT, "run": found.run_id})
        return folder, download_run(source, folder, found.checkpoint, warn)
    except StoreError as error:
        raise error.as_refusal(f"the download from {show(source.url)} failed") from None
    finally:
        if not (folder / CONFIG).exists():
            _leave_unused(folder, existed)
        os.close(lock)


def _leave_unused(folder: Path, existed: bool) -> None:
    """Nothing was fetched, so another run may have the folder."""
    with suppress(OSError):
        if (folder / CHECKPOINTS).exists():
            (folder / CHECKPOINTS).rmdir()
        if not files.holds_run(folder):
            for name in (UPLOAD, LOCK):
                (folder / name).unlink()
            if not existed:
                folder.rmdir()
