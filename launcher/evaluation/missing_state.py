"""Weights whose checkpoint is gone are not used with the first value of an attribute that training has changed."""

import ast
import inspect
import textwrap
from collections.abc import Iterable

import torch

from launcher.api.recipe import Recipe
from launcher.build.kept_values import OR_ALLOW_LOSS, VALUES, changed_names
from launcher.checkpoint.loaded import LoadedCheckpoint
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.runs.checkpoints import latest_intact
from launcher.runs.folder import CHECKPOINTS, MODEL_STEP, read_json
from launcher.runs.weights import ChosenWeights

_CALLED = ("loss", "encode", "batch_loss", "make_batch", "count", "collate", "predict", "summarize")


def require_no_changed_values(weights: ChosenWeights, recipe: Recipe, model: torch.nn.Module, context: Context) -> None:
    """An attribute that is only counted up or added to does not matter."""
    names = read_json(weights.run / MODEL_STEP).get("changed", [])
    if not names and (other := latest_intact(weights.run / CHECKPOINTS, lambda text: None)):
        names = changed_names(LoadedCheckpoint(other, context).ranks[0].get(VALUES, {}))
    owners = {"recipe": recipe} | {f"model.{name}".rstrip("."): each for name, each in model.named_modules()}

    def is_read(name: str) -> bool:
        if not (path := max((each for each in owners if name.startswith(f"{each}.")), key=len, default="")):
            return False  # It is a callback's.
        attribute = name.removeprefix(f"{path}.").partition(".")[0]
        read = _read_by(type(recipe), _CALLED) | _read_by(type(owners[path]), ["forward"])
        return attribute in read or attribute.endswith("_hooks")

    if needed := list(filter(is_read, names)):
        why = f"It has {', '.join(needed[:5])}, which training has changed, and which the recipe or the model reads."
        raise refusal(f"the checkpoint of step {weights.step} is gone", why, f"Restore it from a copy. {OR_ALLOW_LOSS}")


def _read_by(kind: type, methods: Iterable[str]) -> set[str]:
    """The attributes that these methods read, and the methods that they name."""
    pending, read = list(methods), set[str]()
    for name in pending:  # It grows.
        for base in kind.__mro__:
            function = vars(base).get(name)
            function = function.fget if isinstance(function, property) else function
            if inspect.isfunction(function):
                new = _read_in(inspect.unwrap(function)) - read
                read |= new
                pending += new
    return read


def _read_in(function: object) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))  # type: ignore[arg-type]
    except (OSError, SyntaxError, TypeError):
        return set(getattr(getattr(function, "__code__", None), "co_names", ()))
    written = set()
    for node in nodes:
        # As in `self.history.append(x)`, and in `self.counts[key] += 1`.
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            written |= set(ast.walk(getattr(node.value.func, "value", ast.Pass())))
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            written |= {node, *ast.walk(node.value)}
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in written}
