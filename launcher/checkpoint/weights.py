"""Files that hold only a model's weights."""

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from launcher.checkpoint.serialization import Tensors, read_state, write_tensors
from launcher.errors import refusal
from launcher.runs.checkpoints import describe_file, find_damage, is_checkpoint, list_checkpoints, newest_weights
from launcher.runs.folder import CHECKPOINTS, MODEL, replacing
from launcher.torch_private import own_buffers


def plain_name(name: str) -> str:
    """A weight's name without the parts that `torch.compile(module)` adds to it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def with_plain_names(state: dict[str, Any]) -> dict[str, Any]:
    return {plain_name(str(name)): value for name, value in state.items()}


def write_weights(path: Path, tensors: Tensors) -> str:
    """Writes or replaces a safetensors file in one atomic operation. Returns its SHA-256."""
    copies = {name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()}
    with replacing(path) as partial:
        write_tensors(partial, with_plain_names(copies), {"format": "pt"})
    return describe_file(path)["sha256"]


def load_into(
    model: torch.nn.Module, state: dict[str, Any], source: Path, resizable: Collection[str] = ()
) -> dict[str, Any]:
    """`load_state_dict`, whichever modules are or were compiled. Returns `state` with the model's own names.

    A buffer takes its saved shape if it is None, empty, or named in `resizable`. Raises a refusal that names `source`
    if the weights do not fit.
    """
    _resize_buffers(model, with_plain_names(state), resizable)
    own_names = {plain_name(name): name for name in model.state_dict(keep_vars=True)}
    state = {own_names.get(plain_name(str(name)), name): value for name, value in state.items()}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        why = " ".join(str(error).partition("\n")[2].split())[:600]
        fix = "Build the model as it was when they were saved."
        raise refusal(f"the weights in {source} do not fit the model", why, fix) from None
    return state


def _resize_buffers(model: torch.nn.Module, state: dict[str, Any], resizable: Collection[str]) -> None:
    device = next((parameter.device for parameter in model.parameters()), None)
    for prefix, module in model.named_modules():
        for name, buffer in own_buffers(module).items():
            key = plain_name(f"{prefix}.{name}".lstrip("."))
            if not isinstance(saved := state.get(key), torch.Tensor):
                continue
            if buffer is None:
                setattr(module, name, torch.empty_like(saved, device=device))
            elif buffer.shape != saved.shape and (buffer.numel() == 0 or key in resizable):
                setattr(module, name, buffer.new_empty(saved.shape))


def load_initial_weights(model: torch.nn.Module, path: Path) -> None:
    """Loads what `init_from` names."""
    state = read_weights(path)
    missing = with_plain_names(model.state_dict(keep_vars=True)).keys() - with_plain_names(state).keys()
    if missing and (path.is_dir() or path.name == MODEL):
        # What safetensors cannot hold, such as a module's extra state, is only in the checkpoint.
        folder = path if path.is_dir() else path.parent
        saved = list_checkpoints(folder / CHECKPOINTS)
        if is_checkpoint(checkpoint := saved[max(saved)] if saved else folder) and not find_damage(checkpoint):
            state |= read_state(checkpoint / "state-0.safetensors")["model"]
    load_into(model, state, path)


def read_weights(path: Path) -> dict[str, Any]:
    """The weights in a run's or checkpoint's folder, a safetensors file, or a `state_dict` from `torch.save`."""
    file = path
    try:
        file = newest_weights(path, print) if path.is_dir() else path
        with file.open("rb") as opened:
            zipped = opened.read(4) == b"PK\x03\x04"
        state = torch.load(file, "cpu", weights_only=True) if zipped else load_file(file)
    except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        why = f"{file}: {getattr(error, 'strerror', None) or 'it is damaged, or holds more than weights'}."
        fix = "Give a run, a checkpoint, a safetensors file or a saved state_dict."
        raise refusal(f"init_from={path}", why, fix) from None
    if not isinstance(state, dict):
        raise refusal(f"init_from={path}", f"It holds a {type(state).__name__}.", "Save the model's state_dict().")
    return state
