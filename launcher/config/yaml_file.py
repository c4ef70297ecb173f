"""Reading and writing config files."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml.constructor import SafeConstructor

from launcher.config.schema import Config
from launcher.config.secrets import hashes_of, stored_values
from launcher.config.text import read_config_text
from launcher.errors import Refusal, refusal

MAX_VALUES = 100_000
# A longer whole number does not fit a float, and Python refuses to convert one of a few thousand digits.
MAX_DIGITS = 200
_HASHES = "# Salted hashes of the values from the environment: "


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's mapping, with interpolations left as they are. `1e-3` is a float, as on the command line."""
    text = read_config_text(path)
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is None or root.tag.endswith(":null"):
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise refusal(str(path), "It does not hold `key: value` lines.", "Check that this is the right file.")
        _check_nodes(root, path)
        tree: Any = OmegaConf.to_container(OmegaConf.create(text))
        return tree
    except Refusal:
        raise
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError, TypeError, AttributeError) as error:
        mark = getattr(error, "problem_mark", None)
        why = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = "Indent with spaces, not tabs." if "\\t" in why else "Correct the YAML there."
        if "\xa0" in text:
            fix += " The file has no-break spaces (U+00A0), as text from a web page may. Use ordinary spaces."
        raise refusal(f"{path}, line {mark.line + 1}" if mark else str(path), f"Bad YAML: {why}.", fix) from None


def _check_nodes(root: yaml.Node, path: Path) -> None:
    """Refuses aliases that expand too far, and values that cannot be converted to their type."""
    pending = [root]
    # Keys are nodes too.
    for _ in range(2 * MAX_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
        else:
            _check_scalar(node, path)
    raise refusal(str(path), f"It expands to more than {MAX_VALUES:,} values.", "Use fewer aliases or values.")


def _check_scalar(node: yaml.Node, path: Path) -> None:
    kind, where = node.tag.rpartition(":")[2], f"{path}, line {node.start_mark.line + 1}"
    if kind == "int" and len(node.value) > MAX_DIGITS:
        why = f"A number may have up to {MAX_DIGITS} digits."
        raise refusal(where, why, "Correct it, or put it in quotes if it is text.")
    if kind in ("int", "float", "bool"):
        try:
            SafeConstructor().construct_object(node)
        except (ValueError, LookupError, OverflowError):
            why = f"Bad YAML: the value there is not a valid {kind}."
            raise refusal(where, why, "Correct it, or write it in quotes and without a tag if it is text.") from None


def to_yaml(config: Config | dict[str, Any]) -> str:
    """YAML that gives the same values when it is loaded as a config, with `***` for secrets that were typed."""
    tree = asdict(config) if isinstance(config, Config) else config
    hashes = hashes_of(tree, os.urandom(8).hex())
    return OmegaConf.to_yaml(stored_values(tree)) + (f"{_HASHES}{json.dumps(hashes)}\n" if hashes else "")


def read_hashes(path: Path) -> dict[str, str]:
    """What `to_yaml` has written about the values from the environment."""
    _, found, rest = read_config_text(path).rpartition(f"\n{_HASHES}")
    try:
        return dict(json.loads(rest.partition("\n")[0])) if found else {}
    except (ValueError, TypeError):
        raise refusal(str(path), "Its comment with hashes is damaged.", "Restore that line, or remove it.") from None
