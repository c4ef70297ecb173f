"""The start of a job that uses a store: checking the URLs, fetching the run that it resumes, and taking its folder."""

import os
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.config.schema import Config, show
from launcher.config.secrets import has_references
from launcher.config.stores import open_store, split_checkpoint
from launcher.errors import TrainingError, refusal
from launcher.object_store import Store, StoreError, in_time, is_url
from launcher.os_errors import refusing_os_errors
from launcher.runs import folder as files
from launcher.runs import own_files
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.folder import CHECKPOINTS, CONFIG, FORMAT, LOCK, MANIFEST, UPLOAD, Record
from launcher.runs.resume import LockedFolder, check_changes, check_folder, continued_folder, read_config, take_folder
from launcher.runs.smoke import is_smoke
from launcher.storage.download import download_run
from launcher.storage.mirror import Downloaded, Mirror
from launcher.storage.stored_run import differing_step, is_result, read_owner
from launcher.storage.uploader import Uploader, describe_outage

Warn = Callable[[str], None]

# These belong to a machine or a command, and not to the run.
_LOCAL_KEYS = (
    *("slots", "slots_per_gpu", "device", "nodes", "rendezvous", "recipe", "python_path", "env_set"),
    *("run_dir", "resume", "upload_to", "storage_options"),
)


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
        local = continued_folder(config)
        before = read_config(local) if local and (local / CONFIG).is_file() else None
        folder, downloaded = _fetch(config, found.source, found, warn)
        if before and CONFIG in downloaded.results:
            config = _with_later_settings(config, before, read_config(folder), warn)
        resume = "auto" if config.resume == "auto" else str(folder)
        config = replace(config, run_dir=str(folder), resume=resume if files.holds_run(folder) else None)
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


def _with_later_settings(config: Config, local: Config, stored: Config, warn: Warn) -> Config:
    """The store was ahead of the folder. Its settings replace those that `config` has from the folder's older ones."""
    later = {
        key: value
        for key, value in vars(stored).items()
        if key not in _LOCAL_KEYS and getattr(config, key) == getattr(local, key) != value and not has_references(value)
    }
    if later:
        warn(f"The run in the store has gone on with other settings, which are kept: {', '.join(later)}.")
    return replace(config, **later)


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
    if config.run_dir:
        own_files.require_room(Path(config.run_dir), config.recipe.get("_target_", ""))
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
    if local and found.source and not found.checkpoint:
        _refuse_diverged(found.source, local)
    return found


def _refuse_diverged(store: Store, folder: Path) -> None:
    """Each of two copies that went their own ways has work that the other would replace."""
    url, saved = show(store.url), list_checkpoints(folder / CHECKPOINTS)
    try:
        step = differing_step(store, folder, {step: files.read_json(path / MANIFEST) for step, path in saved.items()})
    except StoreError as error:
        raise error.as_refusal(url) from None
    if step:
        why = f"Both are copies of one run, but they have trained differently, at step {step} or before."
        fix = f"For the store's, use resume={url} in a new run_dir. For the folder's, give another upload_to or null."
        raise refusal(f"{folder} has diverged from {url}", why, fix)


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
        if users := own_files.begin_launch(folder):
            names = [Path(name) for name in source.sizes() if is_result(name) and (folder / name).exists()]
            taken = [folder / name for name in names if not users.isdisjoint(map(str, [name, *name.parents]))]
            own_files.refuse_replacing(taken, "run_dir", folder)
        files.write_json(folder / UPLOAD, {"format": FORMAT, "run": found.run_id})
        return folder, download_run(source, folder, found.checkpoint, warn)
    except StoreError as error:
        raise error.as_refusal(f"the download from {show(source.url)} failed") from None
    finally:
        with suppress(TrainingError):
            own_files.end_launch(folder)
        if not (folder / CONFIG).exists():
            _leave_unused(folder, existed)
        os.close(lock)


def _leave_unused(folder: Path, existed: bool) -> None:
    """Nothing was fetched, so another run may have the folder."""
    with suppress(OSError):
        if (folder / CHECKPOINTS).exists():
            (folder / CHECKPOINTS).rmdir()
        if not files.holds_run(folder):
            for name in (UPLOAD, own_files.RECORD, LOCK):
                (folder / name).unlink(missing_ok=True)
            if not existed:
                folder.rmdir()
