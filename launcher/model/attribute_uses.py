"""Which attributes some methods read and change, as far as their source shows it."""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Uses:
    """Attributes by their bare names, whichever object has them."""

    read: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)  # in place, or by an assignment
    assigned: set[str] = field(default_factory=set)


def uses_of(kind: type, methods: Iterable[str]) -> Uses:
    """What these methods use, and the methods that they name."""
    pending, uses = list(methods), Uses()
    for name in pending:  # It grows.
        for base in kind.__mro__:
            function = vars(base).get(name)
            function = function.fget if isinstance(function, property) else function
            if inspect.isfunction(function):
                found = _uses_in(inspect.unwrap(function))
                pending += found.read - uses.read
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
