"""Saving and loading checkpoints. Training waits only for a copy in memory, which a thread on each rank then writes."""

import json
import re
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from launcher.checkpoint.serialization import Tensors, encode, read_state, write_tensors
from launcher.checkpoint.staging import Staging
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import TrainingError
from launcher.runs import checkpoints
from launcher.runs.folder import CONFIG, MODEL, Record, read_json, sync, writing
from launcher.runs.ownership import FolderToken

_POLL_SECONDS = 0.002
# A smaller model is saved without overlap. Writing it is quick, and in the background the write would lag many steps
# behind, so a crash could lose it.
_TINY_BYTES = 1 << 16
# The engine copies these large parts into place itself. Reading them onto the GPU would hold them there twice.
_READ_ON_CPU = re.compile(r"\.optimizers\.|\.learners\.[^.]*\.(ema\[|loose_weights\.)")

Files = dict[str, tuple[Tensors, dict[str, str]]]


@dataclass(frozen=True)
class RankState:
    """What one rank saves. Only rank 0 writes its `weights`. Its `nested["model"]` is the rest of the `state_dict`."""

    weights: Tensors
    nested: dict[str, Any]


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint as one rank has read it."""

    path: Path
    model: dict[str, Any]  # the whole `state_dict`
    ranks: list[dict[str, Any]]  # the nested state of every rank that saved
    own: dict[str, Any]  # this rank's entry in `ranks`, or rank 0's if the number of ranks has changed


class Checkpoints:
    """The checkpoints in one folder, which all ranks must be able to reach.

    With a `token`, `folder` is relative to that token's run folder.
    """

    def __init__(self, folder: Path, context: Context, keep: int, token: FolderToken | None = None) -> None:
        self._path, self._context, self.keep, self._token = folder, context, keep, token
        self._staging: dict[str, Staging] = defaultdict(Staging)
        self._thread: threading.Thread | None = None
        self._partial = ""  # the temporary folder of the last save
        self._error: BaseException | None = None
        self._follow_up_error: BaseException | None = None  # one that another rank's error may have caused
        self.latest_step: int | None = None

    @property
    def _folder(self) -> Path:
        """Each use proves that the run folder still belongs to this worker."""
        return self._token.locate() / self._path if self._token else self._path

    def read_latest(self, warn: Callable[[str], None]) -> LoadedCheckpoint | None:
        """The latest checkpoint that is not damaged, if there is one. Rank 0 calls `warn` for damaged ones."""

        def choose() -> Path | None:
            checkpoints.clean_up(self._folder)
            if path := checkpoints.latest_intact(self._folder, warn):
                checkpoints.set_aside_later(path)
            return path

        path = self._context.run_on_rank_0(choose)
        if path is None:
            return None
        self.latest_step = read_json(path / checkpoints.MANIFEST)["step"]
        return self.read(path)

    def read(self, path: Path) -> LoadedCheckpoint:
        """One checkpoint that is known to be intact."""
        manifest = read_json(path / checkpoints.MANIFEST)
        context, size = self._context, manifest["world_size"]
        own = context.rank if size == context.size else 0
        ranks = [read_state(path / _state_name(r), context.device if r in (0, own) else "cpu") for r in range(size)]
        return LoadedCheckpoint(path, load_file(path / MODEL) | ranks[0]["model"], ranks, ranks[own])

    def reserve(self, state: RankState) -> None:
        """Prepares the memory for saving a state of this size, so that the first save stalls less."""
        for name, (tensors, _) in self._files(state).items():
            self._staging[name].reserve(tensors)

    def _files(self, state: RankState) -> Files:
        """The files that this rank writes. Their tensors are not copied yet."""
        files = {_state_name(self._context.rank): encode(state.nested, _READ_ON_CPU)}
        return files if self._context.rank else files | {MODEL: (state.weights, {"format": "pt"})}

    def save(
        self,
        step: int,
        get_state: Callable[[], RankState],
        best: Record | None = None,
        config: str | None = None,
        records: Sequence[str] = (),
    ) -> None:
        """Starts a save. It replaces this run's earlier save of the same step. All ranks must call it.

        `best` has the manifest's fields for the best steps, whose checkpoints are never deleted. `config` is the text
        of config.yaml. The files named in `records`, beside the folder, are synced before the checkpoint is complete.
        """
        context = self._context
        self.wait()
        state = get_state()
        # A `state_dict` may hold the target of a non-blocking copy, or a tensor that another stream is still writing.
        accelerator.synchronize(context.device)
        files = self._files(state)
        copies = {name: (self._staging[name].copy(tensors), metadata) for name, (tensors, metadata) in files.items()}
        partial = context.run_on_rank_0(lambda: self._begin(step))
        self.latest_step, self._partial = step, partial

        def write() -> None:
            try:
                with writing(self._folder / f"step-{step}"):
                    self._write(self._folder / partial, copies)
                    if context.rank == 0:
                        self._complete(partial, step, best or {"best_step": None}, config, records)
            except BaseException as error:
                is_first = True
                # The first rank that fails removes the folder. The others then fail too.
                with suppress(OSError, TrainingError):
                    is_first = (self._folder / partial).exists()
                    shutil.rmtree(self._folder / partial, ignore_errors=True)
                self._error, self._follow_up_error = (error, None) if is_first else (None, error)

        self._thread = threading.Thread(target=write, name="checkpoint", daemon=True)
        self._thread.start()
        if sum(tensor.nbytes for tensor in state.weights.values()) < _TINY_BYTES:
            self.wait()

    def raise_if_failed(self) -> None:
        """Raises the error of a write that has failed on this rank."""
        if self._error is not None:
            raise self._error

    def wait(self) -> None:
        """Returns on all ranks once the last save is complete."""
        if self._thread is None:
            return
        with self._context.heartbeat.long_timeout():
            self._thread.join()
            self._thread = None
            errors = self._context.gather((self._error, self._follow_up_error))
        for error in (*(first for first, _ in errors), *(follow_up for _, follow_up in errors)):
            if error is not None:
                raise error

    def let_finish(self, seconds: float) -> None:
        """After an error: waits that long at most for a save that is being written. It runs no collective.

        All workers are killed as soon as one reports its error, so this also waits for the other ranks' files.
        """
        deadline = time.monotonic() + seconds
        with self._context.heartbeat.long_timeout(), suppress(OSError, TrainingError):
            while self._thread and (self._folder / self._partial).exists() and time.monotonic() < deadline:
                time.sleep(10 * _POLL_SECONDS)

    def _begin(self, step: int) -> str:
        """Makes the temporary folder of a checkpoint, and returns its name."""
        first_free = step + (step == self.latest_step)
        with writing(self._folder):
            found = checkpoints.list_checkpoints(self._folder)
        if later := [path for saved, path in found.items() if saved >= first_free]:
            raise TrainingError(
                f"Cannot save step {step}: {later[0]} is another run's checkpoint. Load it, or save in another folder."
            )
        partial = self._folder / checkpoints.partial_name(step)
        with writing(self._folder / f"step-{step}"):
            partial.mkdir(parents=True)
        return partial.name

    def _write(self, partial: Path, files: Files) -> None:
        for name, (tensors, metadata) in files.items():
            write_tensors(partial / name, tensors, metadata)
            sync(partial / name)
        # Only the training thread may run collectives, so each writer tells rank 0 through a file that it is done.
        receipt = partial / f"{self._context.rank}.new"
        receipt.write_text(json.dumps({name: checkpoints.describe_file(partial / name) for name in files}))
        receipt.rename(receipt.with_suffix(".receipt"))

    def _complete(self, name: str, step: int, best: Record, config: str | None, records: Sequence[str]) -> None:
        files, partial = {}, self._folder / name
        if config is not None:
            (partial / CONFIG).write_text(config, encoding="utf-8")
            files[CONFIG] = checkpoints.describe_file(partial / CONFIG)
        for path in (*(self._folder.parent / each for each in records), *(partial / each for each in files)):
            sync(path)
        # List the folder, because a network file system may cache the answer that one name does not exist.
        while len(receipts := [path for path in partial.iterdir() if path.suffix == ".receipt"]) < self._context.size:
            time.sleep(_POLL_SECONDS)
        for receipt in sorted(receipts):
            files |= json.loads(receipt.read_text())
            receipt.unlink()
        checkpoints.complete(self._folder / name, step, files, {"world_size": self._context.size, **best})
        checkpoints.prune(self._folder, self.keep, checkpoints.best_steps(best))


def _state_name(rank: int) -> str:
    return f"state-{rank}.safetensors"
