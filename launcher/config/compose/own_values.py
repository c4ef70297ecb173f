"""Bringing the values of the user's own keys into the launcher's sections and Hydra's settings."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from launcher.config.secrets import escape
from launcher.config.targets import absolute_target
from launcher.config.tree.interpolation import interpolate_key
from launcher.config.tree.layers import BASE, TARGETED, Layer, Tree, is_own_key, merge
from launcher.config.tree.references import Key, alias_of, referred_keys


def expand_aliases(layers: Sequence[Layer], tree: Tree) -> list[Layer]:
    """Turns `optimizer: ${model.optimizer}` into a section with that `_target_`, and an interpolation per argument.

    The class is then known while the layers are merged, and `optimizer.lr=0.1` changes one argument.
    """

    def expanded(layer: Tree, group: str) -> Tree:
        section = layer.get(group)
        alias = alias_of(section.get("_target_")) if isinstance(section, dict) else None
        if alias is None or not is_own_key(alias.partition(".")[0]):
            return layer
        alias, value = _follow(tree, alias)
        if value is None:
            return {name: item for name, item in layer.items() if name != group}
        inner: Tree = {name: f"${{{alias}.{name}}}" for name in value} if isinstance(value, dict) else {}
        target = value.get("_target_") if isinstance(value, dict) else value
        if isinstance(target, str):
            inner["_target_"] = absolute_target(target)
        if group == "scheduler" and target is None:
            inner["_target_"] = None
        return layer | {group: inner | {name: item for name, item in layer[group].items() if name != "_target_"}}

    return [replace(layer, values=reduce(expanded, TARGETED, layer.values)) for layer in layers]


def _follow(tree: Tree, alias: str) -> tuple[str, Any]:
    """The key at the end of a chain of aliases, and its value as written. If it is not found, the alias stays."""
    for _ in range(100):
        value: Any = tree
        for name in alias.split("."):
            if not isinstance(value, dict) or name not in value:
                return alias, f"${{{alias}}}"
            value = value[name]
        if not (further := alias_of(value)):
            break
        alias = further
    return alias, value


def without_bases(value: Any) -> Any:
    """A resolved config in which each section that `merge` has marked with `BASE` has that section's values too."""
    if not isinstance(value, dict):
        return [without_bases(item) for item in value] if isinstance(value, list) else value
    rest = {name: without_bases(item) for name, item in value.items() if name != BASE}
    base = value.get(BASE)
    return merge(without_bases(base), rest, ("recipe", BASE)) if isinstance(base, dict) else rest


def without_own_references(value: Any, own: Tree, key: Key = ()) -> Any:
    """The config as it was written, with None for each value that a saved config could not resolve again."""
    if isinstance(value, dict):
        return {name: without_own_references(item, own, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list):
        return [without_own_references(item, own, (*key, str(index))) for index, item in enumerate(value)]
    return None if any(found[0] in own for found in referred_keys(value, key)) else value


def with_own_values(value: Any, tree: Tree) -> Any:
    """Resolves the plain references to own keys in one of Hydra's settings. Hydra resolves those apart from `tree`."""
    if isinstance(value, dict):
        return {name: with_own_values(item, tree) for name, item in value.items()}

    def resolved(match: re.Match[str]) -> str:
        is_own = is_own_key(match[1]) and match[1] in tree
        return escape(str(interpolate_key(tree | {BASE: match[0]}, BASE))) if is_own else match[0]

    return re.sub(r"(?<!\\)\$\{(\w+)[\w.-]*\}", resolved, value) if isinstance(value, str) else value
