"""Which attributes evaluation needs, of those that `on_start` sets or that training has changed."""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from launcher.api.recipe import Recipe, is_default
from launcher.build.kept_values import OR_ALLOW_LOSS, VALUES, changed_names
from launcher.checkpoint.loaded import LoadedCheckpoint
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.runs.checkpoints import latest_intact
from launcher.runs.folder import CHECKPOINTS, MODEL_STEP, read_json
from launcher.runs.weights import ChosenWeights

_CALLED = ("loss", "encode", "batch_loss", "make_batch", "count", "collate", "predict", "summarize")


@dataclass
class _Uses:
    """Attributes by their bare names, whichever object has them."""

    read: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)  # in place, or by an assignment
    assigned: set[str] = field(default_factory=set)


def needs_on_start(recipe: Recipe, model: torch.nn.Module) -> bool:
    """Whether the hook sets something that evaluation uses. One that only serves training is not called."""
    if is_default(recipe, "on_start"):
        return False
    start = _uses_of(type(recipe), ["on_start"])
    forwards = [_uses_of(kind, ["forward"]) for kind in {type(each) for each in model.modules()}]
    return any(name.startswith("register_") and "backward" not in name for name in start.read) or any(
        (start.changed - {"progress"}) & each.read or start.assigned & each.changed
        for each in (_uses_of(type(recipe), _CALLED), *forwards)
    )


def require_no_changed_values(weights: ChosenWeights, recipe: Recipe, model: torch.nn.Module, context: Context) -> None:
    """For weights whose checkpoint is gone. An attribute that is only counted up or added to does not matter."""
    names = read_json(weights.run / MODEL_STEP).get("changed", [])
    if not names and (other := latest_intact(weights.run / CHECKPOINTS, lambda text: None)):
        names = changed_names(LoadedCheckpoint(other, context).ranks[0].get(VALUES, {}))
    owners = {"recipe": recipe} | {f"model.{name}".rstrip("."): each for name, each in model.named_modules()}

    def is_read(name: str) -> bool:
        if not (path := max((each for each in owners if name.startswith(f"{each}.")), key=len, default="")):
            return False  # It is a callback's.
        attribute = name.removeprefix(f"{path}.").partition(".")[0]
        read = _uses_of(type(recipe), _CALLED).read | _uses_of(type(owners[path]), ["forward"]).read
        return attribute in read or attribute.endswith("_hooks")

    if needed := list(filter(is_read, names)):
        why = f"It has {', '.join(needed[:5])}, which training has changed, and which the recipe or the model reads."
        raise refusal(f"the checkpoint of step {weights.step} is gone", why, f"Restore it from a copy. {OR_ALLOW_LOSS}")


def _uses_of(kind: type, methods: Iterable[str]) -> _Uses:
    """What these methods use, and the methods that they name."""
    pending, uses = list(methods), _Uses()
    for name in pending:  # It grows.
        for base in kind.__mro__:
            function = vars(base).get(name)
            function = function.fget if isinstance(function, property) else function
            if inspect.isfunction(function):
                found = _uses_in(inspect.unwrap(function))
                pending += found.read - uses.read
                uses = _Uses(uses.read | found.read, uses.changed | found.changed, uses.assigned | found.assigned)
    return uses


def _uses_in(function: object) -> _Uses:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))  # type: ignore[arg-type]
    except (OSError, SyntaxError, TypeError):
        names = set(getattr(getattr(function, "__code__", None), "co_names", ()))
        return _Uses(names, names, names)
    written = set()
    for node in nodes:
        # As in `self.history.append(x)`, and in `self.counts[key] += 1`.
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            written |= set(ast.walk(getattr(node.value.func, "value", ast.Pass())))
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            written |= {node, *ast.walk(node.value)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    return _Uses(
        read={node.attr for node in attributes if node not in written},
        changed={node.attr for node in attributes if node in written},
        assigned={node.attr for node in attributes if isinstance(node.ctx, ast.Store)},
    )
