"""Files that hold only a model's weights. They are written and read one tensor at a time."""

import json
import pickle
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from launcher.checkpoint.shards import SavedTensor, read_like, sharded_tensors
from launcher.checkpoint.tensor_file import TensorFile, Tensors, file_layout, write_tensors
from launcher.distributed.context import Context
from launcher.errors import Refusal, refusal
from launcher.runs import checkpoints
from launcher.runs.folder import MODEL, read_json, replacing
from launcher.structure import is_dtensor
from launcher.torch_private import own_buffers

_LEFT_OUT = "left_out"
_OLD_TORCH_FILE = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)  # how a file from before torch 1.6 begins
# What Hugging Face's folder has in place of model.safetensors.
_PUBLISHED = (f"{MODEL}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class SavedWeights:
    """A saved `state_dict`, whose tensors may be unread. `left_out` has the checksum of each weight that it lacks."""

    state: dict[str, Any]
    left_out: dict[str, str] = field(default_factory=dict)


def plain_name(name: str) -> str:
    """A weight's name without the parts that `torch.compile(module)` adds to it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def with_plain_names(state: dict[str, Any]) -> dict[str, Any]:
    return {plain_name(str(name)): value for name, value in state.items()}


def weights_metadata(left_out: dict[str, str]) -> dict[str, str]:
    return {"format": "pt"} | ({_LEFT_OUT: json.dumps(left_out)} if left_out else {})


def write_weights(path: Path, tensors: Tensors, context: Context, metadata: dict[str, str] | None = None) -> str:
    """Rank 0 writes or replaces a safetensors file in one atomic operation. Returns its SHA-256.

    All ranks must call it. DTensors are gathered one at a time, so no rank holds the whole model. 16-bit floats
    are written in fp32.
    """
    tensors = with_plain_names(tensors)
    remaining = dict.fromkeys(file_layout(tensors, in_fp32=True))

    def fetch(name: str) -> torch.Tensor:
        del remaining[name]
        tensor: Any = tensors[name]
        if not is_dtensor(tensor):
            return tensor
        with context.collective:
            return tensor.detach().full_tensor()

    def fetch_remaining() -> None:
        for name in list(remaining):
            fetch(name)

    def write() -> str:
        with replacing(path) as partial:
            try:
                write_tensors(partial, tensors, metadata or weights_metadata({}), True, fetch)
            except OSError:
                fetch_remaining()  # The other ranks go on gathering, and hear of the error afterwards.
                raise
        return checkpoints.describe_file(path)["sha256"]

    if context.rank:
        fetch_remaining()
    return context.run_on_rank_0(write)


def load_into(
    model: torch.nn.Module, state: dict[str, Any], source: Path, resizable: Collection[str] = ()
) -> dict[str, Any]:
    """`load_state_dict`, whichever modules are or were compiled. Returns what it has loaded, by the model's own names.

    Of a weight that is a DTensor, only this rank's shard is read. A buffer takes its saved shape if it is None, empty,
    or named in `resizable`. Raises a refusal that names `source` if the weights do not fit.
    """
    _resize_buffers(model, with_plain_names(state), resizable)
    own = model.state_dict(keep_vars=True)
    own_names = {plain_name(name): name for name in own}
    state = {own_names.get(plain_name(str(name)), name): value for name, value in state.items()}
    state = {name: _read_for(own.get(name), value) for name, value in state.items()}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        why = " ".join(str(error).partition("\n")[2].split())[:600]
        fix = "Build the model as it was when they were saved."
        raise refusal(f"the weights in {source} do not fit the model", why, fix) from None
    return state


def _read_for(weight: Any, saved: Any) -> Any:
    if is_dtensor(weight) and isinstance(saved, SavedTensor | torch.Tensor) and saved.shape == weight.shape:
        return saved if is_dtensor(saved) else read_like(weight, saved)
    return saved.mapped() if isinstance(saved, SavedTensor) else saved


def _resize_buffers(model: torch.nn.Module, state: dict[str, Any], resizable: Collection[str]) -> None:
    device = next((parameter.device for parameter in model.parameters()), None)
    for prefix, module in model.named_modules():
        for name, buffer in own_buffers(module).items():
            key = plain_name(f"{prefix}.{name}".lstrip("."))
            if not isinstance(saved := state.get(key), SavedTensor | torch.Tensor):
                continue
            if buffer is None:
                like = saved.mapped() if isinstance(saved, SavedTensor) else saved
                setattr(module, name, torch.empty_like(like, device=device))
            elif buffer.shape != saved.shape and (buffer.numel() == 0 or key in resizable):
                setattr(module, name, buffer.new_empty(saved.shape))


def read_weights(path: Path) -> dict[str, Any]:
    """The whole weights in anything that `open_weights` opens."""
    return {name: _read_for(None, value) for name, value in open_weights(path).state.items()}


def open_weights(path: Path) -> SavedWeights:
    """The unread weights in a run's folder, a checkpoint, Hugging Face's folder, a safetensors file or a torch file."""
    file = path
    try:
        if path.is_dir():
            published = [path / name for name in _PUBLISHED if (path / name).is_file() and not (path / MODEL).exists()]
            file = published[0] if published else checkpoints.newest_weights(path, print)
        if file.is_dir():
            return open_checkpoint_weights(file)
        if file.name.endswith(".index.json"):
            state: Any = {}
            for name in _names_in_index(file):
                file = file.with_name(name)
                state |= _load_torch_file(file) or _open_files([file]).state
        elif (state := _load_torch_file(file)) is None:
            return _open_files([file])
    except Refusal:
        raise
    except (OSError, SafetensorError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or holds more than weights"
        why = f"{getattr(error, 'filename', None) or file}: {reason}."
        fix = "Give a run, a checkpoint, a safetensors file or a saved state_dict."
        raise refusal(f"init_from={path}", why, fix) from None
    if not isinstance(state, dict):
        raise refusal(f"init_from={path}", f"It holds a {type(state).__name__}.", "Save the model's state_dict().")
    return SavedWeights(state)


def _load_torch_file(file: Path) -> Any:
    """None if `torch.save` has not written the file."""
    with file.open("rb") as opened:
        start = opened.read(len(_OLD_TORCH_FILE))
    if start.startswith(b"PK\x03\x04"):
        return torch.load(file, "cpu", weights_only=True, mmap=True)
    try:
        return torch.load(file, "cpu", weights_only=True) if start == _OLD_TORCH_FILE else None
    except pickle.UnpicklingError:  # Newer versions of torch refuse all such files.
        why = f"It has the format from before torch 1.6, and torch {torch.__version__} cannot read it safely."
        fix = "If you trust it, read it with torch.load(file, weights_only=False), and save its state_dict again."
        raise refusal(f"init_from={file}", why, fix) from None


def open_checkpoint_weights(checkpoint: Path) -> SavedWeights:
    return _open_files(checkpoints.weight_files(checkpoint))


def _names_in_index(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or any(Path(str(name)).name != name for name in files.values()):
        raise ValueError
    return sorted(set(files.values()))


def _open_files(paths: Iterable[Path]) -> SavedWeights:
    files = [TensorFile(path) for path in paths]
    whole = {name: SavedTensor.whole(file, name) for file in files for name in file.names}
    left_out = {name: value for file in files for name, value in file.table(_LEFT_OUT).items()}
    return SavedWeights(whole | sharded_tensors(files), left_out)
