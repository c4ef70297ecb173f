"""Secrets in a config: marking them, and what is stored and shown in their place.

A secret from the environment is stored as its reference, such as `${oc.env:HF_TOKEN}`. One that was typed has no
reference. The config then has `***`, and the run folder keeps the text in a file that only its owner can read.

Any other text from the environment may be private too, and is also stored as its reference. But it is a setting, so a
salted hash is stored with it, by which a resume notices a change.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import Problem
from launcher.redaction import (
    HIDDEN,
    REFERENCE,
    hidden_parts,
    hide,
    is_secret_key,
    is_secret_variable,
    is_value_of_flag,
    lacks_secret,
    remember_secret,
    remember_variable,
)

Tree = dict[str, Any]
TreePath = tuple[Any, ...]

SECRETS_FILE = ".secrets.json"

# The sections that hold the user's own values. All other keys are the schema's, and none of those is a secret.
_SECTIONS = (
    "recipe",
    "callbacks",
    "optimizer",
    "scheduler",
    "logger",
    "script_args",
    "env_set",
    "upload_to",
    "resume",
    "storage_options",
)
VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")


class Secret(str):
    """A config value that holds a secret. As a string, it is the real text.

    `written` is the value as the user wrote it, with its references. `shown` is the same with `***` for typed secrets.
    """

    shown: str
    written: str

    def __new__(cls, value: str, shown: str, written: str) -> "Secret":
        self = super().__new__(cls, value)
        self.shown, self.written = shown, written
        for part in hidden_parts(shown, value) or ():
            remember_secret(part)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Secret, (str(self), self.shown, self.written)

    def __repr__(self) -> str:
        return repr(self.shown)


class FromEnvironment(Secret):
    """A setting with text from environment `variables` that are not known as secrets.

    `compared` is the value with `***` for any secret in it. One from a stored config has only its `digest`.
    """

    compared: str
    variables: tuple[str, ...]
    digest: str

    def __new__(
        cls, value: str, shown: str, written: str, compared: str, variables: tuple[str, ...] = (), digest: str = ""
    ) -> "FromEnvironment":
        self = str.__new__(cls, value)
        self.shown, self.written, self.compared, self.variables, self.digest = (
            shown,
            written,
            compared,
            variables,
            digest,
        )
        for part in hidden_parts(compared, value) or () if compared != value else ():
            remember_secret(part)
        for name in variables:
            remember_variable(name)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return FromEnvironment, (str(self), self.shown, self.written, self.compared, self.variables, self.digest)


def salted_hash(text: str, salt: str) -> str:
    return f"{salt}:{hashlib.pbkdf2_hmac('sha256', os.fsencode(text), salt.encode(), 2000, 16).hex()}"


def hashes_of(tree: Tree, salt: str) -> dict[str, str]:
    """The hash of each setting from the environment, by its place in the config."""
    found = ((path, value) for _, value, path in leaves(tree) if isinstance(value, FromEnvironment))
    return {".".join(map(str, path)): value.digest or salted_hash(value.compared, salt) for path, value in found}


def escape(text: str) -> str:
    """The text as a config file must have it, so that `${` is not read as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def shown_values(tree: Tree) -> Tree:
    """The config's values as they may be shown, or sent to a logger or another node."""
    return map_values(tree, lambda key, value, _: _shown(key, value))


def stored_values(tree: Tree) -> Tree:
    """The config's values as a file has them: without secrets, and with any other `${` escaped."""
    return map_values(tree, lambda key, value, _: _shown(key, escape(value) if type(value) is str else value))


def plain_values(tree: Tree) -> Tree:
    """The real values as ordinary strings, for the user's code."""
    return map_values(tree, lambda _, value, __: str(value) if isinstance(value, Secret) else value)


def read_stored_values(tree: Tree, hashes: dict[str, str] | None = None) -> Tree:
    """The reverse of `stored_values`, as far as that is possible: a reference stays one, and is marked as a secret."""

    def read(key: str, value: Any, path: TreePath) -> Any:
        if not isinstance(value, str):
            return value
        if digest := (hashes or {}).get(".".join(map(str, path))):
            return FromEnvironment(value, value, value, value, digest=digest)
        if not REFERENCE.search(value):
            return _mark_typed(key, re.sub(r"(\\*)\1\\\$\{", r"\1${", value))
        for name in secret_variables(key, value):
            remember_secret(os.environ.get(name, ""))
        return Secret(value, hide(key, value), value)

    return map_values(tree, read)


def mark_secrets(written: Tree, resolved: Tree, elsewhere: Tree | None = None) -> Tree:
    """`resolved` with each secret as a `Secret`. `written` is the same tree before its interpolation.

    `elsewhere` has more keys as they were written, from which interpolations may have copied a secret.
    """
    sources = {path: value for _, value, path in leaves(written)}

    def mark(key: str, value: Any, path: TreePath) -> Any:
        source, typed = sources.get(path), _mark_typed(key, value)
        if not isinstance(value, str):
            return value
        if isinstance(source, str) and REFERENCE.search(source):
            if isinstance(typed, Secret) or secret_variables(key, source) or any(part in value for part in found):
                return Secret(value, hide(key, source), source)
        elif source is None and (part := next((part for part in found if part in value), None)):
            # An interpolation has copied the value from `elsewhere`, or with the list or dict that holds it.
            source = found[part].join(map(escape, value.split(part)))
            return Secret(value, source if found[part] != part else source.replace(part, HIDDEN), source)
        return typed

    # The second pass finds the values that contain a secret of the first pass. `found` has each one as it was written.
    found: dict[str, str] = {}
    marked = map_values(own_sections(resolved), mark)
    origins = [
        (key, None if "${" in str(value) else _mark_typed(key, value), value)
        for key, value, _ in leaves(elsewhere or {})
    ]
    origins += [(key, value, sources.get(path)) for key, value, path in leaves(marked) if isinstance(value, Secret)]
    for key, value, source in origins:
        if isinstance(value, Secret):
            found = {part: part for part in hidden_parts(value.shown, value) or () if len(part) >= 6} | found
        names = [name for name in secret_variables(key, str(source)) if len(os.getenv(name, "")) >= 6]
        found |= {os.environ[name]: f"${{oc.env:{name}}}" for name in names}
    return resolved | map_values(own_sections(resolved), mark)


def has_references(value: Any) -> bool:
    """Whether a part of a stored config has a secret or a reference, and so lacks a real value."""
    return any(isinstance(each, Secret) for _, each, _ in leaves({"": value}))


def typed_secrets(tree: Tree) -> dict[str, Any]:
    """The values that `stored_values` replaces by `***`, by their place in the config. This is the secrets file."""
    return {json.dumps(path): value for _, value, path in _typed(tree)}


def notes_on_typed_secrets(tree: Tree) -> list[str]:
    keys = ", ".join(dict.fromkeys(key for key, _, _ in _typed(tree)))
    kept = f"config.yaml has {HIDDEN} instead, and the run folder keeps the value in {SECRETS_FILE} for a resume"
    advice = "To keep a secret off the disk, put it into an environment variable and write ${oc.env:NAME}."
    return [f"This looks like a secret: {keys}. {kept}. {advice}"] if keys else []


def read_secrets_file(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none, or if it belongs to another user."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / SECRETS_FILE).read_bytes()))
    return {}


def restore_typed_secrets(tree: Tree, folders: Sequence[Path]) -> Tree:
    """Replaces each `***` of a stored config by the value that the secrets file in one of the folders has for it."""
    if HIDDEN not in str(tree):
        return tree
    known = {place: value for folder in folders for place, value in read_secrets_file(folder).items()}

    def restore(_: str, value: Any, path: TreePath) -> Any:
        secret = known.get(json.dumps(path))
        fits = isinstance(value, str) and HIDDEN in value and hidden_parts(value, str(secret)) is not None
        return secret if fits and secret is not None else value

    return map_values(tree, restore)


def missing_secrets(tree: Tree) -> Iterator[Problem]:
    """A problem for each `***` that stands where a secret was."""
    for key, value, _ in leaves(own_sections(tree)):
        if isinstance(value, str) and lacks_secret(key, value):
            why = f"It is a secret, and {HIDDEN} stands in its place. No readable {SECRETS_FILE} has its value."
            yield Problem(key, why, "Give it again, for example as ${oc.env:NAME} with the secret in that variable.")


def with_own_secrets(theirs: Tree, ours: Tree) -> Tree:
    """Another node's `shown_values`, with this node's own secrets put back."""
    own = {json.dumps(path): (_shown(key, value), value) for key, value, path in leaves(ours)}

    def restore(_: str, value: Any, path: TreePath) -> Any:
        shown, real = own.get(json.dumps(path), (value, value))
        return real if shown == value else value

    return map_values(theirs, restore)


def differs_only_in_secrets(key: str, old: Any, new: Any) -> bool:
    """Whether two values of `key` are the same, apart from the secrets in them."""
    olds, news = leaves({key: old}), leaves({key: new})
    if [path for _, _, path in olds] != [path for _, _, path in news]:
        return old == new

    def fits(one: Any, other: Any) -> bool:
        pattern = one.compared if isinstance(one, FromEnvironment) else getattr(one, "shown", None)
        return pattern is not None and hidden_parts(pattern, str(other)) is not None

    def is_same(name: str, a: Any, b: Any) -> bool:
        if isinstance(a, FromEnvironment) and a.digest:
            text = b.compared if isinstance(b, FromEnvironment) else str(hide(name, b))
            return salted_hash(text, a.digest.partition(":")[0]) == a.digest or getattr(b, "digest", "") == a.digest
        are_settings = isinstance(a, FromEnvironment) and isinstance(b, FromEnvironment)
        return a == b or (_shown(name, a) == _shown(name, b) and not are_settings) or fits(a, b) or fits(b, a)

    pairs = zip(olds, news, strict=True)
    return all(is_same(name, a, b) for (name, a, _), (_, b, _) in pairs) if olds else old == new


def _shown(key: str, value: Any) -> Any:
    return value.shown if isinstance(value, Secret) else hide(key, value)


def secret_variables(key: str, source: str) -> list[str]:
    """The environment variables in `source` that hold a secret, as their name or the key's says."""
    names = VARIABLE.findall(source)
    is_secret = is_secret_key(key) or key.lower().endswith("_token")
    return [name for name in names if is_secret or is_secret_variable(name)]


def _mark_typed(key: str, value: Any) -> Any:
    if type(value) is not str:
        return value
    written = escape(value)
    return value if (shown := hide(key, written)) == written else Secret(value, shown, written)


def _typed(tree: Tree) -> Iterator[tuple[str, Any, TreePath]]:
    for key, value, path in leaves(tree):
        written = value.written if isinstance(value, Secret) else escape(value) if isinstance(value, str) else value
        shown = value.shown if isinstance(value, Secret) else hide(key, written)
        if isinstance(shown, str) and shown != written:
            yield key, written, path


def own_sections(tree: Tree) -> Tree:
    return {name: tree[name] for name in _SECTIONS if name in tree}


def map_values(node: Any, change: Callable[[str, Any, TreePath], Any], key: str = "", path: TreePath = ()) -> Any:
    """Applies `change(key, value, path)` to each value. A list's item that follows a flag has the flag as its key."""
    if isinstance(node, dict):
        prefix = f"{key}." if key else ""
        return {name: map_values(item, change, f"{prefix}{name}", (*path, str(name))) for name, item in node.items()}
    if not isinstance(node, list | tuple):
        return change(key, node, path)
    keys = [node[i - 1] if i and is_value_of_flag(node[i - 1], item) else key for i, item in enumerate(node)]
    return [map_values(item, change, keys[index], (*path, index)) for index, item in enumerate(node)]


def leaves(tree: Tree) -> list[tuple[str, Any, TreePath]]:
    found: list[tuple[str, Any, TreePath]] = []
    map_values(tree, lambda *leaf: found.append(leaf))
    return found
