"""Resolving `${...}` in a config."""

from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf

from launcher.config.compose.layers import Tree, merge
from launcher.config.schema import Config


def interpolate(tree: Tree) -> Tree:
    if "${" not in str(tree) and "???" not in str(tree):
        return tree
    node = OmegaConf.create(merge(asdict(Config()), tree))
    resolved: Any = OmegaConf.to_container(node, resolve=True, throw_on_missing=True)

    def pick(given: Tree, values: Tree) -> Tree:
        return {k: pick(v, values[k]) if isinstance(v, dict) else values[k] for k, v in given.items()}

    return pick(tree, resolved)
