"""A checkpoint that has been opened for loading. Nothing is read until it is used, and then only this rank's part."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from launcher.checkpoint.serialization import LARGE_STATE, StateReader
from launcher.checkpoint.shards import sharded_tensors
from launcher.checkpoint.tensor_file import TensorFile
from launcher.checkpoint.upgrade import upgrade_entry
from launcher.checkpoint.weights import SavedWeights, open_checkpoint_weights
from launcher.distributed.context import Context
from launcher.runs.checkpoints import state_name
from launcher.runs.folder import MANIFEST, read_json


class LoadedCheckpoint:
    """One rank's view of a checkpoint of any format.

    `ranks` has the nested state of every rank that saved. `own` is this rank's entry, or rank 0's if the number of
    ranks has changed. Tensors in `LARGE_STATE` come as a `SavedTensor`, so that the engine can read a part of each.
    """

    def __init__(self, path: Path, context: Context) -> None:
        manifest = read_json(path / MANIFEST)
        size = manifest["world_size"]
        files = [TensorFile(path / state_name(rank)) for rank in range(size)]
        sharded = sharded_tensors(files)
        self.path, self.step = path, int(manifest["step"])
        self._readers = [StateReader(file, context.device, sharded, LARGE_STATE) for file in files]
        self.ranks: list[Mapping[str, Any]] = [_RankEntries(reader) for reader in self._readers]
        self.own = self.ranks[context.rank if size == context.size else 0]

    def weights(self) -> SavedWeights:
        """The whole `state_dict`, with a `SavedTensor` for each weight."""
        saved = open_checkpoint_weights(self.path)
        return SavedWeights(saved.state | self.ranks[0]["model"], saved.left_out)

    def shard_like(self, weight: torch.Tensor | None) -> None:
        """From now on, tensors that were DTensors come sharded as this one is. With None they come whole."""
        for reader in self._readers:
            reader.sharded_example = weight


class _RankEntries(Mapping[str, Any]):
    """The top level of a rank's nested state. An entry is read when it is first used."""

    def __init__(self, reader: StateReader) -> None:
        self._reader = reader
        self._nodes = dict(reader.tree["dict"])
        self._values: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            self._values[key] = upgrade_entry(key, self._reader.build(self._nodes[key], f".{key}"))
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)
