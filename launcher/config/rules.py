"""The table of what cannot work. It is checked before torch is imported."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.amp import DTYPES, LEVELS, MODES
from launcher.config.op_lists import check_moves
from launcher.config.period import parse_period
from launcher.config.schema import Config, flatten, show
from launcher.errors import Problem, nearest

MAX_SLOTS = 512
MAX_NODES = 4096


@dataclass(frozen=True)
class Range:
    words: str
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Rule:
    """A refused combination. `keys` are shown with their values; `{name}` in the texts is a top-level value."""

    name: str
    keys: tuple[str, ...]
    broken: Callable[[Config], Any]
    why: str
    fix: str


def _whole(low: int, high: int, *words: str) -> Range:
    text = " or ".join([f"a whole number from {low} to {high:,}", *words])
    return Range(text, lambda value: value in words or (isinstance(value, int) and low <= value <= high))


def _is_node_count(value: int | str) -> bool:
    match = re.fullmatch(r"(\d+)(?:\.\.(\d+))?", str(value))
    return match is not None and 1 <= int(match[1]) <= int(match[2] or match[1]) <= MAX_NODES


def _is_address(value: str) -> bool:
    match = re.fullmatch(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):(\d+)", value)
    return match is not None and 0 < int(match[2]) < 65536


_COUNT = _whole(1, 10**15)
_POSITIVE = Range("a finite number above 0", lambda value: 0 < value < math.inf)
_SECONDS = Range("a number of seconds above 0, up to 10,000,000", lambda value: 0 < value <= 1e7)
_SCALE = Range("a number from 1e-30 to 1e30", lambda value: 1e-30 <= value <= 1e30)
_PERIOD = Range("a number of steps, or a period such as 2epochs, 30s or 10m", lambda v: parse_period(v) is not None)

CHOICES: dict[str, tuple[str, ...]] = {
    "device": ("auto", "cpu", "cuda", "simulated"),
    "amp.level": LEVELS,
    "amp.dtype": DTYPES,
    "amp.precision_mode": tuple(MODES),
    "scheduler.name": ("constant", "cosine", "linear", "step"),
    "objective.mode": ("min", "max"),
    "loader.streams": ("auto", "shared", "per_slot"),
    "exchange": ("auto", "ddp", "buffers"),
    "gradient_compression": DTYPES,
    "rules": ("native", "determined"),
}

RANGES: dict[str, Range] = {
    "slots": _whole(1, MAX_SLOTS, "auto"),
    "nodes": Range(f"N or MIN..MAX, from 1 to {MAX_NODES}", _is_node_count),
    "rendezvous": Range("host:port", _is_address),
    "global_batch_size": _whole(1, 2**26),
    "aggregation_frequency": _whole(1, 2**16),
    "micro_batch_size": _whole(1, 2**26, "auto"),
    **{f"max_length.{unit}": _COUNT for unit in ("batches", "steps", "epochs", "records")},
    "scheduler.warmup_steps": _whole(0, 10**15),
    "scheduler.total_steps": _COUNT,
    "scheduler.step_size": _COUNT,
    "scheduler.min_lr": Range("a finite number, 0 or more", lambda value: 0 <= value < math.inf),
    "scheduler.gamma": Range("a number above 0, up to 1", lambda value: 0 < value <= 1),
    "clip_norm": _POSITIVE,
    "amp.init_scale": _SCALE,
    "amp.min_scale": _SCALE,
    "amp.max_scale": _SCALE,
    "amp.growth_factor": Range("a finite number above 1", lambda value: 1 < value < math.inf),
    "amp.backoff_factor": Range("a number between 0 and 1", lambda value: 0 < value < 1),
    "amp.growth_interval": _COUNT,
    "amp.hysteresis": _COUNT,
    "amp.max_skips": _COUNT,
    "seed": _whole(0, 2**64 - 1),
    "loader.workers": _whole(0, 256),
    "early_stop.patience": _COUNT,
    "ema.decay": Range("a number from 0 to below 1", lambda value: 0 <= value < 1),
    "validate.every": _PERIOD,
    "checkpoint.every": _PERIOD,
    "checkpoint.keep": _COUNT,
    "max_restarts": _whole(0, 10**9),
    "timeout": _SECONDS,
    "startup_timeout": _SECONDS,
    "grace_seconds": Range("a number of seconds from 0 to 10,000,000", lambda value: 0 <= value <= 1e7),
    "bucket_mb": Range("a number above 0, up to 100,000", lambda value: 0 < value <= 1e5),
    "simulated_memory_gb": Range("a number above 0, up to 1,000,000", lambda value: 0 < value <= 1e6),
}

PATHS = ("script", "init_from", "resume")


def _many_slots(config: Config) -> bool:
    return config.node_range[1] > 1 or (isinstance(config.slots, int) and config.slots > 1)


def needs_flat_buffers(config: Config) -> bool:
    """Whether the job needs something that DistributedDataParallel cannot do."""
    return config.amp.level == "O2" or config.reproducible or config.micro_batch_size == "auto"


RULES = (
    Rule(
        "o3-aggregation",
        ("amp.level", "aggregation_frequency"),
        lambda c: c.amp.level == "O3" and c.aggregation_frequency > 1,
        "O3 keeps gradients in low precision, where small ones vanish as they are added up.",
        "Use amp.level=O2, or aggregation_frequency=1.",
    ),
    Rule(
        "determined-aggregation",
        ("rules", "amp.level", "aggregation_frequency", "slots"),
        lambda c: c.rules == "determined" and c.amp.enabled and c.aggregation_frequency > 1 and _many_slots(c),
        "Determined does not support mixed precision (AMP) with aggregation_frequency > 1 on more than one slot.",
        "Use aggregation_frequency=1, amp.level=O0 or slots=1; or rules=native, where it runs.",
    ),
    Rule(
        "mode-level",
        ("amp.precision_mode", "amp.level"),
        lambda c: c.amp.precision_mode and c.amp.level in ("O2", "O3"),
        "A precision mode casts op by op, which is O1; this level casts the model instead.",
        "Use amp.level=O1, or amp.precision_mode=null.",
    ),
    Rule(
        "mode-dtype",
        ("amp.precision_mode", "amp.dtype"),
        lambda c: c.amp.enabled and MODES.get(c.amp.precision_mode or "") not in (None, c.amp.dtype),
        "This mode fixes another dtype.",
        "Leave amp.dtype out, or choose a mode for that dtype, such as allow_mix_precision_bf16.",
    ),
    Rule(
        "ops-level",
        ("amp.level",),
        lambda c: c.amp.level in ("O2", "O3") and any(vars(c.amp.ops).values()),
        "amp.ops moves ops between the lists, and only O1 runs on the lists.",
        "Use amp.level=O1, or amp.keep_fp32=[MODULE] at O2.",
    ),
    Rule(
        "keep-fp32-o3",
        ("amp.level", "amp.keep_fp32"),
        lambda c: c.amp.level == "O3" and c.amp.keep_fp32,
        "O3 keeps nothing in fp32.",
        "Use amp.level=O2.",
    ),
    Rule(
        "scale-bounds",
        ("amp.init_scale", "amp.min_scale", "amp.max_scale"),
        lambda c: (
            c.amp.enabled
            and c.amp.dynamic_loss_scaling
            and not c.amp.min_scale <= (c.amp.init_scale or 0) <= c.amp.max_scale
        ),
        "A dynamic scale starts between its floor and its ceiling.",
        "Choose amp.min_scale <= amp.init_scale <= amp.max_scale.",
    ),
    Rule(
        "one-length",
        ("max_length.batches", "max_length.steps", "max_length.epochs", "max_length.records"),
        lambda c: sum(amount is not None for amount in vars(c.max_length).values()) > 1,
        "A run has one length.",
        "Keep one unit of max_length.",
    ),
    Rule(
        "micro-batch-size",
        ("micro_batch_size", "global_batch_size"),
        lambda c: isinstance(c.micro_batch_size, int) and c.micro_batch_size > c.global_batch_size,
        "A micro-batch is a part of a batch.",
        "Use micro_batch_size={global_batch_size} or less.",
    ),
    Rule(
        "patience-validation",
        ("early_stop.patience",),
        lambda c: c.early_stop.patience and c.validate.every is None,
        "Patience counts validations, and this run validates only at its end.",
        "Add validate.every=1epochs, or another period.",
    ),
    Rule(
        "sync-batchnorm-cpu",
        ("sync_batchnorm", "device"),
        lambda c: c.sync_batchnorm and c.device == "cpu",
        "PyTorch's synchronised BatchNorm runs on CUDA only.",
        "Use sync_batchnorm=false, or device=cuda or device=simulated.",
    ),
    Rule(
        "sync-batchnorm-idle",
        ("sync_batchnorm", "micro_batch_size", "drop_last"),
        lambda c: c.sync_batchnorm and (c.micro_batch_size == "auto" or not c.drop_last),
        "Synchronised BatchNorm needs every slot in every forward pass, so no slot may be idle or run out of memory.",
        "Use drop_last=true and a fixed micro_batch_size.",
    ),
    Rule(
        "reproducible-slot-free",
        ("reproducible", "micro_batch_size", "sync_batchnorm", "gradient_compression", "loader.streams"),
        lambda c: (
            c.reproducible
            and (
                c.micro_batch_size == "auto"
                or c.sync_batchnorm
                or c.gradient_compression
                or c.loader.streams == "per_slot"
            )
        ),
        "An automatic micro-batch size, synchronised BatchNorm, compression and streams per slot depend on the slots.",
        "Leave those out, or use reproducible=false.",
    ),
    Rule(
        "ddp-cannot",
        ("exchange", "amp.level", "reproducible", "micro_batch_size"),
        lambda c: c.exchange == "ddp" and needs_flat_buffers(c),
        "DDP cannot hold O2's fp32 gradients, sum in a fixed order, or recover from running out of memory.",
        "Use exchange=auto.",
    ),
    Rule(
        "compression-ddp",
        ("gradient_compression", "exchange", "amp.level", "micro_batch_size"),
        lambda c: c.gradient_compression and (c.exchange == "buffers" or c.amp.level == "O3" or needs_flat_buffers(c)),
        "Compression is a DDP hook for fp32 gradients, and this job does not exchange those through DDP.",
        "Use gradient_compression=null, or exchange=auto at O0 or O1 with a fixed micro_batch_size.",
    ),
    Rule(
        "rendezvous-needed",
        ("nodes",),
        lambda c: c.node_range[1] > 1 and not c.rendezvous,
        "Nodes need an address at which to meet. (A range is MIN..MAX: YAML reads 1:2 as the number 62.)",
        "Add rendezvous=HOST:PORT, naming the same node on all of them.",
    ),
    Rule(
        "resume-folder",
        ("resume",),
        lambda c: c.resume == "auto" and c.run_dir is None,
        "There is no folder to continue: that takes run_dir or a SLURM job id.",
        "Add run_dir=FOLDER, or use resume=FOLDER.",
    ),
    Rule(
        "script-arguments",
        ("script_args",),
        lambda c: c.script_args and not c.script,
        "What follows -- goes to a script, and there is none.",
        "Add script=FILE.py, or give a recipe its arguments as recipe.NAME=VALUE.",
    ),
)


def check_rules(config: Config) -> list[Problem]:
    """Every broken rule of the table."""
    values = flatten(config)
    faulty = check_values(values)
    problems = list(faulty.values())
    defaults = flatten(Config())
    for rule in RULES:
        if "nodes" not in faulty and faulty.keys().isdisjoint(rule.keys) and rule.broken(config):
            changed = [key for key in rule.keys if values[key] != defaults[key]] or rule.keys
            first, *rest = (f"{key}={show(values[key])}" for key in changed)
            what = f"{first} with {', '.join(rest)}" if rest else first
            problems.append(Problem(what, rule.why, rule.fix.format(**vars(config)), rule.name))
    if config.amp.enabled:
        problems += check_moves(config.amp.ops)
    return problems


def check_values(values: dict[str, Any]) -> dict[str, Problem]:
    """The values that are wrong by themselves, by their keys."""
    problems = {}
    for key, value in values.items():
        what = f"{key}={show(value)}"
        if value is None:
            continue
        if key in CHOICES and value not in CHOICES[key]:
            problems[key] = Problem(what, f"{key} is one of {', '.join(CHOICES[key])}.", _suggest(key, value))
        elif key in RANGES and not RANGES[key].holds(value):
            problems[key] = Problem(what, "That is out of range.", f"Give {key} {RANGES[key].words}.")
        elif key == "script" and Path(value).is_dir():
            problems[key] = Problem(what, "That is a folder.", "Give the Python file to run.")
        elif key in PATHS and (key, value) != ("resume", "auto") and not Path(value).exists():
            problems[key] = Problem(what, "There is no such file or folder.", "Check the path.")
    return problems


def _suggest(key: str, value: str) -> str:
    if key == "amp.level" and value.isdecimal() and f"O{int(value)}" in LEVELS:
        return f"Did you mean amp.level=O{int(value)}, with the letter O?"
    if key == "amp.dtype" and value in ("fp32", "float32"):
        return "For fp32 use amp.level=O0."
    if key == "device" and value.startswith(("cuda", "gpu")):
        return "Use device=cuda, and choose GPUs with CUDA_VISIBLE_DEVICES."
    guess = nearest(value, CHOICES[key], 0.5)
    return f"Did you mean {key}={guess}?" if guess else f"Use one of them, as in {key}={CHOICES[key][0]}."
