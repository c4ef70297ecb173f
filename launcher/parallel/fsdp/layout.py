"""Which parameters are sharded together, and which stay whole on every rank."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import nn

from launcher.precision.casting import CASTABLE
from launcher.precision.levels import Precision
from launcher.precision.modules import fp32_modules

# These change their weights' values or memory in a pass, get sparse gradients, or keep their weights outside Python.
_NOT_SHARDED = (nn.RNNBase, torch.jit.ScriptModule)


def group_parameters(
    model: nn.Module, blocks: Sequence[nn.Module], precision: Precision
) -> dict[nn.Module | None, list[nn.Parameter]]:
    """The parameters to shard, by the block that gathers them. The key None has those that a whole pass holds.

    The inner blocks come first. A weight that is tied to one outside its block goes to None.
    """
    owners: dict[nn.Parameter, set[nn.Module | None]] = {}
    whole = {p for module in model.modules() if _stays_whole(module) for p in module.parameters()}
    for parameter, block in _uses(model, None, set(blocks) - {model}):
        if parameter not in whole and _can_shard(parameter):
            owners.setdefault(parameter, set()).add(block)
    groups: dict[nn.Module | None, list[nn.Parameter]] = {block: [] for block in [*reversed(blocks), None]}
    for parameter, of_parameter in owners.items():
        groups[of_parameter.pop() if len(of_parameter) == 1 else None].append(parameter)
    in_fp32 = fp32_parameters(model, precision)
    uniform = {block: _of_one_dtype(parameters, in_fp32) for block, parameters in groups.items()}
    return {block: parameters for block, parameters in uniform.items() if parameters or block is None}


def fp32_parameters(model: nn.Module, precision: Precision) -> set[nn.Parameter]:
    """At O2, the parameters that a forward pass gets without rounding."""
    if precision.amp.level != "O2":
        return set()
    kept = {p for module in fp32_modules(model, precision.amp.keep_fp32) for p in module.parameters(recurse=False)}
    return kept | {parameter for parameter in model.parameters() if parameter.dtype not in CASTABLE}


def _uses(
    module: nn.Module, block: nn.Module | None, blocks: Collection[nn.Module]
) -> Iterator[tuple[nn.Parameter, nn.Module | None]]:
    """Each parameter with the innermost block around it, once for each place where it stands."""
    block = module if module in blocks else block
    yield from ((parameter, block) for parameter in module.parameters(recurse=False))
    for child in module.children():
        yield from _uses(child, block, blocks)


def _stays_whole(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return module.sparse or module.max_norm is not None
    return isinstance(module, _NOT_SHARDED)


def _can_shard(parameter: nn.Parameter) -> bool:
    is_ordinary = type(parameter) is nn.Parameter and parameter.layout is torch.strided
    return is_ordinary and parameter.is_floating_point() and parameter.dim() > 0 and parameter.numel() > 0


def _of_one_dtype(parameters: list[nn.Parameter], in_fp32: set[nn.Parameter]) -> list[nn.Parameter]:
    """FSDP2 needs one dtype for the gradients of a block. The parameters of the rarer dtypes stay whole."""
    if not in_fp32.issuperset(parameters):
        parameters = [parameter for parameter in parameters if parameter not in in_fp32]
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
    return [p for p in parameters if not p.requires_grad or p.dtype is sizes.most_common(1)[0][0]]
