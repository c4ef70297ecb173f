"""Building the optimizers and schedulers of a recipe's phases from the config."""

from collections.abc import Callable
from typing import Any

import torch

from launcher.api.recipe import Phase
from launcher.build.schedule import build_schedule, needs_length
from launcher.config.classes import optimizer_class
from launcher.config.schema import Config
from launcher.config.targets import arguments_of
from launcher.data.recipe_data import RecipeData
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.engine.engine import PhaseSpec
from launcher.errors import refusal
from launcher.optim.built_in_schedules import ScheduleLength
from launcher.optim.new_settings import build_configured
from launcher.parallel.optimizer_list import join_optimizers, parameters_of
from launcher.parallel.reducers.sparse import sparse_weights

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def build_phases(
    model: torch.nn.Module, phases: list[Phase], config: Config, context: Context, data: RecipeData, steps: int | None
) -> list[PhaseSpec]:
    """Each phase with its optimizer and its schedule. `steps` is the length of the schedule, if it is known."""
    sparse = sparse_weights(model)
    optimizers = [_build_optimizer(phase, config, context.device, sparse) for phase in phases]
    run_steps, epochs = data.train.total_steps, config.max_length.epochs
    steps_per_epoch = run_steps / epochs if run_steps and epochs else None
    specs, notes = [], list[str]()
    for phase, optimizer in zip(phases, optimizers, strict=True):
        length = ScheduleLength(steps, phase.every, steps_per_epoch)
        schedule = build_schedule(optimizer, config, length, data.validation is not None, notes.append)
        specs.append(PhaseSpec(phase.name, optimizer, schedule, phase.loss, phase.every))
    if steps and run_steps and run_steps != steps and needs_length(config):
        fix = f"To end both together, set scheduler.total_steps={run_steps}."
        notes.append(f"The schedule spans {steps} steps, and the run has {run_steps}. {fix}")
    for note in dict.fromkeys(notes) if context.rank == 0 else ():
        print(note)
    return specs


def _build_optimizer(phase: Phase, config: Config, device: torch.device, sparse: set[int]) -> torch.optim.Optimizer:
    source = phase.parameters
    listed = (
        [p for p in source.parameters() if p.requires_grad] if isinstance(source, torch.nn.Module) else list(source)
    )
    groups: list[Any] = listed if listed and isinstance(listed[0], dict) else [{"params": listed}]
    groups = [g | {"params": [g["params"]] if torch.is_tensor(g["params"]) else list(g["params"])} for g in groups]
    if not any(group["params"] for group in groups):
        whose = "The model" if phase.name == "main" else f"The phase {phase.name}"
        raise refusal(
            "there is nothing to train", f"{whose} has no parameter that requires a gradient.", "Give it one."
        )
    if phase.optimizer is not None:
        return _build_own_optimizer(phase.name, phase.optimizer, groups)
    kind = optimizer_class(config)
    arguments = {key: tuple(v) if isinstance(v, list) else v for key, v in arguments_of(config.optimizer).items()}
    has_chosen = any(not {"fused", "foreach", "differentiable"}.isdisjoint(each) for each in (arguments, *groups))
    if not has_chosen and _is_faster_fused(kind, [p for group in groups for p in group["params"]], device, sparse):
        arguments["fused"] = True
    try:
        return build_configured(kind, groups, arguments)
    except (ValueError, TypeError) as error:
        fix = "Correct its arguments, or the recipe's parameter groups."
        raise refusal(f"optimizer={config.optimizer['_target_']}", f"{error}.", fix) from None


def _is_faster_fused(kind: Any, parameters: list[Any], device: torch.device, sparse: set[int]) -> bool:
    if kind not in _FUSED or not all(torch.is_tensor(p) and p.is_floating_point() for p in parameters):
        return False
    if not accelerator.is_gpu(device):  # A subclass of Tensor may lack the CPU's kernel.
        return kind is not torch.optim.SGD and all(type(p) is torch.nn.Parameter for p in parameters)
    # Fused SGD cannot update only the rows of a sparse gradient.
    return kind is not torch.optim.SGD or sparse.isdisjoint(map(id, parameters))


def _build_own_optimizer(name: str, build: Callable[[Any], Any], groups: list[Any]) -> torch.optim.Optimizer:
    listed = [parameter for group in groups for parameter in group["params"]]
    built = build(groups)
    optimizer = join_optimizers(built)
    if not hasattr(optimizer, "param_groups"):
        why = f"It returned {type(built).__name__}."
        raise refusal(f"the optimizer of the phase {name}", why, "Return an optimizer, or a list of optimizers.")
    if isinstance(built, list | tuple):
        held = set(map(id, parameters_of(optimizer)))
        if left := [p for p in listed if torch.is_tensor(p) and p.requires_grad and id(p) not in held]:
            why = (
                f"None of them has {len(left)} of the phase's parameters, such as one of shape {tuple(left[0].shape)}."
            )
            fix = "Give each parameter to one optimizer, or leave it out of the phase."
            raise refusal(f"the optimizers of the phase {name}", why, fix)
    return optimizer
