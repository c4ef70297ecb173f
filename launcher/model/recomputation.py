"""What the code around a block may have set for its forward pass, and has undone by the time of the backward pass.

torch's `checkpoint` itself repeats autocast, the default device and the generators.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import backends, nn

from launcher.structure import is_dtensor
from launcher.torch_private import (
    attention_priority,
    parameter_and_hook_dicts,
    parametrization_cache,
    with_parametrization_cache,
)

# Functions that read and write one setting.
Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attributes(owner: Any, *names: str) -> list[Setting]:
    return [(partial(getattr, owner, name), partial(setattr, owner, name)) for name in names]


# The settings that choose a kernel or change its result. An older form of a TF32 setting writes the newer ones too,
# so it comes first.
_SETTINGS: list[Setting] = [
    (backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp),
    (backends.cuda.mem_efficient_sdp_enabled, backends.cuda.enable_mem_efficient_sdp),
    (backends.cuda.math_sdp_enabled, backends.cuda.enable_math_sdp),
    (backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp),
    attention_priority,
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *_attributes(backends.cudnn, "enabled", "benchmark", "deterministic", "allow_tf32"),
    *_attributes(backends.mkldnn, "enabled"),
    *_attributes(backends.cuda.matmul, "fp32_precision"),
    *_attributes(backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    *_attributes(backends.cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    *_attributes(backends.cudnn.rnn, "fp32_precision"),
]


class Surroundings:
    """torch's settings as they are now, and the parameters and forward hooks of `modules`.

    `sdpa_kernel`, `cudnn.flags`, `parametrize.cached` and `functional_call` change those for a while.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._settings = [_read(get) for get, _ in _SETTINGS]
        self._cache = parametrization_cache()
        self._dicts = [(own, dict(own)) for module in modules for own in parameter_and_hook_dicts(module)]

    @contextmanager
    def restored(self) -> Iterator[None]:
        settings = [_read(get) for get, _ in _SETTINGS]
        changed = [(own, then, dict(own)) for own, then in self._dicts if (own or then) and _differ(own, then)]
        _write(self._settings, settings)
        for own, then, _ in changed:
            own.clear()
            own.update(then)
        try:
            with with_parametrization_cache(self._cache):
                yield
        finally:
            _write(settings, self._settings)
            for own, _, now in changed:
                own.clear()
                own.update(now)


def _differ(now: dict[Any, Any], then: dict[Any, Any]) -> bool:
    if now.keys() == then.keys() and all(now[key] is value for key, value in then.items()):
        return False
    # FSDP2 exchanges the parameters of a sharded module by itself.
    return not any(map(is_dtensor, [*now.values(), *then.values()]))


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # An older form of a TF32 setting has no value once only a newer one has been written.
        return None


def _write(values: list[Any], present: list[Any]) -> None:
    if values != present:
        for (get, put), value in zip(_SETTINGS, values, strict=True):
            if value is not None and _read(get) != value:
                put(value)
