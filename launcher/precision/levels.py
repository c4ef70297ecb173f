"""The precision of a run: one object that prepares the model and sets up its forward passes."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from launcher.config import op_lists
from launcher.config.amp import DTYPES, AMPConfig, casts, dtype_of, uses_fp8
from launcher.distributed import accelerator
from launcher.errors import Problem, Refusal, nearest
from launcher.precision import casting, cpu_kernels, float8, modules, registry
from launcher.precision.dtype_errors import explain_dtype_error, explain_widened_weights
from launcher.precision.policy import FLOAT8_LINEAR, policy_for
from launcher.torch_private import cpu_has

TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

# Some torch releases cache a cast made under no_grad and reuse it later, which silently drops that weight's gradient.
# 2.13 is the first release in which we have checked that this does not happen.
_CACHE_CASTS = torch.__version__ >= "2.13"

_serial = itertools.count()
_cpu_has = cache(cpu_has)


def warm() -> None:
    """Fills the caches that do not depend on any setting. It starts no threads and does not initialize CUDA."""
    casting.warm()
    cpu_kernels.originals()
    # The first registration imports a good part of torch.fx.
    torch.library.Library("aten", "IMPL")


def native_dtypes(device: torch.device) -> dict[str, bool]:
    """Whether the device has instructions for "fp16" and for "bf16"."""
    if accelerator.is_gpu(device):
        return {name: has for name, has in accelerator.gpu_formats(device).items() if name in DTYPES}
    return {name: _cpu_has(name) for name in DTYPES}


def choose_dtype(amp: AMPConfig, device: torch.device) -> AMPConfig:
    """Fills in the dtype that `allow_mix_precision` leaves to the hardware."""
    return amp if amp.dtype else dataclasses.replace(amp, dtype="bf16" if native_dtypes(device)["bf16"] else "fp16")


def resolve_amp(amp: AMPConfig, device: torch.device) -> AMPConfig:
    """`amp` with its dtype and scale chosen. Refuses what this device or this torch cannot do."""
    amp = choose_dtype(amp, device)
    if not casts(amp):
        return amp
    problems = op_lists.check_moves(amp.ops) or _unknown_ops(amp)
    if accelerator.is_gpu(device) and not (native := native_dtypes(device))[str(amp.dtype)]:
        fix = "Use amp.level=O0."
        if native["fp16"]:
            mode = (amp.precision_mode or "").replace("bf16", "fp16")
            fix = f"Use amp.dtype=fp16{f' amp.precision_mode={mode}' if mode else ''}, or amp.level=O0."
        what = f"amp.dtype={amp.dtype} on {accelerator.gpu_name(device)}"
        problems.append(Problem(what, f"This GPU has no {amp.dtype} instructions.", fix))
    problems += float8.float8_problems(device) if amp.fp8 else []
    if problems:
        raise Refusal(*problems)
    return amp


def _unknown_ops(amp: AMPConfig) -> list[Problem]:
    problems = []
    for op, name in op_lists.moved(amp.ops).items():
        if casting.overloads(op):
            continue
        what, known = f"amp.ops.{name} names {op}", casting.names_in_torch()
        if op in known:
            why = "It takes no tensors, or changes or aliases them, so it cannot be cast."
            problems.append(Problem(what, why, "Remove it, or name the module that calls it in amp.keep_fp32."))
            continue
        guess = nearest(op, (other for other in known if "::" in other or other in op_lists.LIST_OF))
        fix = (f"Did you mean {guess}? " if guess else "") + "A custom op must be defined when the recipe is imported."
        problems.append(Problem(what, f"Torch {torch.__version__} has no such op.", fix))
    return problems


class Precision:
    """Runs a model at the level, dtype and mode of `amp`.

    Several may be used in turn, if each one's backward pass ends before the next one's forward pass starts.
    """

    def __init__(self, amp: AMPConfig, device: torch.device) -> None:
        self.amp = resolve_amp(amp, device)
        self.device = device
        self.dtype_name = dtype_of(self.amp)
        self.dtype = TORCH_DTYPES[self.dtype_name]
        self.policy = policy_for(self.amp, casting.unlisted_ops() if casts(self.amp) else frozenset())
        owner = f"{self.policy.tag}-{next(_serial)}"
        low_model = self.amp.level in ("O2", "O3")
        self._scope = modules.Scope(owner, device.type, self.dtype, low_model, low_model and self.amp.round_inputs)
        self._model: torch.nn.Module | None = None
        self.note = ""  # for the user, about what `apply` has done

    def apply(self, model: torch.nn.Module, round_weights: bool = True) -> None:
        """Prepares the model, once it is on its device. At O2 and O3 this rounds its weights, in place."""
        self._model = model
        kept = modules.kept_modules(model, self.amp.keep_fp32) if self.amp.enabled else set()
        in_float8: set[torch.nn.Module] = set()
        if uses_fp8(self.amp):
            in_bf16 = modules.kept_modules(model, self.amp.keep_bf16, "amp.keep_bf16")
            in_float8, self.note = float8.choose_layers(model, kept | in_bf16)
        modules.prepare(model, self._scope, str(self.amp.level), kept, in_float8, round_weights)

    @contextmanager
    def forward(self, observer: casting.Observer | None = None) -> Iterator[None]:
        """The context for a forward pass and its loss. The backward pass belongs outside it."""
        if self.dtype is torch.float32:
            try:
                yield
            except RuntimeError as error:
                if self._scope.forwards and (explained := explain_widened_weights(error)):
                    raise explained from error
                raise
            return
        scope = self._scope
        if observer or registry.installed.owner != scope.owner:
            self._install(observer)
        nested, scope.in_forward = scope.in_forward, True
        if not nested:
            for forward in scope.forwards:
                forward.was_outermost = False
        try:
            with torch.autocast(scope.device_type, self.dtype, cache_enabled=_CACHE_CASTS):
                yield
        except (RuntimeError, ValueError) as error:
            if self._model is not None and (explained := explain_dtype_error(error, self._model, self.amp)):
                raise explained from error
            raise
        finally:
            scope.in_forward = nested
            if observer:
                self._install(None)

    def close(self) -> None:
        """Undoes everything but the rounding of the weights."""
        modules.release(self._scope)
        if registry.installed.owner == self._scope.owner:
            registry.uninstall()

    def _install(self, observer: casting.Observer | None) -> None:
        kind = self.device.type
        if uses_fp8(self.amp):
            product = float8.float8_product()
            self._scope.float8_product = observer(FLOAT8_LINEAR, product) if observer else product
        kernels = casting.kernels(self.policy, kind, self.dtype, observer)
        fast = cpu_kernels.kernels(self.dtype, native_dtypes(self.device)[self.dtype_name]) if kind == "cpu" else []
        registry.install(self._scope.owner, self.policy.tag, casting.KEYS[kind], kernels, fast)
