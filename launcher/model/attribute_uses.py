"""Which attributes some methods read and change, as far as their source shows it."""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from launcher.model.users_code import is_users_file


@dataclass
class Uses:
    """Attributes by their bare names, whichever object has them."""

    read: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)  # in place, or by an assignment
    assigned: set[str] = field(default_factory=set)


def uses_of(kinds: Iterable[type], methods: Iterable[str]) -> Uses:
    """What these methods of any of the classes use, and the methods and the user's functions that they name."""
    namespaces = [vars(base) for base in {base for kind in kinds for base in kind.__mro__}]

    def named(names: Iterable[str]) -> list[Any]:
        found = (each.get(name) for name in names for each in namespaces)
        return [each.fget if isinstance(each, property) else getattr(each, "__func__", each) for each in found]

    pending, seen, uses = named(methods), set(), Uses()
    for function in pending:  # It grows.
        if inspect.isfunction(function) and function not in seen:
            seen.add(function)
            found = _uses_in(inspect.unwrap(function))
            others = filter(inspect.isfunction, map(function.__globals__.get, function.__code__.co_names))
            pending += [*named(found.read - uses.read), *(f for f in others if is_users_file(f.__code__.co_filename))]
            uses = Uses(uses.read | found.read, uses.changed | found.changed, uses.assigned | found.assigned)
    return uses


def _uses_in(function: object) -> Uses:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))  # type: ignore[arg-type]
    except (OSError, SyntaxError, TypeError):
        names = set(getattr(getattr(function, "__code__", None), "co_names", ()))
        return Uses(names, names, names)
    written = set()
    for node in nodes:
        # As in `self.history.append(x)`, and in `self.counts[key] += 1`.
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            written |= set(ast.walk(getattr(node.value.func, "value", ast.Pass())))
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            written |= {node, *ast.walk(node.value)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    return Uses(
        read={node.attr for node in attributes if node not in written},
        changed={node.attr for node in attributes if node in written},
        assigned={node.attr for node in attributes if isinstance(node.ctx, ast.Store)},
    )
