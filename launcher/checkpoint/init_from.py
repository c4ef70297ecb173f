"""`init_from`: giving a new model the weights from a file or a folder."""

from pathlib import Path
from typing import Any

import torch

from launcher.checkpoint.frozen import left_out_weights
from launcher.checkpoint.published import is_of_transformers, load_part, pretrained_parts, published_config
from launcher.checkpoint.serialization import StateReader
from launcher.checkpoint.tensor_file import TensorFile
from launcher.checkpoint.weights import load_into, open_weights, with_plain_names
from launcher.config.yaml_file import read_yaml
from launcher.distributed.context import Context
from launcher.errors import first_names
from launcher.model.adapters import names_without_adapters
from launcher.runs import checkpoints
from launcher.runs.folder import BEST, CHECKPOINTS, CONFIG, METRICS, MODEL


def load_initial_weights(model: torch.nn.Module, path: Path, context: Context) -> list[str]:
    """Returns the names of the tensors that stay new, such as an adapter's. All ranks must call it.

    Of a weight that is a DTensor, each rank reads only its own shard.
    """
    saved = open_weights(path)
    own = with_plain_names(model.state_dict(keep_vars=True))
    state = with_plain_names(saved.state) | left_out_weights(saved.left_out, own, path, context)
    # Hugging Face's files have a tied weight under only one of its names.
    by_id = {id(own[name]): value for name, value in state.items() if isinstance(own.get(name), torch.Tensor)}
    state = {name: by_id[id(value)] for name, value in own.items() if id(value) in by_id} | state
    if own.keys() - state.keys() and (path.is_dir() or path.name == MODEL):
        state |= _other_state(path if path.is_dir() else path.parent)
    # Published weights may need a conversion even where the names are the model's.
    is_published = is_of_transformers(model) and published_config(path)
    if (is_published or own.keys() - state.keys()) and (parts := pretrained_parts(model)):
        return _load_parts(model, parts, with_plain_names(saved.state), path, context)
    load_into(model, state, path)
    context.note(f"init_from: the model starts from {_describe(path)}.")
    return []


def _load_parts(
    model: torch.nn.Module, parts: list[torch.nn.Module], state: dict[str, Any], path: Path, context: Context
) -> list[str]:
    results = [load_part(part, state, path) for part in parts]
    filled = {id(tensor) for tensors, _ in results for tensor in tensors}
    new = [name for name, value in model.state_dict(keep_vars=True).items() if id(value) not in filled]
    unused = [name for name in results[0][1] if all(name in names for _, names in results)]
    without_adapters = names_without_adapters(model)
    named = [name for name in new if name in without_adapters]
    context.note(
        f"init_from: the model starts from {_describe(path)}."
        + " The adapter is new." * (len(named) < len(new))
        + (f" These are not there, and start as new: {first_names(named, 3)}." if named else "")
        + (f" These are not used: {first_names(unused, 3)}." if unused else "")
    )
    return new


def _describe(path: Path) -> str:
    """Which weights `path` stands for. A run with an EMA has two sets."""
    file = (
        checkpoints.newest_weights(path, lambda _: None)
        if (path / CHECKPOINTS).is_dir() or (path / MODEL).is_file()
        else path
    )
    folder = file if file.is_dir() else file.parent
    in_checkpoint = checkpoints.is_checkpoint(folder)
    run = folder.parent.parent if in_checkpoint else folder
    is_of_run = (in_checkpoint or file.name in (MODEL, BEST)) and (run / CONFIG).is_file() and (run / METRICS).is_file()
    if not is_of_run or not (read_yaml(run / CONFIG).get("ema") or {}).get("decay"):
        return f"the weights in {file}"
    if in_checkpoint:
        return f"the trained weights in {file}, and not from their moving average"
    saved = checkpoints.list_checkpoints(folder / CHECKPOINTS)
    other = f". For the trained weights, use init_from={saved[max(saved)]}" if saved else ""
    return f"the moving average (EMA) of the weights, in {file}{other}"


def _other_state(folder: Path) -> dict[str, Any]:
    """What safetensors cannot hold, such as a module's extra state. Only a run's checkpoint has it."""
    saved = checkpoints.list_checkpoints(folder / CHECKPOINTS)
    checkpoint = saved[max(saved)] if saved else folder
    if not checkpoints.is_checkpoint(checkpoint) or checkpoints.find_damage(checkpoint):
        return {}
    reader = StateReader(TensorFile(checkpoint / checkpoints.state_name(0)), "cpu", {})
    return reader.build(dict(reader.tree["dict"])["model"], None)
