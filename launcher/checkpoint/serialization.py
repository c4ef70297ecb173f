"""Nested state as one safetensors file. The tensors are numbered, and JSON in the metadata gives the nesting.

The metadata also lists the tensors that were on a GPU. Nothing is pickled, so opening a checkpoint cannot run code.
"""

import collections
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from launcher.errors import TrainingError

Tensors = dict[str, torch.Tensor]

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
            name = str(len(tensors))
            tensors[name] = value.detach()
            if value.device.type != "cpu" and not (read_on_cpu and read_on_cpu.match(path)):
                on_gpu.append(name)
            return {"tensor": name}
        if isinstance(value, Path | torch.dtype):
            return {"path" if isinstance(value, Path) else "dtype": str(value)}
        for tag, kind in _MAPPINGS.items():
            if isinstance(value, kind):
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
    return tensors, {"tree": tree} | ({"on_gpu": json.dumps(on_gpu)} if on_gpu else {})


def read_state(path: Path, device: torch.device | str = "cpu") -> Any:
    """The saved state. Tensors that were on a GPU are put on `device`, and the others on the CPU."""
    with safe_open(path, "pt") as file:
        on_gpu = set(json.loads(file.metadata().get("on_gpu", "[]")))

        def build(node: Any) -> Any:
            if not isinstance(node, dict):
                return [build(item) for item in node] if isinstance(node, list) else node
            ((tag, body),) = node.items()
            body = build(body)
            match tag:
                case "tensor":
                    # Copy it, because safetensors maps the file, and old checkpoints are deleted.
                    return file.get_tensor(body).to(device if body in on_gpu else "cpu", copy=True)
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
            return _MAPPINGS[tag](dict(body)) if tag in _MAPPINGS else _SEQUENCES[tag](body)

        return build(json.loads(file.metadata()["tree"]))


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """Writes a safetensors file. A failure is an OSError, as for any other file."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    # safetensors writes through a temporary file that only its owner may read. Restore the usual permissions.
    path.chmod(mode)
