"""Saving and loading a replica. Training stalls only for a copy; a thread on each rank does the writing."""

import json
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from launcher.checkpoint.serialization import Staging, Tensors, encode, read_state, write_tensors
from launcher.data.loader import Loader
from launcher.distributed.context import Context
from launcher.errors import TrainingError
from launcher.runs import checkpoints
from launcher.runs.folder import CONFIG, MODEL, Record, read_json, sync, writing
from launcher.training.replica import Replica

_POLL_SECONDS = 0.002
# So small a model is written in a moment, and takes many steps in one: overlapping would only risk losing the save.
_TINY_BYTES = 1 << 16
_LARGE_BYTES = 1 << 25

Files = dict[str, tuple[Tensors, dict[str, str]]]


@dataclass(frozen=True)
class Saved:
    """A checkpoint as read by one rank. `own` is the state of the rank that this one takes over from."""

    path: Path
    step: int
    model: dict[str, Any]
    ranks: list[dict[str, Any]]
    own: dict[str, Any]

    def restore(self, replica: Replica, loader: Loader) -> None:
        loader.load_state_dict(self.own["loader"])
        replica.load(self.model, self.ranks, self.path)


class Checkpoints:
    """The checkpoints in one folder, which all ranks must be able to reach."""

    def __init__(self, folder: Path, context: Context, keep: int) -> None:
        self._folder, self._context, self.keep = folder, context, keep
        self._staging: dict[str, Staging] = defaultdict(Staging)
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self.latest_step: int | None = None

    def read_latest(self, tell: Callable[[str], None]) -> Saved | None:
        def choose() -> Path | None:
            checkpoints.remove_partial(self._folder)
            if path := checkpoints.latest_intact(self._folder, tell):
                checkpoints.set_aside_later(path)
            return path

        path = self._context.run_on_rank_0(choose)
        if path is None:
            return None
        manifest = read_json(path / checkpoints.MANIFEST)
        ranks = [read_state(path / _state_name(rank)) for rank in range(manifest["world_size"])]
        own = ranks[self._context.rank if len(ranks) == self._context.size else 0]
        self.latest_step = manifest["step"]
        return Saved(path, manifest["step"], load_file(path / MODEL) | ranks[0]["model"], ranks, own)

    def reserve(self, replica: Replica) -> None:
        """Readies the memory for a large model's first save. The optimizers have their state once they have stepped."""
        if sum(parameter.nbytes for parameter in replica.model.parameters()) > _LARGE_BYTES:
            for name, (tensors, _) in self._contents(replica, *replica.weights.state(), {}).items():
                self._staging[name].reserve(tensors)

    def _contents(self, replica: Replica, model: Tensors, others: Record, own: Record) -> Files:
        """This rank's files, with tensors that are not yet copied."""
        learners, name = replica.learners.items(), _state_name(self._context.rank)
        state = {"optimizers": {key: each.optimizer_state() for key, each in learners}, **own}
        if self._context.rank:
            return {name: encode(state)}
        state |= {"learners": {key: each.shared_state() for key, each in learners}, "model": others}
        return {name: encode(state), MODEL: (model, {"format": "pt"})}

    def save(
        self,
        replica: Replica,
        loader: Loader,
        extra: Callable[[], Record],
        best: int | None = None,
        config: str | None = None,
        records: Sequence[Path] = (),
    ) -> None:
        """Starts a save, unless this step is saved already. The files in `records` reach the disk before it does."""
        step, context = loader._position.steps, self._context
        if step == self.latest_step:
            return
        self.wait()
        model, others = replica.weights.state()
        replica.weights.compare_ranks(model, step)
        files = self._contents(replica, model, others, {"loader": loader.state_dict(), **extra()})
        copies = {name: (self._staging[name].copy(tensors), metadata) for name, (tensors, metadata) in files.items()}
        partial = context.run_on_rank_0(lambda: self._begin(step))
        self.latest_step = step

        def write() -> None:
            try:
                with writing(self._folder / f"step-{step}"):
                    self._write(partial, copies)
                    if context.rank == 0:
                        self._complete(partial, step, best, config, records)
            except BaseException as error:
                # Whoever fails first removes the folder, and the others then fail for want of it.
                if partial.exists() or (self._folder / f"step-{step}").exists():
                    self._error = error
                    shutil.rmtree(partial, ignore_errors=True)

        self._thread = threading.Thread(target=write, name="checkpoint", daemon=True)
        self._thread.start()
        if sum(tensor.nbytes for tensor in model.values()) < _TINY_BYTES:
            self.wait()

    def check(self) -> None:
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
            for error in self._context.gather(self._error):
                if error is not None:
                    raise error
            if not self._context.run_on_rank_0((self._folder / f"step-{self.latest_step}").is_dir):
                raise TrainingError(f"Cannot write {self._folder}/step-{self.latest_step}: its folder was removed.")

    def _begin(self, step: int) -> Path:
        if later := [path for saved, path in checkpoints.list_checkpoints(self._folder).items() if saved >= step]:
            raise TrainingError(f"Cannot save step {step}: {later[0]} is another run's. Load it, or save elsewhere.")
        partial = self._folder / checkpoints.partial_name(step)
        with writing(self._folder / f"step-{step}"):
            partial.mkdir(parents=True)
        return partial

    def _write(self, partial: Path, files: Files) -> None:
        for name, (tensors, metadata) in files.items():
            write_tensors(partial / name, tensors, metadata)
            sync(partial / name)
        # Collectives belong to the training thread, so the writers report through the disk.
        receipt = partial / f"{self._context.rank}.new"
        receipt.write_text(json.dumps({name: checkpoints.describe_file(partial / name) for name in files}))
        receipt.rename(receipt.with_suffix(".receipt"))

    def _complete(
        self, partial: Path, step: int, best: int | None, config: str | None, records: Sequence[Path]
    ) -> None:
        files = {}
        if config is not None:
            (partial / CONFIG).write_text(config, encoding="utf-8")
            files[CONFIG] = checkpoints.describe_file(partial / CONFIG)
        for path in (*records, *(partial / name for name in files)):
            sync(path)
        # Listing the folder, unlike looking for a name, is not answered from a network client's cache of misses.
        while len(receipts := [path for path in partial.iterdir() if path.suffix == ".receipt"]) < self._context.size:
            time.sleep(_POLL_SECONDS)
        for receipt in sorted(receipts):
            files |= json.loads(receipt.read_text())
            receipt.unlink()
        checkpoints.complete(partial, step, files, {"world_size": self._context.size, "best_step": best})
        checkpoints.prune(self._folder, self.keep, best)


def _state_name(rank: int) -> str:
    return f"state-{rank}.safetensors"
