"""Weights with other names than the model's: as Transformers publishes them, or from before LoRA was added."""

import copy
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from launcher.checkpoint.shards import SavedTensor, copy_saved
from launcher.checkpoint.weights import plain_name, with_plain_names
from launcher.errors import Refusal, first_names, refusal
from launcher.model.adapters import names_without_adapters, require_plain_lora
from launcher.runs.folder import read_json

# Buffers that older releases of Transformers saved, and that its models now compute.
_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


def pretrained_parts(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The outermost Transformers models in `model`. Without one, the model that has got adapters, if any."""
    if found := list(_transformers_models(model)):
        return found
    if len(names_without_adapters(model)) == len(model.state_dict()):
        return []
    return [getattr(model, "get_base_model", lambda: model)()]


def _transformers_models(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if is_of_transformers(module):
        yield module
    else:
        for child in module.children():
            yield from _transformers_models(child)


def is_of_transformers(module: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def published_config(path: Path) -> dict[str, Any]:
    """The config.json that `save_pretrained` writes beside the weights. Empty if there is none."""
    config = read_json((path if path.is_dir() else path.parent) / "config.json")
    return config if "model_type" in config else {}


def load_part(part: Any, saved: dict[str, Any], path: Path) -> tuple[list[Any], list[str]]:
    """Copies the weights into one of `pretrained_parts`. Returns the tensors it has filled, and the unused names.

    A DTensor reads only its shard, unless Transformers makes it from several saved tensors.
    """
    require_plain_lora(part, path)
    own = with_plain_names(part.state_dict(keep_vars=True))
    targets: dict[str, list[torch.Tensor]] = {}
    for name, earlier in names_without_adapters(part).items():
        if torch.is_tensor(tensor := own[plain_name(name)]):
            targets.setdefault(plain_name(earlier), []).append(tensor)
    config, filled, unused = published_config(path), {}, []
    uses = Counter(id(tensor) for tensors in targets.values() for tensor in tensors)
    tied: dict[int, tuple[str, Any]] = {}
    needs_conversion = is_of_transformers(part) and (config or saved.keys() - targets.keys())
    for name, value in _converted(part, saved, targets, path) if needs_conversion else saved.items():
        unused += [] if name in targets else [name]
        for target in targets.get(name, ()):
            if (shape := getattr(value, "shape", ())) != target.shape:
                raise _misfit(path, f"{name} has the shape {tuple(shape)} there, and {tuple(target.shape)} here.")
            if uses[id(target)] > 1:
                other, values = tied.setdefault(id(target), (name, value))
                if other != name and not torch.equal(_whole(values), _whole(value)):
                    why = f"{other} and {name} differ there, and are one tied weight here."
                    raise _misfit(path, why, "Give each its own Parameter, or build the model with from_pretrained.")
            filled[id(target)] = copy_saved(target, value)
    # The files have a tied weight under only one of its names.
    missing = [name for name, tensors in targets.items() if any(id(each) not in filled for each in tensors)]
    if is_of_transformers(part):
        missing = _without_matches(missing, getattr(part, "_keys_to_ignore_on_load_missing", None) or ())
        ignored = getattr(part, "_keys_to_ignore_on_load_unexpected", None) or ()
        unused = _without_matches(unused, [*ignored, *_OLD_BUFFERS])
        _require_fit(path, *_beyond_heads(part, missing, unused, targets, config.get("architectures")))
    else:
        _require_fit(path, missing, unused)
    return list(filled.values()), unused


def _whole(value: SavedTensor | torch.Tensor) -> torch.Tensor:
    return value.mapped() if isinstance(value, SavedTensor) else value


def _converted(model: Any, saved: dict[str, Any], names: dict[str, Any], path: Path) -> Iterator[tuple[str, Any]]:
    """The saved weights as `from_pretrained` renames, joins and splits them. Only one result is held at a time."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
    except ImportError:  # Before release 5, the files differ only in the base model's prefix and in LayerNorm's names.
        prefix = f"{model.base_model_prefix}."
        for old, value in saved.items():
            key = old.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
            yield next((each for each in (key, prefix + key, key.removeprefix(prefix)) if each in names), key), value
        return
    mapping = get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    groups: dict[str, Any] = {}
    for key in sorted(saved, key=dot_natural_key):  # Expert 2 comes before expert 10.
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if pattern is None or name not in names:
            yield name, saved[key]
        else:
            groups[name] = groups.get(name) or copy.deepcopy(by_pattern[pattern])
            groups[name].add_tensor(name, key, pattern, _whole(saved[key]))
    for name, converter in groups.items():
        try:
            made = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError, LookupError, AttributeError) as error:
            raise _misfit(path, f"Transformers cannot make {name} from them: {str(error).rstrip('.')}.") from None
        yield from ((key, value[0] if isinstance(value, list) else value) for key, value in made.items())


def _beyond_heads(
    model: Any, missing: list[str], unused: list[str], names: Collection[str], classes: list[str] | None
) -> tuple[list[str], list[str]]:
    """The missing and the unused names that another head does not explain. `classes` are those of the saved model."""
    prefix = f"{model.base_model_prefix}." if model.base_model is not model else ""
    of_base = {name.removeprefix(prefix).partition(".")[0] for name in names if name.startswith(prefix)} - {"pooler"}
    modules = {name.rpartition(".")[0] for name in names}

    def is_in_base(name: str) -> bool:
        return name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0] in of_base

    has_other_head = bool(classes) and {each.__name__ for each in type(model).__mro__}.isdisjoint(classes or ())
    return (
        [name for name in missing if is_in_base(name) or not has_other_head],
        [name for name in unused if is_in_base(name) or name.rpartition(".")[0] in modules],
    )


def _without_matches(names: list[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]


def _require_fit(path: Path, missing: list[str], unused: list[str]) -> None:
    reasons = [f"They lack {first_names(missing, 3)}."] if missing else []
    reasons += [f"The model has no place for {first_names(unused, 3)}."] if unused else []
    if reasons:
        raise _misfit(path, " ".join(reasons))


def _misfit(path: Path, why: str, fix: str = "Build the model as it was when they were saved.") -> Refusal:
    return refusal(f"the weights in {path} do not fit the model", why, fix)
