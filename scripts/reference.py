"""Writes docs/reference/ from the code, and adds new names to the list of public names: python -m scripts.reference

Signatures and docstrings are read from the source text, so the pages are the same with every version of Python.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

from launcher.cli.main import TOOLS, main
from launcher.config.rules import RULES
from launcher.config.schema import ENTRIES, Config, on_resume, show
from launcher.testing.plugin import pytest_addoption

CHECKOUT = Path(__file__).parents[1]
FOLDER = CHECKOUT / "docs/reference"
PUBLIC_NAMES = CHECKOUT / "tests/data/public-names.txt"
HEADER = "<!-- Written by `python -m scripts.reference`. Change the code, and run that again. -->"
PACKAGES = ("launcher", "launcher.compare", "launcher.testing")
# Users get these from the launcher, and never call their constructors.
MADE_BY_THE_LAUNCHER = ("Mismatch", "Progress", "Refusal", "Result", "Step", "StepResult", "Team", "TrainingError")
_TYPES = {"bool": "true, false", "str": "a text", "list": "a list", "dict": "a section", "Scheduler": "a section"}


@dataclasses.dataclass(frozen=True)
class Item:
    """A public function, class or attribute. `arguments` is None if users do not call it."""

    name: str
    doc: str
    arguments: ast.arguments | None = None
    type: str = ""
    members: tuple["Item", ...] = ()

    @property
    def signature(self) -> str:
        if self.arguments is None:
            return f"{self.name}: {self.type}" if self.type else self.name
        arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(self.arguments))
        return f"{self.name}({arguments})" + (f" -> {self.type}" if self.type else "")


def _definition(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _function(node: ast.FunctionDef) -> Item:
    is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
    returns = ast.unparse(node.returns).strip("'") if node.returns else ""
    return Item(node.name, ast.get_docstring(node) or "", None if is_property else node.args, returns)


def _body(kind: type) -> Iterator[Item]:
    """The methods and attributes of a class. An attribute's docstring is the string below it."""
    for node, below in pairwise([*_definition(kind).body, None]):
        if isinstance(node, ast.FunctionDef):
            if not any(ast.unparse(each).endswith(".setter") for each in node.decorator_list):
                yield _function(node)
        elif isinstance(node, ast.AnnAssign):
            doc = ast.literal_eval(below.value) if isinstance(below, ast.Expr) else ""
            yield Item(ast.unparse(node.target), inspect.cleandoc(doc), type=ast.unparse(node.annotation))


def _constructor(kind: type) -> ast.arguments | None:
    if kind.__name__ in MADE_BY_THE_LAUNCHER:
        return None
    if not dataclasses.is_dataclass(kind):
        return _definition(kind.__init__).args if inspect.isfunction(kind.__init__) else None  # type: ignore[misc]
    plain = [each.replace(annotation=each.empty) for each in inspect.signature(kind).parameters.values()]
    function: Any = ast.parse(f"def f{inspect.Signature(plain)}: pass".replace("<factory>", "...")).body[0]
    return function.args


def describe(value: Any) -> Item:
    if not inspect.isclass(value):
        return _function(_definition(value))
    own = [kind for kind in reversed(value.__mro__) if kind.__module__.startswith("launcher.")]
    members = {item.name: item for kind in own for item in _body(kind) if not item.name.startswith("_")}
    doc = ast.get_docstring(_definition(value)) or ""
    return Item(value.__name__, doc, _constructor(value), members=tuple(members.values()))


def api() -> dict[str, list[Item]]:
    modules = map(importlib.import_module, PACKAGES)
    return {each.__name__: [describe(getattr(each, name)) for name in each.__all__] for each in modules}


def options() -> Iterator[tuple[str, Item, str]]:
    """Each built-in recipe and logger: the override that chooses it, its class, and its YAML file."""
    for path in [*sorted(CHECKOUT.glob("conf/recipe/*.yaml")), *sorted(CHECKOUT.glob("conf/logger/*.yaml"))]:
        settings: Any = yaml.safe_load(path.read_text()) or {}
        if target := settings.get(path.parent.name, settings).get("_target_"):
            module, name = re.split(r"[.:](?=\w+$)", target)
            item = describe(getattr(importlib.import_module(module), name))
            yield f"{path.parent.name}={path.stem}", item, path.read_text()


def _tool(name: str) -> tuple[str, list[argparse.Action]]:
    """The description and the arguments of a tool. It is started, and stopped where it would parse them."""
    kind, actions = argparse.ArgumentParser, []
    add = kind.add_argument

    def record(*arguments: Any, **settings: Any) -> argparse.Action:
        actions.append(add(*arguments, **settings))
        return actions[-1]

    with (
        mock.patch.object(kind, "add_argument", record),
        mock.patch.object(kind, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        mock.patch.object(kind, "parse_intermixed_args", parse),
        suppress(SystemExit),
    ):
        main([name] if name else [])
    return parse.call_args.args[0].description, [each for each in actions if each.help != argparse.SUPPRESS]


def commands() -> Iterator[tuple[str, str, list[argparse.Action]]]:
    for name in ("", *TOOLS):
        yield (f"python -m launcher {name}".strip(), *_tool(name))
    parser, plugin = argparse.ArgumentParser(), mock.Mock()
    pytest_addoption(plugin)
    calls = plugin.getgroup.return_value.addoption.call_args_list
    yield "pytest", "The flags of the pytest plugin.", [parser.add_argument(*c.args, **c.kwargs) for c in calls]


def config_keys(section: Any = Config, prefix: str = "") -> Iterator[tuple[str, Any, Item]]:
    """Each config key, with its default and its attribute."""
    attributes = {item.name: item for item in _body(section)}
    for field in dataclasses.fields(section):
        if not dataclasses.is_dataclass(field.type):
            yield prefix + field.name, field.default, attributes[field.name]
        if dataclasses.is_dataclass(field.default_factory):
            yield from config_keys(field.default_factory, f"{prefix}{field.name}.")


def _table(heads: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(" ".join(cell.split()) for cell in line) + " |" for line in lines)


def _code(*words: str) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _block(signature: str) -> str:
    return f"```python\n{textwrap.fill(signature, 90, subsequent_indent='    ', break_on_hyphens=False)}\n```"


def _keys_page() -> Iterator[str]:
    def row(key: str, default: Any, item: Item) -> list[str]:
        allowed = ENTRIES[key].get("allowed")
        if allowed is None:
            values = _TYPES[re.split(r"\W", item.type)[0]]
        else:
            values = _code(*allowed) if isinstance(allowed, tuple) else allowed.description
        shown = "" if default is dataclasses.MISSING else _code(show(default))
        return [_code(key), shown, values, item.doc, on_resume(key)]

    yield "# Keys"
    yield "A [recipe's YAML file](built-in.md) may set other defaults. See [Resuming](../guides/faults.md#resuming)."
    yield _table(
        ["Key", "Default", "Allowed", "Meaning", "A change on resume is"], (row(*each) for each in config_keys())
    )


def _refusals_page() -> Iterator[str]:
    yield "# Refusals"
    yield "These combinations are [refused before training](../guides/config.md#refusals)."
    rows = ([_code(r.name), _code(*r.keys), r.why, re.sub(r"\{(\w+)\}", lambda m: m[1].upper(), r.fix)] for r in RULES)
    yield _table(["Rule", "Keys", "Why", "Fix"], rows)


def _commands_page() -> Iterator[str]:
    def row(action: argparse.Action) -> list[str]:
        value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
        value = "{" + ",".join(action.choices) + "}" if action.choices else value
        return [_code(f"{', '.join(action.option_strings)} {value}".strip()), action.help or ""]

    yield "# Commands"
    for command, description, actions in commands():
        yield f"## {command.removeprefix('python -m launcher ')}"
        yield description
        yield _table(["Argument", "Meaning"], map(row, actions))


def _api_page() -> Iterator[str]:
    yield "# Python API"
    for package, items in api().items():
        yield f"## {package}"
        for item in items:
            yield from (f"### {item.name}", _block(f"{package}.{item.signature}"), item.doc)
            for member in item.members:
                yield from (f"**`{item.name}.{member.signature}`**", member.doc)


def _built_in_page() -> Iterator[str]:
    yield "# Built-in recipes and loggers"
    for override, item, settings in options():
        yield from (f"## {override}", item.doc, _block(item.signature), f"```yaml\n{settings}```")


def pages() -> dict[str, str]:
    parts = {
        "keys.md": _keys_page(),
        "refusals.md": _refusals_page(),
        "commands.md": _commands_page(),
        "api.md": _api_page(),
        "built-in.md": _built_in_page(),
    }
    return {name: "\n\n".join([HEADER, *filter(None, each)]) + "\n" for name, each in parts.items()}


def _parameters(item: Item) -> Iterator[tuple[str, str]]:
    """Each parameter with its default, and how it is passed: its place, or as a keyword."""
    if (given := item.arguments) is None:
        return
    named = [each for each in [*given.posonlyargs, *given.args] if each.arg not in ("self", "cls")]
    defaults = [None] * (len(named) - len(given.defaults)) + [*given.defaults, *given.kw_defaults]
    for place, (each, default) in enumerate(zip([*named, *given.kwonlyargs], defaults, strict=True)):
        yield each.arg + (f"={ast.unparse(default)}" if default else ""), f"#{place}" if each in named else "keyword"
    yield from ((stars + each.arg, "rest") for stars, each in (("*", given.vararg), ("**", given.kwarg)) if each)


def public_names() -> Iterator[str]:
    """What the pages show, one name, argument, key or flag a line."""

    def names(path: str, item: Item) -> Iterator[str]:
        yield path
        yield from (f"{path}({parameter}) {place}" for parameter, place in _parameters(item))
        for member in item.members:
            yield from names(f"{path}.{member.name}", member)

    for package, items in api().items():
        for item in items:
            yield from names(f"{package}.{item.name}", item)
    for override, item, _ in options():
        yield override
        yield from (f"{override} {parameter.partition('=')[0]}" for parameter, _ in _parameters(item))
    yield from (f"config key {key}" for key, _, _ in config_keys())
    for command, _, actions in commands():
        yield from (f"{command} {flag}" for action in actions for flag in action.option_strings)


if __name__ == "__main__":
    for page, text in pages().items():
        (FOLDER / page).write_text(text)
    released = PUBLIC_NAMES.read_text().splitlines()
    PUBLIC_NAMES.write_text("".join(f"{name}\n" for name in sorted({*released, *public_names()})))
