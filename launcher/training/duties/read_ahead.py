"""Reading the next step's data while the GPU still works on this step."""

from contextlib import ExitStack
from typing import Any

import torch

from launcher.data.batches import MicroBatch
from launcher.data.step_loader import StepLoader
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.training.duties.duty import Duty
from launcher.training.duties.timing import Timing


class ReadAhead(Duty):
    """The loop calls this object when a step's last pass is queued.

    The data are then read before the update and the hooks, and not after them. That must make no difference, so it
    does nothing if `has_hooks`, or if reading the first step has called the model. Loader workers read early anyway.
    """

    def __init__(self, loader: StepLoader, timing: Timing, has_hooks: bool, context: Context, stack: ExitStack) -> None:
        self._loader, self._timing, self._context = loader, timing, context
        self._is_safe = loader.reads_in_processes or not has_hooks
        self._is_decided = self._has_called_model = False
        self._queued = accelerator.record_event(context.device)  # One event serves all steps.
        self._watching = stack.enter_context(ExitStack())

    def on_start(self, model: torch.nn.Module) -> None:
        modules = set(model.modules())

        def on_call(module: torch.nn.Module, _: object) -> None:
            self._has_called_model |= module in modules

        self._watching.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(on_call))

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        self._has_called_model = False  # One may come before the first step is read.

    def before_step(self, model: torch.nn.Module) -> None:
        if not self._is_decided:
            self._watching.close()
            # An idle rank has read nothing.
            is_unsafe = self._context.sum([self._has_called_model or not self._is_safe])[0]
            self._is_safe, self._is_decided = not is_unsafe, True

    def __call__(self) -> MicroBatch | None:
        """Returns the next micro-batch, if it is read."""
        if self._is_safe:
            self._timing.count_as_compute()
            self._queued.record()
            self._loader.read_ahead()
            if self._queued.query():
                self._timing.count_as_data()
            else:
                self._timing.count_as_device()
        return self._loader.upcoming
