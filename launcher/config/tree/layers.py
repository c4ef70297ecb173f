"""Merging layers. A layer is a partial config, with only the values that one file or command line sets."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields
from typing import Any

from launcher.config.amp import AMPConfig
from launcher.config.arguments import FROM_PYTHON
from launcher.config.schema import Config
from launcher.config.targets import has_target
from launcher.config.tree.references import alias_of

Tree = dict[str, Any]

# The groups that name a class in `_target_`.
TARGETED = ("recipe", "optimizer", "scheduler", "logger")
_DERIVED_AMP = ("enabled", "init_scale", "dynamic_loss_scaling", "dtype", "level")
_CUTS = ("micro_batch_size", "micro_batch_tokens")
# In a section, this key has the `${...}` that the section's other keys are laid over, once it is resolved.
BASE = "_base_"
_OUR_KEYS = {"hydra", *(item.name for item in fields(Config))}


@dataclass(frozen=True)
class Layer:
    """A layer's values, and what `stack` must know about where they come from."""

    values: Tree
    # The group, if this is one of its options and names a class. Arguments that the user sets anywhere then win.
    option_of: str | None = None
    # If it chooses loggers by name: the list of names. It is empty for an option's file, and so those files add up.
    loggers: tuple[str, ...] | None = None
    # If it chooses an option of `recipe`: that option's layers. They are defaults, and go below the user's files.
    recipe_yaml: Sequence["Layer"] = ()


def is_own_key(name: Any) -> bool:
    """Whether a top-level key is the user's own, and not the launcher's or Hydra's."""
    return name not in _OUR_KEYS


def nest(key: str, value: Any) -> Tree:
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def merge(base: Tree, layer: Tree, path: tuple[Any, ...] = ()) -> Tree:
    """`layer` over `base`, section by section. Both are the section at `path`.

    A dotted key stands for the nested one, but not inside an argument: `recipe.ranks` may have the key "layers.0.q".
    """
    merged = dict(base)
    in_argument = (len(path) > 1 and path[0] in TARGETED) or (len(path) > 2 and path[0] == "callbacks")
    in_argument = in_argument or bool(path and is_own_key(path[0]))
    for key, value in _match_dotted_keys(base, layer) if in_argument else layer.items():
        if path == ("callbacks",) and isinstance(value, str) and "." not in str(key) and not alias_of(value):
            value = {"_target_": value}
        if isinstance(key, str) and "." in key.strip(".") and not in_argument:
            merged = merge(merged, nest(key, value), path)
        elif isinstance(value, dict):
            merged[key] = merge(_section_below(merged.get(key), value), value, (*path, key))
        else:
            merged[key] = deepcopy(value)
    return merged


def _section_below(earlier: Any, later: Tree) -> Tree:
    """What `later` is merged into. After `recipe.net: ${model}`, `recipe.net.width=8` keeps the model's other keys."""
    if (alias := alias_of(earlier)) and is_own_key(alias.partition(".")[0]) and not has_target(later):
        return {BASE: earlier}
    return earlier if isinstance(earlier, dict) else {}


def _match_dotted_keys(base: Tree, layer: Tree, prefix: str = "") -> Iterator[tuple[Any, Any]]:
    """The layer's items. `recipe.ranks.layers.0.q=8` becomes the key "layers.0.q" if `base` already has that key."""
    for name, value in layer.items():
        key = f"{prefix}{name}" if prefix else name
        if isinstance(value, dict) and key not in base and any(str(old).startswith(f"{key}.") for old in base):
            yield from _match_dotted_keys(base, value, f"{key}.")
        else:
            yield key, value


def delete(tree: Tree, key: str) -> None:
    """Removes the dotted `key` from the tree, if it is there."""
    name, _, rest = key.partition(".")
    if key in tree:
        del tree[key]
    elif isinstance(tree.get(name), dict):
        delete(tree[name], rest)


def stack(layers: Sequence[Layer | Tree]) -> Tree:
    """Later layers win. If one chooses another class, length unit or cut, the earlier arguments or keys are dropped."""
    merged: Tree = {}
    chosen: Tree = dict.fromkeys(TARGETED)
    # Arguments given without a `_target_` are meant for whichever class is chosen in the end.
    untargeted: dict[str, Tree] = {group: {} for group in TARGETED}
    for layer in (each if isinstance(each, Layer) else Layer(each) for each in layers):
        values = layer.values if chosen["scheduler"] else as_built_in_schedule(layer.values)
        sections = {group: values[group] for group in TARGETED if isinstance(values.get(group), dict)}
        choices = {group: section["_target_"] for group, section in sections.items() if "_target_" in section}
        if layer.loggers is not None:
            choices["logger"] = layer.loggers
        if "logger" in choices:
            # A choice replaces the loggers that earlier layers gave by name.
            untargeted["logger"] = {key: value for key, value in untargeted["logger"].items() if not has_target(value)}
        for group, section in sections.items():
            if group not in choices:
                untargeted[group] = merge(untargeted[group], section, (group,))
            elif choices[group] != chosen[group]:
                merged[group], chosen[group] = {}, choices[group]
        if isinstance(values.get("max_length"), dict) and any(v is not None for v in values["max_length"].values()):
            merged.pop("max_length", None)
        if any(values.get(key) is not None for key in _CUTS):
            merged = {key: value for key, value in merged.items() if key not in _CUTS}
        if isinstance(values.get("amp"), dict) and isinstance(merged.get("amp"), dict):
            merged["amp"] = _drop_overridden_switch(merged["amp"], values["amp"])
        _drop_replaced_callbacks(merged.get("callbacks"), values.get("callbacks"))
        merged = merge(merged, values)
        for group in choices:
            if group != layer.option_of:
                untargeted[group] = {key: value for key, value in untargeted[group].items() if key not in values[group]}
            merged[group] = merge(merged[group], untargeted[group], (group,))
    return merged


def _drop_replaced_callbacks(earlier: Any, later: Any) -> None:
    """Empties the section of a callback that gets another class, or that was an object from Python."""
    for name, new in later.items() if isinstance(earlier, dict) and isinstance(later, dict) else ():
        old = earlier.get(name)
        has_targets = all(isinstance(section, dict) and "_target_" in section for section in (old, new))
        if has_targets and (old["_target_"] != new["_target_"] or FROM_PYTHON in old):
            earlier[name] = {}


def as_built_in_schedule(layer: Tree) -> Tree:
    """If the layer names a built-in schedule, it chooses no class, and its settings are not meant for a later one."""
    section = layer.get("scheduler")
    is_named = isinstance(section, dict) and "name" in section
    return layer | {"scheduler": {"_target_": None, **layer["scheduler"]}} if is_named else layer


def _drop_overridden_switch(earlier: Tree, later: Tree) -> Tree:
    """Drops an earlier `amp.enabled` or `amp.level=O0` that would silently turn off the later settings."""
    kept = dict(earlier)
    if later.get("level") or later.get("precision_mode") or later.get("fp8") is True:
        kept.pop("enabled", None)
    if True in (later.get("enabled"), later.get("fp8")) and str(kept.get("level")).upper() == "O0":
        del kept["level"]
    return kept


def without_derived_values(saved: Tree) -> Tree:
    """A run's saved config without its folder, and without the `amp` values that were derived from others.

    So `config=RUN/config.yaml amp.dtype=bf16` gets the scale of bf16, not the one that was recorded for fp16.
    """
    tree = {key: value for key, value in saved.items() if key != "run_dir"}
    amp = tree.get("amp")
    if isinstance(amp, dict) and amp.keys() == vars(AMPConfig()).keys():
        try:
            whole = AMPConfig(**amp)
            for name in _DERIVED_AMP:
                rest = {key: value for key, value in amp.items() if key != name}
                if AMPConfig(**rest) == whole:
                    amp = rest
        except (TypeError, AttributeError):
            return tree  # The schema reports what is wrong with it.
        tree["amp"] = amp
    return tree
