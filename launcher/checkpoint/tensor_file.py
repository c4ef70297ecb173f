"""Safetensors files, written one tensor at a time and read in parts.

The safetensors library writes only tensors that are all in memory at once, and it reads by mapping the whole file,
which counts as the memory of the process. The files written here have the same bytes as the library's.
"""

import ctypes
import json
import math
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from launcher.errors import TrainingError
from launcher.precision.casting import LOW_DTYPES

Tensors = dict[str, torch.Tensor]

# In the order in which the library lays tensors out, so that each is aligned to the size of its elements.
_DTYPES = {
    **{"U64": torch.uint64, "I64": torch.int64, "F64": torch.float64, "C64": torch.complex64, "F32": torch.float32},
    **{"U32": torch.uint32, "I32": torch.int32, "BF16": torch.bfloat16, "F16": torch.float16, "U16": torch.uint16},
    **{"I16": torch.int16, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "F8_E4M3FNUZ": torch.float8_e4m3fnuz},
    **{"F8_E8M0": torch.float8_e8m0fnu, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"I8": torch.int8, "U8": torch.uint8, "F4": torch.float4_e2m1fn_x2, "BOOL": torch.bool},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_DTYPE_ORDER = {dtype: place for place, dtype in enumerate(_DTYPE_NAMES)}
_BLOCK_BYTES = 1 << 24  # the size of the copies that are made on the way between a file and a tensor


def file_layout(tensors: Tensors, in_fp32: bool = False) -> dict[str, torch.dtype]:
    """The dtype that each tensor has in a file, in the order in which `write_tensors` writes them."""
    dtypes = {name: torch.float32 if in_fp32 and t.dtype in LOW_DTYPES else t.dtype for name, t in tensors.items()}
    for name, dtype in dtypes.items():
        if dtype not in _DTYPE_NAMES:
            raise TrainingError(f"Cannot save {name}: a safetensors file cannot hold a tensor of {dtype}.")
    return dict(sorted(dtypes.items(), key=lambda item: (_DTYPE_ORDER[item[1]], item[0])))


def write_tensors(
    path: Path,
    tensors: Tensors,
    metadata: dict[str, str],
    in_fp32: bool = False,
    fetch: Callable[[str], torch.Tensor] | None = None,
) -> None:
    """Writes a safetensors file. With `in_fp32`, 16-bit floats are converted on the way.

    If `fetch` is given, it gives the values of each name, once and in the order of `file_layout`.
    """
    layout, size = file_layout(tensors, in_fp32), 0
    header: dict[str, Any] = {"__metadata__": metadata}
    for name, dtype in layout.items():
        shape = list(tensors[name].shape)
        start, size = size, size + math.prod(shape) * dtype.itemsize
        if dtype is torch.float4_e2m1fn_x2:
            shape[-1] *= 2  # The file counts the values, and torch counts pairs of them.
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, dtype in layout.items():
            for block in _blocks(torch.atleast_1d((fetch(name) if fetch else tensors[name]).detach())):
                plain = block if _is_plain(block, dtype) else _empty(block.shape, dtype).copy_(block)
                file.write(_memory_of(plain))


class TensorFile:
    """A safetensors file of which only the header has been read. Raises `SafetensorError` if that is damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file, safe_open(path, "np"):  # The library checks the header against the file.
            self._version, length = _version_of(file), int.from_bytes(file.read(8), "little")
            self._entries: dict[str, Any] = json.loads(file.read(length))
        self._data_start = 8 + length
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}
        self.names = list(self._entries)
        if unknown := {entry["dtype"] for entry in self._entries.values()} - _DTYPES.keys():
            raise SafetensorError(f"torch has no dtype for {unknown.pop()}")

    def table(self, key: str) -> dict[str, Any]:
        """The JSON object under `key` in the metadata. Empty if it has none: other tools may use the same key."""
        text = self.metadata.get(key, "")
        return json.loads(text) if text.startswith("{") else {}

    def dtype(self, name: str) -> torch.dtype:
        return _DTYPES[self._entries[name]["dtype"]]

    def shape(self, name: str) -> torch.Size:
        shape = self._entries[name]["shape"]
        return torch.Size([*shape[:-1], shape[-1] // 2] if self.dtype(name) is torch.float4_e2m1fn_x2 else shape)

    @cached_property
    def mapped(self) -> Tensors:
        """All tensors as views of the file, whose memory the ranks of a node share."""
        return load_file(self.path)

    def read_into(self, target: torch.Tensor, name: str, offsets: Sequence[int]) -> None:
        """Fills `target` with the part of a tensor that starts at `offsets`. Only the rows of that part are read."""
        target, offsets = torch.atleast_1d(target), offsets or [0]
        dtype, row_shape = self.dtype(name), self.shape(name)[1:]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        columns = [slice(start, start + size) for start, size in zip(offsets[1:], target.shape[1:], strict=True)]
        with self.path.open("rb", buffering=0) as file:
            if _version_of(file) != self._version:
                raise TrainingError(f"{self.path} was replaced while it was being read. Is its run still training?")
            file.seek(self._data_start + self._entries[name]["data_offsets"][0] + offsets[0] * row_bytes)
            for block in _blocks(target, row_bytes):
                is_direct = _is_plain(block, dtype) and block.shape[1:] == row_shape
                rows = block if is_direct else _empty((len(block), *row_shape), dtype)
                memory = _memory_of(rows)
                while memory and (done := file.readinto(memory)):
                    memory = memory[done:]
                if memory:
                    raise TrainingError(f"{self.path} has become shorter while it was being read.")
                if not is_direct:
                    block.copy_(rows[(slice(None), *columns)])


def _version_of(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_mtime_ns


def _blocks(tensor: torch.Tensor, row_bytes: int | None = None) -> Sequence[torch.Tensor]:
    """Views of some rows each."""
    if not tensor.numel():
        return []
    rows = max(1, _BLOCK_BYTES // (row_bytes or tensor.nbytes // len(tensor)))
    return tensor.split(rows) if len(tensor) > rows else [tensor]


def _empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _is_plain(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether the tensor's memory has the bytes that a file has for it in this dtype."""
    is_ordinary = type(tensor) is torch.Tensor and not (tensor.is_conj() or tensor.is_neg())
    return is_ordinary and tensor.dtype is dtype and tensor.device.type == "cpu" and tensor.is_contiguous()


def _memory_of(tensor: torch.Tensor) -> memoryview:
    # After `tensor.numpy()`, torch would refuse to resize the tensor, which may be a buffer of the model.
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
