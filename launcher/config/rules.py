"""The checks of a config: each value by itself, and the combinations that cannot work. They need no torch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from launcher.config.amp import LEVELS, MODES, uses_fp8
from launcher.config.lightning import for_rules
from launcher.config.op_lists import check_moves, moved
from launcher.config.schema import ENTRIES, Config, flatten, show
from launcher.config.stores import check_url
from launcher.config.targets import is_module, script_file
from launcher.errors import Problem, nearest
from launcher.object_store import is_url

PATHS = ("script", "init_from", "resume")


@dataclass(frozen=True)
class Rule:
    """A refused combination. The refusal shows the values of `keys`. `{name}` in `fix` becomes that key's value."""

    name: str
    keys: tuple[str, ...]
    broken: Callable[[Config], Any]
    why: str
    fix: str


def _many_slots(config: Config) -> bool:
    return config.node_range[1] > 1 or (isinstance(config.slots, int) and config.slots > 1)


def _torch_release() -> tuple[int, ...]:
    from importlib.metadata import version

    return tuple(int(number) for number in version("torch").split(".")[:2])


def rules_out_ddp(config: Config) -> bool:
    """Whether the job needs something that DistributedDataParallel cannot do."""
    return config.amp.level == "O2" or config.reproducible or config.micro_batch_size == "auto"


RULES = (
    Rule(
        "o3-aggregation",
        ("amp.level", "aggregation_frequency"),
        lambda c: c.amp.level == "O3" and c.aggregation_frequency > 1,
        "O3 divides each batch's gradient by aggregation_frequency in low precision, where small ones underflow.",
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
        "A precision mode casts the inputs of each op, as O1 does. O2 and O3 cast the model instead.",
        "Use amp.level=O1, or amp.precision_mode=null.",
    ),
    Rule(
        "mode-dtype",
        ("amp.precision_mode", "amp.dtype"),
        lambda c: c.amp.enabled and MODES.get(c.amp.precision_mode or "") not in (None, c.amp.dtype),
        "This precision mode requires a different dtype.",
        "Leave amp.dtype out, or choose a mode for that dtype, such as allow_mix_precision_bf16.",
    ),
    Rule(
        "ops-level",
        ("amp.level",),
        lambda c: c.amp.level in ("O2", "O3") and any(vars(c.amp.ops).values()),
        "amp.ops moves ops between the op lists, and only O1 uses those lists.",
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
        "fp8-dtype",
        ("amp.fp8", "amp.dtype"),
        lambda c: uses_fp8(c.amp) and c.amp.dtype == "fp16",
        "Around the float8 products, the model computes in bf16.",
        "Add amp=bf16, or use amp.fp8=false.",
    ),
    Rule(
        "fp8-ops",
        ("amp.fp8", "amp.precision_mode"),
        lambda c: c.amp.enabled and c.amp.fp8 and (c.amp.precision_mode or "linear" in moved(c.amp.ops)),
        "A precision mode, or linear in amp.ops, chooses the dtype of linear layers too.",
        "Leave that out. amp.keep_bf16 and amp.keep_fp32 keep single layers out of float8.",
    ),
    Rule(
        "keep-bf16-fp8",
        ("amp.keep_bf16",),
        lambda c: c.amp.enabled and c.amp.keep_bf16 and not c.amp.fp8 and c.amp.dtype != "bf16",
        "amp.keep_bf16 keeps layers out of float8, and this job uses neither float8 nor bf16.",
        "Add amp=bf16 amp.fp8=true, or use 'amp.keep_bf16=[]'.",
    ),
    Rule(
        "scale-bounds",
        ("amp.init_scale", "amp.min_scale", "amp.max_scale"),
        lambda c: (
            c.amp.enabled
            and c.amp.dynamic_loss_scaling
            and not c.amp.min_scale <= (c.amp.init_scale or 0) <= c.amp.max_scale
        ),
        "A dynamic loss scale must start between its minimum and its maximum.",
        "Choose amp.min_scale <= amp.init_scale <= amp.max_scale.",
    ),
    Rule(
        "one-length",
        ("max_length.batches", "max_length.steps", "max_length.epochs", "max_length.records"),
        lambda c: sum(amount is not None for amount in vars(c.max_length).values()) > 1,
        "The length of a run is given in one unit only.",
        "Keep one unit of max_length.",
    ),
    Rule(
        "micro-batch-size",
        ("micro_batch_size", "global_batch_size"),
        lambda c: isinstance(c.micro_batch_size, int) and c.micro_batch_size > c.global_batch_size,
        "A micro-batch cannot be larger than the batch.",
        "Use micro_batch_size={global_batch_size} or less.",
    ),
    Rule(
        "one-cut",
        ("micro_batch_size", "micro_batch_tokens"),
        lambda c: c.micro_batch_size and c.micro_batch_tokens,
        "A batch is cut either by its number of examples or by their lengths.",
        "Keep one of these keys.",
    ),
    Rule(
        "tokens-cannot",
        ("micro_batch_tokens", "script", "sync_batchnorm"),
        lambda c: c.micro_batch_tokens and (c.script or c.sync_batchnorm),
        "A script cuts its batches itself, and synchronised BatchNorm needs equally many passes on all slots.",
        "Use micro_batch_tokens=null.",
    ),
    Rule(
        "patience-validation",
        ("early_stop.patience",),
        lambda c: c.early_stop.patience and c.validate.every is None,
        "Patience counts validations, and this run validates only at its end.",
        "Add validate.every=1epochs, or another period.",
    ),
    Rule(
        "prune-length",
        ("prune.name", "max_time"),
        lambda c: c.prune.name != "none" and not c.script and c.max_time and not any(vars(c.max_length).values()),
        "A job pauses at a share of its length, and this job has only a time limit.",
        "Add max_length.steps=N, or another length.",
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
        "With micro_batch_size=auto, sync_batchnorm, compression or per-slot streams, results depend on the slots.",
        "Leave those out, or use reproducible=false.",
    ),
    Rule(
        "sharded-streams-auto",
        ("loader.streams", "micro_batch_size"),
        lambda c: c.loader.streams == "sharded" and c.micro_batch_size == "auto",
        "The micro-batch size decides which files each shard has, so it cannot change during the run.",
        "Give micro_batch_size a number.",
    ),
    Rule(
        "sharded-streams-records",
        ("loader.streams", "max_length.records"),
        lambda c: c.loader.streams == "sharded" and c.max_length.records,
        "Shards are read in whole batches, whose size is not known in advance.",
        "Use max_length.batches, max_length.steps or max_length.epochs.",
    ),
    Rule(
        "ddp-cannot",
        ("exchange", "amp.level", "reproducible", "micro_batch_size"),
        lambda c: c.exchange == "ddp" and rules_out_ddp(c),
        "DDP cannot hold O2's fp32 gradients, sum in a fixed order, or recover from running out of memory.",
        "Use exchange=auto.",
    ),
    Rule(
        "compression-ddp",
        ("gradient_compression", "exchange", "amp.level", "micro_batch_size"),
        lambda c: c.gradient_compression and (c.exchange == "buffers" or c.amp.level == "O3" or rules_out_ddp(c)),
        "Compression is a DDP hook for fp32 gradients, and this job does not reduce fp32 gradients with DDP.",
        "Use gradient_compression=null, or exchange=auto at O0 or O1 with a fixed micro_batch_size.",
    ),
    Rule(
        "shard-model-torch",
        ("shard_model",),
        lambda c: c.shard_model and _torch_release() < (2, 13),
        "Before torch 2.13, FSDP2 aborts when a rank does not use a parameter that another rank uses.",
        "Install torch 2.13 or later, or use shard_optimizer=true.",
    ),
    Rule(
        "shard-model-reducer",
        ("shard_model", "exchange", "shard_optimizer", "gradient_compression", "reproducible"),
        lambda c: (
            c.shard_model and (c.exchange != "auto" or c.shard_optimizer or c.gradient_compression or c.reproducible)
        ),
        "FSDP2 shards the optimizer too. It sums the gradients itself, in an order that depends on the slots.",
        "Keep only one of these keys.",
    ),
    Rule(
        "shard-model-auto",
        ("shard_model", "micro_batch_size"),
        lambda c: c.shard_model and c.micro_batch_size == "auto",
        "A slot that runs out of memory while it gathers a block would leave the others waiting.",
        "Give micro_batch_size a number.",
    ),
    Rule(
        "shard-model-o3",
        ("shard_model", "amp.level"),
        lambda c: c.shard_model and c.amp.level == "O3",
        "O3 would add up the shards' gradients in 16 bits, where small ones are lost.",
        "Use amp.level=O2, which also gathers the weights in 16 bits.",
    ),
    Rule(
        "rendezvous-needed",
        ("nodes",),
        lambda c: c.node_range[1] > 1 and not c.rendezvous,
        "Several nodes need a rendezvous address. (Write a range as MIN..MAX: YAML reads 1:2 as the number 62.)",
        "Add rendezvous=HOST:PORT, with the same address on every node.",
    ),
    Rule(
        "resume-folder",
        ("resume",),
        lambda c: c.resume == "auto" and c.run_dir is None and c.upload_to is None,
        "resume=auto needs run_dir, upload_to or a SLURM job id to find the run's folder.",
        "Add run_dir=FOLDER, or use resume=FOLDER.",
    ),
    Rule(
        "script-upload",
        ("script", "upload_to"),
        lambda c: c.script and c.upload_to,
        "A script writes its own files, so the launcher cannot tell when one of its checkpoints is complete.",
        "Let the script upload its files, or turn it into a recipe.",
    ),
    Rule(
        "script-arguments",
        ("script_args",),
        lambda c: c.script_args and not c.script,
        "Arguments after -- are passed to a script, and this job has no script.",
        "Add script=FILE.py, or give a recipe its arguments as recipe.NAME=VALUE.",
    ),
)


def check_rules(config: Config) -> list[Problem]:
    """Every value that is not allowed, and every broken rule."""
    config = for_rules(config)
    values = flatten(replace(config, scheduler=config.schedule))
    invalid = check_values(values)
    problems = list(invalid.values())
    defaults = flatten(Config())
    for rule in RULES:
        if "nodes" not in invalid and invalid.keys().isdisjoint(rule.keys) and rule.broken(config):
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
        allowed = ENTRIES.get(key, {}).get("allowed")
        if isinstance(allowed, tuple):
            if value not in allowed:
                problems[key] = Problem(what, f"{key} is one of {', '.join(allowed)}.", _suggest(key, value, allowed))
        elif allowed and not allowed.accepts(value):
            fix = f"For example, use {key}={show(ENTRIES[key]['example'])}."
            problems[key] = Problem(what, f"{key} must be {allowed.description}.", fix)
        elif key == "upload_to" or (key == "resume" and is_url(value)):
            problems |= {key: problem} if (problem := check_url(key, value)) else {}
        elif key == "storage_options":
            problems[key] = Problem(key, "It is a section.", "Set its keys, such as storage_options.endpoint_url=URL.")
        elif key == "script" and is_module(value):
            if not script_file(value, values.get("python_path", ())):
                why = "There is no such file, no such module, and no such package with a __main__.py."
                problems[key] = Problem(what, why, "Check the name, and start in the folder that holds the package.")
        elif key == "script" and os.path.isdir(value):
            problems[key] = Problem(what, "That is a folder.", "Give the Python file to run.")
        elif key in PATHS and (key, value) != ("resume", "auto") and not os.path.exists(value):
            problems[key] = Problem(what, "There is no such file or folder.", "Check the path.")
    return problems


def _suggest(key: str, value: str, choices: tuple[str, ...]) -> str:
    if key == "amp.level" and value.isdecimal() and f"O{int(value)}" in LEVELS:
        return f"Did you mean amp.level=O{int(value)}, with the letter O?"
    if key == "amp.dtype" and value in ("fp32", "float32"):
        return "For fp32 use amp.level=O0."
    if key == "device" and value.startswith(("cuda", "gpu")):
        return "Use device=cuda, and choose GPUs with CUDA_VISIBLE_DEVICES."
    guess = nearest(value, choices, 0.5)
    return f"Did you mean {key}={guess}?" if guess else f"Use one of them, as in {key}={choices[0]}."
