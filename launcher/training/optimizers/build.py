"""Building the optimizers and schedulers of a recipe's phases from the config."""

from typing import Any

import torch

from launcher.config.schema import Config
from launcher.config.targets import arguments_of
from launcher.distributed import accelerator
from launcher.errors import refusal
from launcher.training.classes import check_call, load_class
from launcher.training.engine import PhaseSpec
from launcher.training.optimizers.schedule import build_scheduler
from launcher.training.recipe import Phase

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def build_phases(phases: list[Phase], config: Config, device: torch.device, steps: int | None) -> list[PhaseSpec]:
    """Each phase with its optimizer and scheduler. `steps` is the length of the schedule, if it is known."""
    optimizers = [_build_optimizer(phase, config, device) for phase in phases]
    specs = []
    for phase, optimizer in zip(phases, optimizers, strict=True):
        scheduler = build_scheduler(optimizer, config.scheduler, steps and max(1, steps // phase.every))
        specs.append(PhaseSpec(phase.name, optimizer, scheduler, phase.loss, phase.every))
    return specs


def optimizer_class(config: Config) -> Any:
    kind = load_class("optimizer", config.optimizer["_target_"])
    check_call("optimizer", kind, arguments_of(config.optimizer), supplied=1)
    return kind


def _build_optimizer(phase: Phase, config: Config, device: torch.device) -> torch.optim.Optimizer:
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
        return phase.optimizer(groups)
    kind = optimizer_class(config)
    arguments = {key: tuple(v) if isinstance(v, list) else v for key, v in arguments_of(config.optimizer).items()}
    floats = all(torch.is_tensor(p) and p.is_floating_point() for group in groups for p in group["params"])
    if accelerator.is_gpu(device) and kind in _FUSED and floats and {"fused", "foreach"}.isdisjoint(arguments):
        arguments["fused"] = True
    try:
        return kind(groups, **arguments)
    except (ValueError, TypeError) as error:
        fix = "Correct its arguments, or the recipe's parameter groups."
        raise refusal(f"optimizer={config.optimizer['_target_']}", f"{error}.", fix) from None
