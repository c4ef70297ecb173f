"""Which hooks of a LightningModule or a LightningDataModule are called, and refusing all others by name."""

import inspect
import sys
from functools import cache
from inspect import Parameter
from typing import Any

from launcher.build.adapter import lightning_base
from launcher.errors import Problem, Refusal, refusal

_MOMENTS = ("start", "end", "epoch_start", "epoch_end", "batch_start", "batch_end")
_CALLED = {
    *(f"on_{stage}_{moment}" for stage in ("train", "validation", "test") for moment in _MOMENTS),
    *("on_fit_start", "on_fit_end", "configure_model", "configure_optimizers"),
    *("on_before_batch_transfer", "on_after_batch_transfer", "on_save_checkpoint", "on_load_checkpoint"),
}
_OF_THE_STEP = ("backward", "optimizer_step", "optimizer_zero_grad", "clip_gradients")
_GRADIENTS = "Remove it. Each step's record has grad_norm, and on_train_batch_end can read the gradients."
# Lightning 2 does not call these either.
_REMOVED = [f"{stage}_{moment}_end" for stage in ("training", "validation", "test") for moment in ("step", "epoch")]
_FIXES = {
    "optimizer_step": "Set the rates in on_train_batch_start or on_train_batch_end, or return a scheduler.",
    "on_before_zero_grad": "Move its code to on_train_batch_end.",
    **dict.fromkeys(("on_after_backward", "on_before_optimizer_step"), _GRADIENTS),
    "configure_gradient_clipping": "Remove it, and use clip_norm.",
    "configure_callbacks": "Remove it. The launcher has its own callbacks, best weights and early_stop.patience.",
    **dict.fromkeys(_REMOVED, "Lightning 2 has removed it too. Use a hook such as on_validation_epoch_end."),
}
NOT_SERVED = "recipe=lightning cannot serve that."


def overrides(owner: Any, hook: str) -> bool:
    return hook in vars(owner) or _class_overrides(type(owner), hook)  # type: ignore[arg-type]


@cache
def _class_overrides(kind: type, hook: str) -> bool:
    base = lightning_base(kind) or lightning_base(kind, "LightningDataModule")
    return inspect.getattr_static(kind, hook, None) is not inspect.getattr_static(base, hook, None)


def call(method: Any, *arguments: Any, compiled: Any = None) -> Any:
    """As in Lightning, a step need not take `batch_idx`, nor a hook `dataloader_idx`."""
    # The cache must not keep a module alive.
    taken = _cached_positionals(method.__func__) - 1 if inspect.ismethod(method) else _positionals(method)
    return (compiled or method)(*arguments[:taken])


def _positionals(function: Any) -> int:
    kinds = [each.kind for each in inspect.signature(function).parameters.values()]
    return sys.maxsize if Parameter.VAR_POSITIONAL in kinds else sum(kind < Parameter.VAR_POSITIONAL for kind in kinds)


_cached_positionals = cache(_positionals)


def require_served(module: Any, data: Any, aggregation_frequency: int) -> None:
    """`data` may be None. The hooks of `predict` are checked by `require_served_in_predict`."""
    name = type(module).__name__
    if module is None or not lightning_base(type(module)):
        what = "recipe.module is missing" if module is None else f"recipe.module is a {name}"
        raise refusal(what, "recipe=lightning trains a LightningModule.", "Use recipe.module._target_=FILE.py:CLASS.")
    if data is not None and not lightning_base(type(data), "LightningDataModule"):
        fix = "Name one, or leave it out if the module has train_dataloader."
        raise refusal(f"recipe.data is a {type(data).__name__}", "That is not a LightningDataModule.", fix)
    problems = [
        Problem(f"{type(owner).__name__}.{hook}", "recipe=lightning would not call it.", _FIXES.get(hook, "Remove it."))
        for owner, kind in ((module, "LightningModule"), (data, "LightningDataModule"))
        if owner is not None
        for hook in [*_hooks_of(lightning_base(type(owner), kind)), *_REMOVED]
        if hook not in _CALLED and not hook.startswith("on_predict") and overrides(owner, hook)
    ]
    if not module.automatic_optimization:
        why = "With manual optimization the module steps its optimizers, and here the launcher must."
        fix = "Write a launcher.Recipe with one Phase for each optimizer, as recipe=gan does."
        problems.append(Problem(f"{name}.automatic_optimization=False", why, fix))
    if _class_overrides(type(module), "log"):  # type: ignore[arg-type]
        fix = "Give your method another name, and call self.log in it."
        problems.append(Problem(f"{name}.log", "recipe=lightning puts its own in that place.", fix))
    for hook in ("training_step", "configure_optimizers"):
        if not overrides(module, hook):
            problems.append(Problem(f"{name} has no {hook}", "Lightning needs it too.", "Define it."))
    for hook in ("training_step", "validation_step", "test_step"):
        parameters = inspect.signature(getattr(module, hook)).parameters
        for parameter in parameters.keys() & {"dataloader_iter", "optimizer_idx"}:
            problems.append(Problem(f"{name}.{hook}({parameter})", NOT_SERVED, "Take the batch and batch_idx."))
    for hook in ("on_train_batch_start", "on_train_batch_end"):
        if aggregation_frequency > 1 and overrides(module, hook):
            why = "It would have to run between the batches of a step, and hooks run between steps."
            fix = "Use a larger global_batch_size with micro_batch_size instead."
            problems.append(Problem(f"{name}.{hook} with aggregation_frequency={aggregation_frequency}", why, fix))
    if problems:
        raise Refusal(*problems)


def require_served_in_predict(module: Any) -> None:
    for hook in _hooks_of(lightning_base(type(module))):
        if hook.startswith("on_predict") and overrides(module, hook):
            raise refusal(f"{type(module).__name__}.{hook}", "predict calls only predict_step.", "Remove it.")


def _hooks_of(base: Any) -> list[str]:
    """This also finds the hooks that a later release of Lightning adds."""
    methods = (name for name in dir(base) if inspect.isfunction(inspect.getattr_static(base, name)))
    return [name for name in methods if name.startswith(("on_", "configure_")) or name in _OF_THE_STEP]
