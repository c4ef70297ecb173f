"""Finding the values of a config that have text from the environment, and the reference to store for each."""

import os
import re
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf

from launcher.config.schema import SHARED_SCHEDULER_KEYS
from launcher.config.secrets import (
    VARIABLE,
    FromEnvironment,
    Secret,
    Tree,
    TreePath,
    escape,
    leaves,
    map_values,
    own_sections,
    secret_variables,
)
from launcher.config.targets import has_target
from launcher.config.tree.layers import BASE
from launcher.config.tree.references import Key, alias_of, referred_keys
from launcher.errors import refusal
from launcher.redaction import HIDDEN, REFERENCE, hide, remember_secret

# `${amp_launcher.item:${oc.decode:${oc.env:LOGIN}},user}` stands for one item of a dict or a list from the environment.
_ITEM = "amp_launcher.item"
OmegaConf.register_new_resolver(_ITEM, lambda node, name: node[name], replace=True)

_NUMBER_OR_SWITCH = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false|yes|no|on|off|null|none|", re.I)
_ONE_VARIABLE = re.compile(r"\$\{\s*oc\.env:[^${}]*\}")


def mark_environment(written: Tree, resolved: Tree) -> Tree:
    """`resolved`, whose secrets are marked already, with `FromEnvironment` values. `written` has all keys as written.

    Numbers, switches and existing paths stay as they are, and so do the launcher's own keys and the names of classes.
    """
    if "oc.env" not in str(written):
        return resolved
    # What is in the run's path cannot be kept private, and printed commands need it.
    public = f"{os.getcwd()} {resolved.get('run_dir')}"

    def mark(key: str, value: Any, path: TreePath) -> Any:
        is_ours = path[0] == "scheduler" and (path[-1] in SHARED_SCHEDULER_KEYS or not has_target(resolved[path[0]]))
        if not isinstance(value, str) or is_ours or path[-1] == "_target_":
            return value
        source, place, inner = _source_of(written, tuple(map(str, path)))
        names = list(dict.fromkeys(name for name in _variables(written, source, place, set()) if os.getenv(name)))
        secrets = secret_variables(key, " ".join(f"${{oc.env:{name}}}" for name in names))
        private = [name for name in names if name not in secrets and not _is_harmless(os.environ[name])]
        if isinstance(value, Secret):
            if not private or value.shown == HIDDEN or _ONE_VARIABLE.fullmatch(value.shown):
                return value
        elif not (private or secrets) or (_is_harmless(value) and not secrets):
            return value
        text = _with_references(value, [*secrets, *private]) if not inner else None
        is_alone = not any(referred_keys(source, place)) and not re.search(r"\$\{\s*(hydra|now):", source)
        if is_alone and (text is None or "${" not in _ONE_VARIABLE.sub("", source)):
            text = source
            for name in path[len(path) - inner :]:
                text = f"${{{_ITEM}:{text},{name!r}}}"
        if text is None:
            why = (
                f"It is computed from the environment variable {[*secrets, *private][0]}, whose value is never stored."
            )
            raise refusal(key, why, "Put the whole value into a variable, and write ${oc.env:NAME}.")
        if (secrets and inner) or hide(key, str(value)) == HIDDEN:
            return Secret(value, text, text)
        compared = str(value)
        for name in secrets:
            remember_secret(os.environ[name])
            compared = compared.replace(os.environ[name], HIDDEN)
        hidden = tuple(name for name in private if os.environ[name] not in public)
        return FromEnvironment(value, hide(key, text), text, hide(key, compared), hidden)

    return resolved | map_values(own_sections(resolved), mark)


def _is_harmless(text: str) -> bool:
    return bool(_NUMBER_OR_SWITCH.fullmatch(text.strip())) or os.path.exists(os.path.expanduser(text))


def _with_references(value: str, names: list[str]) -> str | None:
    """The value with a reference in the place of each variable's text. None if a resolver has changed such a text."""
    references = {os.environ[name]: f"${{oc.env:{name}}}" for name in names}
    if not all(text in value for text in references):
        return None
    parts = re.split(f"({'|'.join(map(re.escape, sorted(references, key=len, reverse=True)))})", value)
    return "".join(references[part] if index % 2 else escape(part) for index, part in enumerate(parts))


def _source_of(written: Tree, key: Key) -> tuple[Any, Key, int]:
    """What was written for the key, and where, after any aliases. Then how many levels the key is inside that value."""
    node: Any = written
    depth = 0
    while depth < len(key) and isinstance(node, dict | list):
        items = {str(name): item for name, item in (node.items() if isinstance(node, dict) else enumerate(node))}
        if key[depth] not in items:
            node = items.get(BASE)
            break
        node, depth = items[key[depth]], depth + 1
    if alias := alias_of(node):
        return _source_of(written, (*alias.split("."), *key[depth:]))
    return node, key[:depth], len(key) - depth


def _variables(written: Tree, source: Any, place: Key, seen: set[Key]) -> Iterator[str]:
    """The environment variables that `source` reads, also through other keys. `env_set` has values of its own."""
    for _, text, _ in leaves({"": source}):
        for name in VARIABLE.findall(text) if isinstance(text, str) and REFERENCE.search(text) else ():
            if place[:1] == ("env_set",) or name not in (written.get("env_set") or ()):
                yield name
    own = [("env_set", name) for name in VARIABLE.findall(str(source))]
    for key in (*referred_keys(source, place), *own):
        if key not in seen:
            seen.add(key)
            yield from _variables(written, *_source_of(written, key)[:2], seen)
