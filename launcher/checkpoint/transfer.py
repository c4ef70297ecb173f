"""Checkpoint files between rank 0 and the nodes that cannot see its run folder.

Those ranks send their files to rank 0 when they save, and get a copy of a checkpoint when they load. So the run folder
is always complete, and a node that is lost takes nothing with it. Training goes on during a save, so the files have a
gloo group of their own.
"""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import Any

import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.errors import TrainingError
from launcher.runs import checkpoints
from launcher.runs.folder import CHECKPOINTS, is_node_folder, sync, writing
from launcher.runs.ownership import FolderToken

_CHUNK_BYTES = 1 << 22

Chunk = tuple[str, bytes]  # a file's name, and its next bytes


class FileTransfer:
    """One rank's end. `is_remote` if it has only its node's own folder. There, local rank 0 `keeps_copies`.

    All ranks must make the same calls. A rank that fails still does its part of a call, so that no other waits for it.
    """

    def __init__(self, context: Context, token: FolderToken, is_remote: bool) -> None:
        self._rank, self._token, self.is_remote = context.rank, token, is_remote
        self.keeps_copies = is_remote and os.environ["LOCAL_RANK"] == "0"
        ranks = context.gather((is_remote, self.keeps_copies))
        self._remote_ranks = [rank for rank, (remote, _) in enumerate(ranks) if remote]
        self._keepers = [rank for rank, (_, keeps) in enumerate(ranks) if keeps]
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=context.timeout))

    @classmethod
    def if_needed(cls, context: Context, token: FolderToken) -> "FileTransfer | None":
        """None if all ranks see the run folder."""
        is_remote = context.rank > 0 and is_node_folder(token.locate())
        return cls(context, token, is_remote) if any(context.gather(is_remote)) else None

    def close(self) -> None:
        with suppress(TrainingError):
            self.drop_copies()

    def drop_copies(self) -> None:
        if self.keeps_copies:
            shutil.rmtree(self._path(), ignore_errors=True)

    def move_to_rank_0(self, folder: str, names: list[str]) -> None:
        """Moves a remote rank's files into rank 0's folder of the same name. Rank 0 returns once all are on disk."""
        if self.is_remote:
            self._send(0, folder, names)
            for name in names:
                self._path(folder, name).unlink()
        elif self._rank == 0:
            try:
                with self._receiving(self._remote_ranks) as chunks:
                    _write(chunks, self._path(folder))
            except TrainingError as error:
                raise TrainingError(f"On the node of rank 0: {error}") from None

    def wait_for_rank_0(self) -> None:
        """A remote rank cannot see the checkpoint's folder, so this tells it when rank 0 is done with a save."""
        for rank in self._remote_ranks if self._rank == 0 else ():
            self._send(rank, "", [])
        if self.is_remote:
            list(self._chunks_from([0]))

    def fetch(self, checkpoint: str) -> None:
        """Copies rank 0's checkpoint to each remote node."""
        for rank in self._keepers if self._rank == 0 else ():
            self._send(rank, checkpoint)
        if self.keeps_copies:
            with self._receiving([0]) as chunks, writing(copy := self._path(checkpoint)):
                shutil.rmtree(copy, ignore_errors=True)
                copy.mkdir(parents=True)
                _write(chunks, copy)
            if damage := checkpoints.find_damage(copy):
                raise TrainingError(
                    f"The copy of the checkpoint in {copy} on {socket.gethostname()} is damaged: {damage}."
                )

    def _path(self, *names: str) -> Path:
        return self._token.locate().joinpath(CHECKPOINTS, *names)

    def _send(self, rank: int, folder: str, names: list[str] | None = None) -> None:
        """Without `names`, it sends all files of the folder."""
        try:
            if names is None:
                names = [path.name for path in self._path(folder).iterdir() if path.is_file()]
            for name in names:
                with self._path(folder, name).open("rb") as file:
                    while data := file.read(_CHUNK_BYTES):
                        dist.send_object_list([(name, data)], rank, self._group)
        finally:
            dist.send_object_list([None], rank, self._group)

    def _chunks_from(self, ranks: list[int]) -> Iterator[Chunk]:
        box: list[Any] = [None]
        for rank in ranks:
            while True:
                dist.recv_object_list(box, rank, self._group)
                if box[0] is None:
                    break
                yield box[0]

    @contextmanager
    def _receiving(self, ranks: list[int]) -> Iterator[Iterator[Chunk]]:
        """What these ranks send. After an error, the rest is received and dropped."""
        chunks = self._chunks_from(ranks)
        try:
            yield chunks
        finally:
            for _ in chunks:
                pass


def _write(chunks: Iterator[Chunk], folder: Path) -> None:
    for name, of_file in groupby(chunks, lambda chunk: chunk[0]):
        with writing(folder / name):
            with (folder / name).open("wb") as file:
                file.writelines(data for _, data in of_file)
            sync(folder / name)
