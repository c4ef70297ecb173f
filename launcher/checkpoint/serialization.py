"""Nested state as one safetensors file. The tensors are numbered, and JSON in the metadata gives the nesting.

The metadata also lists the tensors that were on a GPU. Nothing is pickled, so opening a checkpoint cannot run code.
A DTensor is named for its place in the nesting, which is how its shards in the files of all ranks are found.
"""

import collections
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from launcher.checkpoint.shards import SavedTensor, read_onto_mesh, sharded_tensors, shards_to_store
from launcher.checkpoint.tensor_file import TensorFile, Tensors
from launcher.errors import TrainingError
from launcher.structure import is_dtensor

# The places in a rank's state whose tensors the engine reads itself, each straight into its place in this layout.
LARGE_STATE = re.compile(r"\.optimizers\.|\.learners\..*?\.(ema\[|loose_weights\.)")

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}


def encode(state: Any, read_on_cpu: re.Pattern[str] | None = None) -> tuple[Tensors, dict[str, str]]:
    """The tensors in `state`, not yet copied, and the metadata from which `read_state` rebuilds it.

    A tensor whose path, such as ".a.b[0]", starts with `read_on_cpu` is not marked as coming from a GPU.
    """
    tensors: Tensors = {}
    on_gpu: list[str] = []

    def walk(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUM":
            array = np.asarray(value)
            return {"array": [walk(array.tobytes(), path), array.dtype.str, array.shape, np.isscalar(value)]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": walk(torch.from_numpy(np.frombuffer(value, np.uint8).copy()), path)}
        if isinstance(value, torch.Tensor):
            if value.is_sparse:
                return {"sparse": [walk(value.to_dense(), path), value.sparse_dim()]}
            if value.is_complex():
                return {"complex": walk(torch.view_as_real(value.resolve_conj()), path)}
            kind, name = ("sharded", path) if is_dtensor(value) else ("tensor", str(len(tensors)))
            while name in tensors:  # The keys 1 and "1" give the same path.
                name += "'"
            tensors[name] = value.detach()
            if value.device.type != "cpu" and not (read_on_cpu and read_on_cpu.match(path)):
                on_gpu.append(name)
            return {kind: name}
        if isinstance(value, Path | torch.dtype):
            return {"path" if isinstance(value, Path) else "dtype": str(value)}
        for tag, mapping in _MAPPINGS.items():
            if isinstance(value, mapping):
                return {tag: [[walk(key, path), walk(item, f"{path}.{key}")] for key, item in value.items()]}
        if isinstance(value, list | collections.deque | tuple | set | frozenset):
            items = [walk(item, f"{path}[{index}]") for index, item in enumerate(value)]
            if isinstance(value, collections.deque):
                return {"deque": [items, value.maxlen]}
            return next(({tag: items} for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), items)
        raise TrainingError(
            f"A checkpoint cannot hold {path.lstrip('.')}, which is a {type(value).__name__}, because checkpoints "
            "do not use pickle.\n"
            "  Make state_dict() return only tensors, arrays, numbers, strings, and lists and dicts of them."
        )

    tree = json.dumps(walk(state, ""))
    stored, shards = shards_to_store(tensors)
    return stored, {"tree": tree} | shards | ({"on_gpu": json.dumps(on_gpu)} if on_gpu else {})


class StateReader:
    """Rebuilds the state in one file. Tensors that were on a GPU are put on `device`, and the others on the CPU.

    `sharded` has the DTensors of all ranks' files. A tensor whose path starts with `unread` stays a `SavedTensor`.
    """

    def __init__(
        self,
        file: TensorFile,
        device: torch.device | str,
        sharded: dict[str, SavedTensor],
        unread: re.Pattern[str] | None = None,
    ) -> None:
        self._file, self._device, self._sharded, self._unread = file, device, sharded, unread
        self._on_gpu = set(json.loads(file.metadata.get("on_gpu", "[]")))
        self.tree = json.loads(file.metadata["tree"])
        self.sharded_example: torch.Tensor | None = None  # DTensors come back sharded as it is, or whole without it

    def build(self, node: Any, path: str | None) -> Any:
        """The value of a node of the tree. With None as its `path`, all its tensors are read."""
        if isinstance(node, list):
            return [self.build(item, path and f"{path}[{index}]") for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag in ("tensor", "sharded"):
            return self._tensor(body, tag == "sharded", path)
        if tag in _MAPPINGS:
            items = ((self.build(key, None), item) for key, item in body)
            return _MAPPINGS[tag]({key: self.build(item, path and f"{path}.{key}") for key, item in items})
        body = self.build(body, None)
        match tag:
            case "bytes":
                return body.numpy().tobytes()
            case "array":
                array = np.frombuffer(body[0], body[1]).reshape(body[2]).copy()
                return array[()] if body[3] else array
            case "sparse":
                return body[0].to_sparse(body[1])
            case "complex":
                return torch.view_as_complex(body)
            case "path":
                return Path(body)
            case "dtype":
                return getattr(torch, body.removeprefix("torch."))
            case "deque":
                return collections.deque(*body)
        return _SEQUENCES[tag](body)

    def _tensor(self, name: str, is_sharded: bool, path: str | None) -> SavedTensor | torch.Tensor:
        saved = self._sharded[name] if is_sharded else SavedTensor.whole(self._file, name)
        if path and self._unread and self._unread.match(path):
            return saved
        if is_sharded and self.sharded_example is not None:
            return read_onto_mesh(self.sharded_example, saved)
        return saved.read(self._device if name in self._on_gpu else "cpu")


def read_state(path: Path, device: torch.device | str = "cpu") -> Any:
    """All the state in one rank's file. DTensors come whole, from the state files beside it."""
    files = map(TensorFile, sorted(path.parent.glob("state-*.safetensors")))
    reader = StateReader(TensorFile(path), device, sharded_tensors(files))
    return reader.build(reader.tree, None)


def read_nested(value: Any) -> Any:
    """`value` with each `SavedTensor` in its lists and dicts read, whole and onto the CPU."""
    if isinstance(value, dict):
        return type(value)({key: read_nested(item) for key, item in value.items()})
    if isinstance(value, list):
        return [read_nested(item) for item in value]
    return value.read() if isinstance(value, SavedTensor) else value
