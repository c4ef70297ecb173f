"""The precision settings behind `amp.*`."""

import math
from dataclasses import dataclass, field
from typing import Any

from launcher.config.setting import COUNT, Allowed, setting

LEVELS = ("O0", "O1", "O2", "O3")
DTYPES = ("fp16", "bf16")
OP_LISTS = ("low", "fp32", "follow", "widest")

# Each precision mode with the dtype that it requires. None leaves the choice to `amp.dtype` or the hardware.
MODES: dict[str, str | None] = {
    "must_keep_origin_dtype": None,
    "force_fp16": "fp16",
    "force_fp32": "fp16",
    "allow_fp32_to_fp16": "fp16",
    "allow_fp32_to_bf16": "bf16",
    "allow_mix_precision": None,
    "allow_mix_precision_fp16": "fp16",
    "allow_mix_precision_bf16": "bf16",
}

_SCALE = Allowed("a number from 1e-30 to 1e30", lambda value: 1e-30 <= value <= 1e30)
_DTYPE_SPELLINGS = {"float16": "fp16", "half": "fp16", "f16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class OpMoves:
    """Ops to move into each list, such as `softmax` or `my_library::my_op`."""

    low: list[str] = field(default_factory=list, metadata={"on_resume": "reported"})
    """Ops whose inputs O1 casts to `amp.dtype`."""
    fp32: list[str] = field(default_factory=list, metadata={"on_resume": "reported"})
    """Ops whose inputs O1 casts to fp32."""
    follow: list[str] = field(default_factory=list, metadata={"on_resume": "reported"})
    """Ops whose inputs O1 leaves as they are."""
    widest: list[str] = field(default_factory=list, metadata={"on_resume": "reported"})
    """Ops whose inputs O1 casts to the widest among them."""


@dataclass(frozen=True)
class AMPConfig:
    """How a model is cast and its loss scaled. `AMPConfig()` is off.

    A field that is left at None is derived from the others. The one exception is `allow_mix_precision` with no
    dtype: its dtype and scale stay None until the device is known.
    """

    enabled: bool | None = None
    """false turns AMP off, whatever the preset is. true alone means O1."""
    level: str | None = setting(None, LEVELS, "reported")
    """What is cast: nothing, each op, the model beside fp32 master weights, or all. A dtype alone means O1."""
    dtype: str | None = setting(None, DTYPES, "reported")
    """The low dtype: by default fp16, and bf16 with `amp.fp8`."""
    dynamic_loss_scaling: bool | None = setting(None, on_resume="reported")
    """With false, the loss scale stays at `init_scale`. By default true in fp16, except at O3."""
    init_scale: float | None = setting(None, _SCALE, "reported", example=65536)
    """The first loss scale: by default 65536, and 1 for bf16 and O3."""
    growth_factor: float = setting(2.0, Allowed("a finite number above 1", lambda value: 1 < value < math.inf))
    """Multiplies the scale after `growth_interval` steps in a row without an overflow."""
    backoff_factor: float = setting(0.5, Allowed("a number between 0 and 1", lambda value: 0 < value < 1))
    """Multiplies the scale after `hysteresis` overflows."""
    growth_interval: int = setting(2000, COUNT)
    """The steps without an overflow after which the scale grows."""
    min_scale: float = setting(1.0, _SCALE, "reported")
    """The smallest loss scale."""
    max_scale: float = setting(2.0**24, _SCALE, "reported")
    """The largest loss scale."""
    hysteresis: int = setting(1, COUNT)
    """The overflows after which the scale falls."""
    max_skips: int = setting(50, COUNT, "free")
    """The run fails after this many skipped steps in a row."""
    precision_mode: str | None = setting(None, tuple(MODES), "reported")
    """One of MindSpore's precision modes, which is a preset for the op lists of O1."""
    ops: OpMoves = field(default_factory=OpMoves)
    keep_fp32: list[str] = field(default_factory=list, metadata={"on_resume": "reported"})
    """Modules that stay in fp32, as shell-style patterns for the names of `named_modules()`."""
    fp8: bool = setting(False, on_resume="reported")
    """Runs the matrix products of linear layers in float8, and all else in bf16."""
    keep_bf16: list[str] = field(default_factory=list, metadata={"on_resume": "reported"})
    """Layers that stay out of float8, as patterns like those of `keep_fp32`."""
    widen_weights: bool = setting(True, on_resume="reported")
    """Converts weights that come in 16 bits to fp32 before training. With false, small updates are lost."""
    round_inputs: bool = setting(False, on_resume="reported")
    """At O2 and O3, rounds all the model's inputs to `amp.dtype`, also targets and others that no 16-bit op takes."""

    def __post_init__(self) -> None:
        def put(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        if isinstance(self.ops, dict):
            put("ops", OpMoves(**self.ops))
        if self.precision_mode is not None:
            put("precision_mode", self.precision_mode.lower())
        if self.dtype is not None:
            name = str(self.dtype).lower().removeprefix("torch.")
            put("dtype", _DTYPE_SPELLINGS.get(name, name))
        asked = self.enabled or self.dtype or self.precision_mode or self.fp8
        put("level", str(self.level).upper() if self.level is not None else "O1" if asked else "O0")
        if self.enabled is False and self.level in LEVELS:
            put("level", "O0")
        put("enabled", self.level != "O0")

        if self.dtype is None:
            if self.precision_mode == "allow_mix_precision":
                return
            put("dtype", MODES.get(self.precision_mode or "") or ("bf16" if self.fp8 else "fp16"))
        scaled = self.dtype == "fp16" and self.level != "O3" and self.precision_mode != "must_keep_origin_dtype"
        if self.dynamic_loss_scaling is None:
            put("dynamic_loss_scaling", scaled)
        if self.init_scale is None:
            usual = min(max(65536.0, self.min_scale), self.max_scale)
            put("init_scale", usual if scaled or self.dynamic_loss_scaling else 1.0)

    @classmethod
    def default(cls) -> "AMPConfig":
        """O1 in fp16 with a dynamic loss scale: the preset `amp=default`."""
        return cls(enabled=True, dtype="fp16")

    @classmethod
    def bf16(cls) -> "AMPConfig":
        """O1 in bf16, which needs no loss scale: the preset `amp=bf16`."""
        return cls(enabled=True, dtype="bf16")

    @classmethod
    def fp16_static(cls, scale: float = 65536.0) -> "AMPConfig":
        """O1 in fp16 with a fixed loss scale: the preset `amp=fp16_static`."""
        return cls(enabled=True, dtype="fp16", dynamic_loss_scaling=False, init_scale=float(scale))


def casts(amp: AMPConfig) -> bool:
    """Whether any op runs in a low-precision dtype."""
    return amp.level != "O0" and amp.precision_mode != "must_keep_origin_dtype"


def uses_fp8(amp: AMPConfig) -> bool:
    return amp.fp8 and casts(amp)


def lowest_dtype(amp: AMPConfig) -> str:
    """As `dtype_of`, but "fp8" if the linear layers compute in that."""
    return "fp8" if uses_fp8(amp) else dtype_of(amp)


def dtype_of(amp: AMPConfig) -> str:
    """The dtype that the model computes in. `amp.dtype` must be known by now."""
    return str(amp.dtype) if casts(amp) else "fp32"
