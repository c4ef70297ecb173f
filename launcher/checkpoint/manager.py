"""Saving and loading checkpoints. Training waits only for a copy in memory, which a thread on each rank then writes.

Each file is written by one rank, and no rank reads another's file during a save.
"""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from launcher.background import in_background
from launcher.checkpoint.loaded import LoadedCheckpoint
from launcher.checkpoint.receipts import Receipts
from launcher.checkpoint.serialization import LARGE_STATE, encode
from launcher.checkpoint.shards import shards_to_store
from launcher.checkpoint.staging import Staging
from launcher.checkpoint.tensor_file import Tensors, write_tensors
from launcher.checkpoint.transfer import FileTransfer
from launcher.checkpoint.weights import weights_metadata
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.distributed.heartbeat import SYNCING
from launcher.errors import Refusal, TrainingError, refusal
from launcher.runs import checkpoints
from launcher.runs.folder import CONFIG, MODEL, Record, sync, writing
from launcher.runs.ownership import FolderToken
from launcher.structure import is_dtensor

_POLL_SECONDS = 0.002
# A smaller model is saved without overlap. Writing it is quick, and in the background the write would lag many steps
# behind, so a crash could lose it.
_TINY_BYTES = 1 << 16

Files = dict[str, tuple[Tensors, dict[str, str]]]


@dataclass(frozen=True)
class RankState:
    """What one rank saves. Of a DTensor, anywhere in it, each rank stores its shard.

    Only rank 0 stores the other `weights`, and its `nested["model"]` is the rest of the `state_dict`. 16-bit weights
    are stored in fp32. `left_out` has the checksum of each weight that is not stored.
    """

    weights: Tensors
    nested: dict[str, Any]
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def is_sharded(self) -> bool:
        return any(map(is_dtensor, self.weights.values()))


@dataclass(frozen=True)
class _Save:
    """One save that has begun. `partial` is the name of its temporary folder."""

    step: int
    partial: str
    receipts: Receipts
    best: Record
    config: str | None
    records: Sequence[str]


class Checkpoints:
    """The checkpoints in one folder. With a `token`, `folder` is relative to that token's run folder.

    Rank 0 makes, completes and removes the checkpoints. All ranks must reach its folder, unless there is a `transfer`.
    """

    def __init__(
        self,
        folder: Path,
        context: Context,
        keep: int,
        token: FolderToken | None = None,
        transfer: FileTransfer | None = None,
    ) -> None:
        self._path, self._context, self.keep, self._token = folder, context, keep, token
        self._transfer = transfer
        self._remote = transfer if transfer and transfer.is_remote else None
        self._staging: dict[str, Staging] = defaultdict(Staging)
        self._finishing: Future[None] | None = None
        self._last_save: _Save | None = None
        self._error: BaseException | None = None
        self._follow_up_error: BaseException | None = None  # one that another rank's error may have caused
        self.latest_step: int | None = None

    @property
    def _folder(self) -> Path:
        """Each use proves that the run folder still belongs to this worker."""
        return self._token.locate() / self._path if self._token else self._path

    def _on_all_ranks(self, function: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If a rank gets a refusal, all raise it."""
        try:
            result = function()
        except (Refusal, TrainingError) as error:
            result = error
        results = self._context.gather(result)
        for each in results:
            if isinstance(each, Refusal | TrainingError):
                raise each
        return results

    # Loading

    def read_latest(self, warn: Callable[[str], None]) -> LoadedCheckpoint | None:
        """The latest checkpoint that is not damaged, if there is one. Rank 0 calls `warn` for damaged ones."""

        def list_names() -> list[str]:
            checkpoints.clean_up(self._folder)
            return [path.name for path in checkpoints.list_checkpoints(self._folder).values()]

        paths = [self._folder / name for name in self._context.run_on_rank_0(list_names)]
        path = checkpoints.first_intact(paths, warn if self._context.rank == 0 else lambda _: None, self._find_damage)
        if path is None:
            return None
        self._context.run_on_rank_0(lambda: checkpoints.set_aside_later(self._folder / path.name))
        loaded = self.read(path)
        self.latest_step = loaded.step
        return loaded

    def read(self, path: Path) -> LoadedCheckpoint:
        """One checkpoint that is known to be intact."""
        if transfer := self._transfer:
            self._on_all_ranks(lambda: transfer.fetch(path.name))
            path = self._folder / path.name
        return LoadedCheckpoint(path, self._context)

    def _find_damage(self, path: Path) -> str | None:
        """Each rank checks the files that it has written, or its share of them if the number of ranks has changed."""
        context = self._context
        if self._transfer:
            return context.run_on_rank_0(lambda: checkpoints.find_damage(path))
        found = self._on_all_ranks(lambda: checkpoints.find_damage(path, context.rank, context.size))
        rank = next((rank for rank, damage in enumerate(found) if damage), 0)
        # A checkpoint is not set aside only because one node cannot see it.
        if rank and not context.run_on_rank_0(lambda: checkpoints.find_damage(path, rank, context.size)):
            why = f"There, {found[rank]}, but rank 0 finds no damage."
            raise refusal(f"rank {rank} cannot read {path}", why, "Give all nodes the same files in that folder.")
        return found[rank]

    # Saving

    def reserve(self, state: RankState) -> None:
        """Prepares the memory for saving a state of this size, so that the first save stalls less."""
        files = self._files(state)
        for name, (tensors, _) in files.items() if self._can_stage(state) else ():
            self._staging[name].reserve(tensors)

    def _can_stage(self, state: RankState) -> bool:
        """On CPU slots, a copy would double the memory of a sharded model. The system's file cache takes its place."""
        return accelerator.is_gpu(self._context.device) or not state.is_sharded

    def _files(self, state: RankState) -> Files:
        """The files that this rank writes. Their tensors are not copied yet."""
        rank = self._context.rank
        files = {checkpoints.state_name(rank): encode(state.nested, LARGE_STATE)}
        weights, shards = shards_to_store(state.weights, with_plain=rank == 0)
        if weights or rank == 0:
            name = checkpoints.model_shard_name(rank) if state.is_sharded else MODEL
            files[name] = weights, weights_metadata(state.left_out if rank == 0 else {}) | shards
        return files

    def save(
        self,
        step: int,
        get_state: Callable[[], RankState],
        best: Record | None = None,
        config: str | None = None,
        records: Sequence[str] = (),
        wait: bool = False,
    ) -> None:
        """Starts a save. It replaces this run's earlier save of the same step. All ranks must call it.

        `best` has the manifest's fields for the best steps, whose checkpoints are never deleted. `config` is the text
        of config.yaml. The files named in `records`, beside the folder, are synced before the checkpoint is complete.
        With `wait`, it returns once the checkpoint is complete, and needs no copy of the state.
        """
        context = self._context
        self.wait()
        self._error = self._follow_up_error = None  # A hand-written loop may try again after an error.
        state = get_state()
        files = self._files(state)
        # A `state_dict` may hold the target of a non-blocking copy, or a tensor that another stream is still writing.
        accelerator.synchronize(context.device)
        wait = wait or sum(tensor.numel() * tensor.itemsize for tensor in state.weights.values()) < _TINY_BYTES
        is_staged = not wait and self._can_stage(state)
        if is_staged:
            files = {name: (self._staging[name].copy(tensors), metadata) for name, (tensors, metadata) in files.items()}
        partial = context.run_on_rank_0(lambda: checkpoints.partial_name(step))
        makes_folder = self._remote.keeps_copies if self._remote else context.rank == 0
        self._on_all_ranks(lambda: self._begin(step, partial) if makes_folder else None)
        save = _Save(step, partial, Receipts(partial, context), best or {"best_step": None}, config, records)
        self.latest_step, self._last_save = step, save
        names = list(files)
        if not is_staged:
            with context.heartbeat.long_timeout():
                self._attempt(save, lambda: self._write(save, files))
            files = {}
        self._finishing = in_background("checkpoint", lambda: self._finish(save, files, names))
        if wait:
            self.wait()

    def save_alone(self, step: int, state: RankState, best: Record, config: str, records: Sequence[str]) -> None:
        """Writes a checkpoint of one rank at once. It waits neither for other ranks, nor for other streams of a GPU."""
        partial = checkpoints.partial_name(step)
        self._begin(step, partial)
        folder, beat = self._folder / partial, self._context.heartbeat.beat
        try:
            with writing(self._folder / f"step-{step}"):
                for name, (tensors, metadata) in (files := self._files(state)).items():
                    # A plain copy needs no kernel. To load one, the driver would wait for the GPU to be idle.
                    def fetch(key: str, tensors: Tensors = tensors) -> torch.Tensor:
                        beat()
                        return tensors[key].cpu()

                    write_tensors(folder / name, tensors, metadata, name.startswith("model"), fetch)
                self._context.heartbeat.status.last_save = SYNCING
                described = self._synced(partial, list(files), config, records)
                checkpoints.complete(folder, step, described, {"world_size": 1, **best})
                checkpoints.prune(self._folder, self.keep, checkpoints.kept_steps(best))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self.latest_step = step

    def raise_if_failed(self) -> None:
        """Raises the error of a write that has failed on this rank."""
        if self._error is not None:
            raise self._error

    def wait(self) -> None:
        """Returns on all ranks once the last save is complete."""
        if self._finishing is None or self._last_save is None:
            return
        with self._context.heartbeat.long_timeout():
            self._context.heartbeat.waits_for_files = True
            self._finishing.result()
            self._context.heartbeat.waits_for_files = False
            self._finishing = None
            errors = self._context.gather((self._error, self._follow_up_error))
        for error in (*(first for first, _ in errors), *(follow_up for _, follow_up in errors)):
            if error is not None:
                raise error
        # The store may be in the process of rank 0, which may end before the other ranks have come here.
        with suppress(dist.DistError):
            self._last_save.receipts.remove()

    def let_finish(self, seconds: float) -> None:
        """After an error: waits that long at most for a save that is being written. It runs no collective.

        All workers are killed as soon as one reports its error, so this also waits for the other ranks' files.
        """
        deadline, save = time.monotonic() + seconds, self._last_save
        with self._context.heartbeat.long_timeout(), suppress(OSError, TrainingError, dist.DistError):
            while save and self._is_unfinished(save) and time.monotonic() < deadline:
                time.sleep(10 * _POLL_SECONDS)

    def _is_unfinished(self, save: _Save) -> bool:
        if self._finishing is None:
            return False
        return not self._finishing.done() if self._remote else (self._folder / save.partial).exists()

    def _begin(self, step: int, partial: str) -> None:
        """Makes the temporary folder of a checkpoint."""
        if self._remote:
            self._remote.drop_copies()
        first_free = step + (step == self.latest_step)
        with writing(self._folder):
            found = checkpoints.list_checkpoints(self._folder)
        if later := [path for saved, path in found.items() if saved >= first_free]:
            raise TrainingError(
                f"Cannot save step {step}: {later[0]} is another run's checkpoint. Load it, or save in another folder."
            )
        with writing(self._folder / f"step-{step}"):
            (self._folder / partial).mkdir(parents=True, exist_ok=True)

    def _attempt(self, save: _Save, action: Callable[[], Any]) -> Any:
        """The result of one stage of a save, or None if it or an earlier one has failed. The error is kept."""
        if self._error or self._follow_up_error:
            return None
        try:
            with writing(self._folder / f"step-{save.step}"):
                return action()
        except Exception as error:
            self._give_up(save, error)
            return None

    def _give_up(self, save: _Save, error: Exception) -> None:
        is_first = True
        # The first rank that fails removes the folder. The others then fail too.
        with suppress(OSError, TrainingError):
            is_first = (self._folder / save.partial).exists() and not isinstance(error, dist.DistError)
            shutil.rmtree(self._folder / save.partial, ignore_errors=True)
        if not (self._error or self._follow_up_error):
            self._error, self._follow_up_error = (error, None) if is_first else (None, error)

    def _write(self, save: _Save, files: Files) -> None:
        for name, (tensors, metadata) in files.items():
            write_tensors(self._folder / save.partial / name, tensors, metadata, in_fp32=name.startswith("model"))

    def _synced(self, partial: str, names: list[str], config: str | None, records: Sequence[str]) -> Record:
        """Puts this rank's files on disk, and describes them. Rank 0 adds the config, and syncs the records."""
        folder, is_first = self._folder / partial, self._context.rank == 0
        if config is not None and is_first:
            (folder / CONFIG).write_text(config, encoding="utf-8")
            names = [CONFIG, *names]
        for path in (*(folder / name for name in names), *(self._folder.parent / name for name in records if is_first)):
            sync(path)
        return {name: checkpoints.describe_file(folder / name) for name in names}

    def _finish(self, save: _Save, unwritten: Files, names: list[str]) -> None:
        """The part of a save that runs in the background. `names` are all the files of this rank."""

        def write() -> Record:
            self._write(save, unwritten)
            return self._synced(save.partial, names, save.config, save.records)

        def transfer(action: Callable[[FileTransfer], None]) -> None:
            """Unlike `_attempt`, it also runs after an error, since other ranks wait for this one."""
            try:
                if self._transfer:
                    action(self._transfer)
            except Exception as error:
                self._give_up(save, error)

        written = self._attempt(save, write)
        transfer(lambda files: files.move_to_rank_0(save.partial, names if written else []))
        if self._error or self._follow_up_error:
            with suppress(dist.DistError):
                save.receipts.post(None)
        self._attempt(save, lambda: save.receipts.post(written))
        if self._context.rank == 0:
            self._attempt(save, lambda: self._complete(save))
        transfer(FileTransfer.wait_for_rank_0)

    def _complete(self, save: _Save) -> None:
        while (receipts := save.receipts.collect()) is None:
            (self._folder / save.partial).stat()  # It raises if the save has been given up.
            time.sleep(_POLL_SECONDS)
        if None in receipts:  # The rank that has failed raises its error.
            shutil.rmtree(self._folder / save.partial, ignore_errors=True)
            return
        files = {name: facts for receipt in receipts for name, facts in (receipt or {}).items()}
        facts = {"world_size": self._context.size, **save.best}
        checkpoints.complete(self._folder / save.partial, save.step, files, facts)
        checkpoints.prune(self._folder, self.keep, checkpoints.kept_steps(save.best))
