"""An optimizer's own step hooks see the same weights and gradients at every level and layout.

An optimizer may update master weights or shards. If torch called its hooks then, they would get flat slices, miss
`.grad` on the model, and lose their changes to 16-bit weights.
"""

from collections.abc import Callable

from torch.optim import Optimizer

from launcher.errors import TrainingError
from launcher.parallel.hook_view import HookView
from launcher.parallel.strategy import ParallelOptimizer
from launcher.torch_private import step_hooks, without_step_hooks


def step_with_hooks(
    view: HookView, parallel: ParallelOptimizer, members: list[Optimizer], *closure: Callable[[], float]
) -> None:
    """`parallel.step` for an optimizer that has hooks. All ranks must call it."""
    if parallel.has_plain_parameters:
        parallel.step(*closure)
        return parallel.replace_gradients([parameter.grad for parameter in parallel.parameters])
    before, after = (
        [(hook, member, (member, *closure)) for member in members for hook in step_hooks(member, when)]
        for when in ("pre", "post")
    )
    if before:
        with view.opened_in_update():
            for hook, member, arguments in before:
                if hook(member, arguments, {}) not in (None, (arguments, {})):
                    raise TrainingError(
                        f"A step pre-hook of {type(member).__name__} has returned other arguments for step(), and the "
                        "launcher cannot pass them on.\n  Let it return None."
                    )
            gradients = [parameter.grad for parameter in parallel.parameters]
        parallel.replace_gradients(gradients)
    with without_step_hooks(members):
        parallel.step(*closure)
    if after:
        with view.opened_in_update():
            for hook, member, arguments in after:
                hook(member, arguments, {})
