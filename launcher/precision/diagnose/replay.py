"""Running a micro-batch again, at the same or another precision, without changing the model or the random state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from launcher.config.amp import AMPConfig
from launcher.distributed import accelerator
from launcher.precision.casting import LOW_DTYPES
from launcher.precision.diagnose.recorder import Origin, Recorder
from launcher.precision.levels import Precision

Run = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Overflow:
    """The result of a replay in which the loss or a gradient was not finite."""

    origin: Origin
    loss_is_finite: bool


@contextmanager
def restoring_state(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Runs eagerly, then restores the random state and the model's buffers, so that all replays start alike."""
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        with accelerator.forked_generators(device), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, name, buffer, value in saved:
            buffer.data = value
            setattr(module, name, buffer)


def replay(model: torch.nn.Module, precision: Precision, run: Run, scale: float) -> Overflow | None:
    """Where the loss or a scaled gradient stops being finite, if one does."""
    recorder = Recorder(model, precision)
    model.zero_grad()
    try:
        with restoring_state(model, precision.device), torch.enable_grad():
            with recorder.watching():
                with precision.forward(recorder.observe):
                    loss = run()
                if not loss.isfinite().all():
                    return Overflow(recorder.origin(loss), loss_is_finite=False)
                if loss.requires_grad:
                    (loss.float() * scale).backward()
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
            origins = [recorder.origin(value) for value in values if not value.isfinite().all()]
            return Overflow(min(origins, key=lambda origin: origin.order), loss_is_finite=True) if origins else None
    finally:
        model.zero_grad()


def replay_under(
    model: torch.nn.Module, amp: AMPConfig, device: torch.device, run: Run, scale: float
) -> Overflow | None:
    """`replay` under other settings than those the model was prepared with."""
    trial = Precision(amp, device)
    weights = [(tensor, tensor.data) for tensor in (*model.parameters(), *model.buffers())]
    try:
        for tensor, data in weights:
            if data.dtype in LOW_DTYPES:
                tensor.data = data.float()
        trial.apply(model)
        return replay(model, trial, run, scale)
    finally:
        trial.close()
        for tensor, data in weights:
            tensor.data = data
