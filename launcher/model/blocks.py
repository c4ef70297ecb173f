"""Finding a model's repeated modules, such as the layers of a transformer."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def repeated_modules(model: nn.Module) -> list[nn.Module]:
    """The outermost modules with parameters that stand in a list beside others of their class, in the model's order.

    What is inside them is not searched, so the experts of a layer are not blocks: an example may skip those.
    """
    return list(dict.fromkeys(_search(model)))


def has_forward(module: nn.Module) -> bool:
    """Whether it can be called. A `ModuleList` or a `ModuleDict` cannot."""
    return type(module).forward is not nn.Module.forward


def _search(parent: nn.Module) -> Iterator[nn.Module]:
    children = [child for child in parent.children() if next(child.parameters(), None) is not None]
    counts = Counter(type(child) for child in children) if _is_list(parent) else Counter()
    for child in children:
        # A model may be configured with one layer, or use the same layer several times.
        is_only_layer = isinstance(parent, nn.ModuleList) and len(children) == 1 and not _is_leaf(child)
        if not has_forward(child) or not (counts[type(child)] > 1 or is_only_layer):
            yield from _search(child)
        elif type(child) is nn.Sequential and (inner := [m for m in _search(child) if not _is_leaf(m)]):
            yield from inner  # a stage of several blocks
        else:
            yield child


def _is_list(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleDict):  # with numbered keys; other keys name different things, such as tasks
        return all(key[-1].isdigit() for key in module)
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None
