"""Tensors that are saved in shards, and are read in any other layout.

Each rank stores its shard of a DTensor in its own file, and the file's metadata says where the shard lies in the whole
tensor. `torch.distributed.checkpoint` plans which stored shards a reader needs. Importing it takes time, so that
happens only for a DTensor, or when the layout has changed.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from launcher.checkpoint.tensor_file import TensorFile, Tensors
from launcher.errors import refusal
from launcher.structure import is_dtensor
from launcher.torch_private import shard_offsets

_SHARDS = "shards"


def local_part(tensor: Any) -> tuple[torch.Tensor, Sequence[int]]:
    """A view of the values that this rank holds, and the offsets at which they lie in the whole tensor."""
    tensor = tensor.detach()
    return (tensor.to_local(), shard_offsets(tensor)) if is_dtensor(tensor) else (tensor, [0] * tensor.dim())


def is_first_replica(tensor: Any) -> bool:
    """Whether this rank is the first of those that hold the same shard of a DTensor."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(placement.is_replicate() and index for placement, index in places)


def shards_to_store(tensors: Tensors, with_plain: bool = True) -> tuple[Tensors, dict[str, str]]:
    """What this rank's file holds of `tensors`, and the metadata that says where its shards lie.

    A shard that several ranks have is stored by the first of them. Without `with_plain`, only shards are stored.
    """
    stored: Tensors = {}
    places = {}
    for name, tensor in tensors.items():
        if not is_dtensor(tensor):
            stored |= {name: tensor} if with_plain else {}
        elif is_first_replica(tensor := _summed(tensor)):
            stored[name], offsets = local_part(tensor)
            places[name] = {"shape": list(tensor.shape), "offsets": list(offsets)}
    return stored, {_SHARDS: json.dumps(places)} if places else {}


def _summed(tensor: Any) -> Any:
    """A DTensor that is still a partial sum, as some optimizers' statistics are, with that sum done."""
    from torch.distributed.tensor import Replicate

    placements = tuple(Replicate() if each.is_partial() else each for each in tensor.placements)
    return tensor if placements == tuple(tensor.placements) else tensor.redistribute(placements=placements)


@dataclass(frozen=True)
class StoredShard:
    """The tensor `name` in `file`, which lies at `offsets` in a larger tensor."""

    file: TensorFile
    name: str
    offsets: tuple[int, ...]

    @property
    def shape(self) -> torch.Size:
        return self.file.shape(self.name)


@dataclass(frozen=True, eq=False)
class SavedTensor:
    """A tensor on disk that has not been read, in one shard or in many."""

    shape: torch.Size
    dtype: torch.dtype
    shards: list[StoredShard] = field(default_factory=list)

    @classmethod
    def whole(cls, file: TensorFile, name: str) -> "SavedTensor":
        shape = file.shape(name)
        return cls(shape, file.dtype(name), [StoredShard(file, name, (0,) * len(shape))])

    def read(self, device: torch.device | str = "cpu") -> torch.Tensor:
        return copy_saved(torch.empty(self.shape, dtype=self.dtype, device=device), self)

    def mapped(self) -> torch.Tensor:
        """The whole tensor, to be copied from. If one file has all of it, it takes no memory of its own."""
        first = self.shards[0]
        return first.file.mapped[first.name] if first.shape == self.shape else self.read()

    def read_into(self, target: torch.Tensor, offsets: Sequence[int]) -> None:
        """Fills `target` with the part that starts at `offsets`, and reads nothing else."""
        if not target.numel():
            return
        reads = self._plan(tuple(offsets), target.shape)
        if sum(math.prod(sizes) for *_, sizes in reads) != target.numel():
            first = self.shards[0]
            why = f"It has only some shards of {first.name}."
            raise refusal(f"{first.file.path} is not enough", why, "Give the checkpoint's folder, with all its files.")
        for shard, source_offsets, target_offsets, sizes in reads:
            shard.file.read_into(_box(target, target_offsets, sizes), shard.name, source_offsets)

    def _plan(self, offsets: tuple[int, ...], sizes: torch.Size) -> list[tuple[StoredShard, Any, Any, Any]]:
        """Each shard that has some of that part, with the offsets in the shard and in the part, and the sizes."""
        for shard in self.shards:
            if shard.shape == self.shape or (shard.offsets, shard.shape) == (offsets, sizes):
                inside = [wanted - start for wanted, start in zip(offsets, shard.offsets, strict=True)]
                return [(shard, inside, [0] * len(sizes), sizes)]

        from torch.distributed.checkpoint import ChunkStorageMetadata, TensorStorageMetadata
        from torch.distributed.checkpoint.metadata import TensorProperties
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        shards = {shard.offsets: shard for shard in self.shards if shard.shape.numel()}
        chunks = [ChunkStorageMetadata(torch.Size(start), shard.shape) for start, shard in shards.items()]
        saved = TensorStorageMetadata(TensorProperties(self.dtype), self.shape, chunks)
        items = create_read_items_for_chunk_list("", saved, [ChunkStorageMetadata(torch.Size(offsets), sizes)])
        return [
            (shards[tuple(i.storage_index.offset or ())], i.storage_offsets, i.dest_offsets, i.lengths) for i in items
        ]


def sharded_tensors(files: Iterable[TensorFile]) -> dict[str, SavedTensor]:
    """The tensors that were DTensors, each with its shards from all these files."""
    found: dict[str, SavedTensor] = {}
    for file in files:
        for name, place in file.table(_SHARDS).items():
            saved = found.setdefault(name, SavedTensor(torch.Size(place["shape"]), file.dtype(name)))
            saved.shards.append(StoredShard(file, name, tuple(place["offsets"])))
    return found


@torch.no_grad()
def copy_saved(target: torch.Tensor, source: SavedTensor | torch.Tensor) -> torch.Tensor:
    """`target.copy_(source)`, where `target` may be a DTensor, and only this rank's part of `source` is read."""
    if source.shape != target.shape:
        raise ValueError(f"A saved tensor has shape {tuple(source.shape)}, and now it has {tuple(target.shape)}")
    if isinstance(source, SavedTensor):
        source.read_into(*local_part(target))
    elif is_dtensor(target) and not is_dtensor(source):
        local, offsets = local_part(target)
        if local.numel():
            local.copy_(_box(source, offsets, local.shape))
    else:
        target.copy_(source)
    return target


def read_like(target: torch.Tensor, source: SavedTensor | torch.Tensor) -> torch.Tensor:
    """A new tensor with the values and dtype of `source`, and the sharding, device and memory format of `target`."""
    return copy_saved(torch.empty_like(target.detach(), dtype=source.dtype), source)


def read_onto_mesh(example: Any, source: SavedTensor | torch.Tensor, replicated: bool = False) -> torch.Tensor:
    """A DTensor with the values of `source`. It is sharded as `example` is, unless it is to be `replicated`."""
    from torch.distributed import tensor as dtensor

    whole = [dtensor.Replicate()] * example.device_mesh.ndim
    placements = whole if replicated or not source.shape else example.placements
    target = dtensor.empty(source.shape, dtype=source.dtype, device_mesh=example.device_mesh, placements=placements)
    return copy_saved(target, source)


def _box(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]
