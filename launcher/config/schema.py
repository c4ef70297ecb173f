"""Every config key: its type, its default, the values that it allows, and how a resume treats a change to it.

A resume refuses a change unless the entry says otherwise. The line below a key is its meaning, which
scripts/reference.py copies into the manual.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any

from launcher.config.amp import DTYPES, AMPConfig
from launcher.config.period import parse_duration, parse_period, parse_share
from launcher.config.secrets import Secret
from launcher.config.setting import (
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    Allowed,
    OnResume,
    positive_up_to,
    setting,
    whole_number,
)

MAX_SLOTS = 512
MAX_NODES = 4096


def _is_node_count(value: int | str) -> bool:
    match = re.fullmatch(r"(\d+)(?:\.\.(\d+))?", str(value))
    return match is not None and 1 <= int(match[1]) <= int(match[2] or match[1]) <= MAX_NODES


def _is_address(value: str) -> bool:
    match = re.fullmatch(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):(\d+)", value)
    return match is not None and 0 < int(match[2]) < 65536


_NODES = Allowed(f"N or MIN..MAX, from 1 to {MAX_NODES}", _is_node_count)
_ADDRESS = Allowed("host:port", _is_address)
_PERIOD = Allowed("a number of steps, or a period such as 2epochs, 30s or 10m", lambda v: parse_period(v) is not None)
_SHARDING = Allowed("true, false or node", lambda value: value in (True, False, "node"))
_TF32 = Allowed("true, false, recipe or null", lambda value: value in (True, False, "recipe"))
_DURATION = Allowed("a time such as 2h, 90m or 1h30m, or seconds", lambda v: 0 < (parse_duration(v) or 0) < 1e10)
_DECAY = Allowed("a number from 0 to below 1", lambda value: 0 <= value < 1)
_WARMUP = Allowed(
    "a number of steps, or a share of the run from 0% to 100%",
    lambda value: whole_number(0, 10**15).accepts(value) or parse_share(value) is not None,
)
_SECONDS = positive_up_to(10**7, "a number of seconds")
_SECONDS_OR_ZERO = Allowed("a number of seconds from 0 to 10,000,000", lambda value: 0 <= value <= 10**7)


@dataclass(frozen=True)
class Length:
    """`max_length.*`: how long to train, in one of four units."""

    batches: int | None = setting(None, COUNT, "free", example=200)
    """Train for this many batches. Give one unit of `max_length`; without any, a run has 1 epoch."""
    steps: int | None = setting(None, COUNT, "free", example=200)
    """Train for this many steps. A unit on the command line replaces another unit from a file."""
    epochs: int | None = setting(None, COUNT, "free", example=3)
    """Train for this many epochs."""
    records: int | None = setting(None, COUNT, "free", example=10000)
    """Train on this many examples."""


# The length of a run that has only `max_time`.
ENDLESS = Length(steps=2**62)


@dataclass(frozen=True)
class Scheduler:
    """`scheduler.*`: a built-in learning rate schedule. Any other is a dict with `_target_` and its arguments."""

    name: str = setting("constant", ("constant", "cosine", "linear", "step"))
    """The built-in schedule. `scheduler=` chooses one of these, `plateau`, or any class or function."""
    warmup_steps: int | str = setting(0, _WARMUP, example="10%")
    """Update n of the warm-up uses n / `warmup_steps` of the rate. A share such as `10%` is rounded up."""
    min_lr: float = setting(0.0, NOT_NEGATIVE)
    """The rate at which the decay ends."""
    total_steps: int | None = setting(None, COUNT, "recorded", example=1000)
    """The length of the schedule. By default, the run's length at its first start."""
    step_size: int = setting(1000, COUNT)
    """The schedule `step` multiplies the rate by `gamma` after this many updates."""
    gamma: float = setting(0.1, positive_up_to(1))
    """The factor of the schedule `step`."""
    interval: str = setting("step", ("step", "epoch"))
    """Whether the scheduler counts applied updates, or epochs. The warm-up always counts updates."""


PLATEAU = "torch.optim.lr_scheduler.ReduceLROnPlateau"
# The keys of `Scheduler` that also apply to a scheduler that `_target_` names. All its other keys are arguments.
SHARED_SCHEDULER_KEYS = ("warmup_steps", "total_steps", "interval")


@dataclass(frozen=True)
class Loading:
    """`loader.*`: how the data are read."""

    workers: int = setting(0, whole_number(0, 256), "free")
    """DataLoader workers per slot. The data do not depend on it."""
    streams: str = setting("auto", ("auto", "shared", "per_slot", "sharded"), "free")
    """How the slots share a stream: all read it, each has its own, or it is split into shards."""
    read_ahead: bool = setting(True, on_resume="free")
    """On GPUs, reads the next batch while the GPU works on this step."""


@dataclass(frozen=True)
class Objective:
    """`objective.*`: the metric that decides which checkpoint, or which job of a sweep, is the best."""

    metric: str = setting("loss", on_resume="reported")
    """The metric that picks the best weights, stops early and ranks a sweep."""
    mode: str = setting("min", ("min", "max"), "reported")
    """Whether a lower or a higher value of that metric is better."""

    def name_in(self, metrics: Mapping[str, Any]) -> str:
        """The metric's name in a validation's record. With several sets, `loss` means `NAME/loss` of the first."""
        first_loss = next((name for name in metrics if name == "loss" or name.endswith("/loss")), "loss")
        of_first_set = first_loss.removesuffix("loss") + self.metric
        return of_first_set if self.metric not in metrics and of_first_set in metrics else self.metric

    def prefers(self, value: float, best: float | None) -> bool:
        return best is None or (value < best if self.mode == "min" else value > best)


@dataclass(frozen=True)
class EarlyStop:
    """`early_stop.*`: ending a run whose objective no longer improves."""

    patience: int | None = setting(None, COUNT, "free", example=3)
    """Ends the run after this many validations without a new best."""


@dataclass(frozen=True)
class Prune:
    """`prune.*`: ending the worse jobs of a sweep early."""

    name: str = setting("none", ("none", "asha"), "free")
    """`prune=asha` ends the worse jobs of a sweep early."""
    rungs: int = setting(3, whole_number(1, 20), "free")
    """The number of points at which jobs are compared, including the end."""
    divisor: float = setting(3.0, Allowed("a number above 1, up to 1,000", lambda value: 1 < value <= 1000), "free")
    """Each rung is this many times as long as the one before, and 1 in this many jobs reaches it."""


@dataclass(frozen=True)
class Ema:
    """`ema.*`: an exponential moving average of the weights."""

    decay: float | None = setting(None, _DECAY, example=0.999)
    """Keeps a moving average of the trained weights, which validation and export then use. The decay warms up."""


@dataclass(frozen=True)
class Validate:
    """`validate.*`: when to validate, and on how much of the data."""

    every: int | str | None = setting(None, _PERIOD, "free", example="1epochs")
    """When to validate, besides at the end. The units are steps, batches, epochs, s, m and h."""
    batches: int | None = setting(None, COUNT, "reported", example=50)
    """Validates on only the first N batches of each set."""
    at_start: bool = setting(False, on_resume="free")
    """Validates before the first step too."""


@dataclass(frozen=True)
class Checkpoint:
    """`checkpoint.*`: when to save, how many checkpoints to keep, and whether they hold frozen parameters."""

    every: int | str | None = setting("10m", _PERIOD, "free")
    """When to save, besides at the end. The units are those of `validate.every`."""
    keep: int = setting(2, COUNT, "free")
    """How many of the latest checkpoints to keep, besides the best."""
    frozen: bool = setting(True, None, "free")
    """With false, checkpoints leave out the parameters that no optimizer holds, as for LoRA."""


@dataclass(frozen=True)
class Config:
    """All settings of one job."""

    slots: int | str | None = setting(None, whole_number(1, MAX_SLOTS, "auto"), "free", example=2)
    """Slots per node: by default 1, or torchrun's or SLURM's count. `auto` takes every visible GPU."""
    slots_per_gpu: int = setting(1, whole_number(1, MAX_SLOTS), "free", example=2)
    """How many workers share each GPU. On a CPU it does nothing."""
    device: str = setting("auto", ("auto", "cpu", "cuda", "simulated"), "reported")
    """`auto` is `cuda` if there is a GPU, and else `cpu`. `cuda` refuses more slots than GPUs."""
    nodes: int | str | None = setting(None, _NODES, "free", example="2..4")
    """The number of nodes, or a range within which they may come and go. By default 1, or SLURM's count."""
    rendezvous: str | None = setting(None, _ADDRESS, "free", example="node1:29400")
    """The address of one node, with a free port, at which the nodes meet."""

    recipe: dict[str, Any] = field(default_factory=dict)
    """A built-in name, `file.py:Class` or `module:Class`; by default `mnist`. `recipe.*` are its arguments."""
    callbacks: dict[str, Any] = field(default_factory=dict, metadata={"on_resume": "reported"})
    """Callbacks by name, each with a `_target_` and its arguments."""
    script: str | None = setting(None, on_resume="reported")
    """A file or a module to run on each slot, in the place of a recipe."""
    script_args: list[str] = field(default_factory=list, metadata={"on_resume": "reported"})
    """The script's arguments, which can also follow `--`."""
    env_set: dict[str, str] = field(default_factory=dict, metadata={"on_resume": "reported"})
    """More environment variables for the workers. `hydra.job.env_set` is saved here."""
    chdir: bool = setting(False, on_resume="reported")
    """Runs the recipe or the script in the run folder. `hydra.job.chdir` is saved here."""

    global_batch_size: int = setting(64, whole_number(1, 2**26), "recorded")
    """The examples of a batch, on all slots together."""
    aggregation_frequency: int = setting(1, whole_number(1, 2**16), "recorded")
    """The batches of a step. Times `global_batch_size`, it is the effective batch."""
    micro_batch_size: int | str | None = setting(None, whole_number(1, 2**26, "auto"), "reported", example=8)
    """The examples of one forward pass; by default a slot's share. `auto` halves it when memory runs out."""
    micro_batch_tokens: int | None = setting(None, COUNT, "reported", example=4096)
    """In place of `micro_batch_size`: cuts a batch by `Recipe.lengths`, into passes of this many padded tokens."""
    average_aggregated_gradients: bool = True
    """With false, a step's gradient is the sum of its batches' mean gradients, and not their mean."""
    max_length: Length = field(default_factory=Length)
    max_time: float | str | None = setting(None, _DURATION, "free", example="2h")
    """Ends the run as completed after this much time, which adds up over resumes."""
    smoke: bool = False
    """Tries a few steps, a validation, a resume and the export."""
    optimizer: dict[str, Any] = field(default_factory=dict, metadata={"on_resume": "recorded"})
    """`adamw` (default), `adam`, `sgd`, `adadelta`, or a class. A resume may change the numbers in `optimizer.*`."""
    scheduler: Scheduler | dict[str, Any] = field(default_factory=Scheduler)
    """`constant`, `cosine`, `linear`, `step`, `plateau`, or a class or function with `scheduler.*` as arguments."""
    clip_norm: float | None = setting(None, POSITIVE, "recorded", example=1.0)
    """The maximum gradient norm. Clipping comes after the all-reduce and unscaling."""
    skip_spikes: bool = setting(False, on_resume="reported")
    """Skips the update of a loss spike on all ranks, as for an overflow, but leaves the loss scale."""
    amp: AMPConfig = field(default_factory=AMPConfig)

    seed: int = setting(0, whole_number(0, 2**64 - 1))
    """The seed of all randomness."""
    shuffle: bool = True
    """Shuffles each epoch."""
    drop_last: bool = False
    """Drops an epoch's short last batch."""
    loader: Loading = field(default_factory=Loading)
    reproducible: bool = setting(False, on_resume="reported")
    """With a fixed `micro_batch_size` or `micro_batch_tokens`, gives the same bits on any number of slots."""

    objective: Objective = field(default_factory=Objective)
    early_stop: EarlyStop = field(default_factory=EarlyStop)
    prune: Prune = field(default_factory=Prune)
    ema: Ema = field(default_factory=Ema)
    sync_batchnorm: bool = setting(False, on_resume="reported")
    """On real or simulated GPUs, computes BatchNorm over all slots."""
    keep_eval_mode: bool = setting(False, on_resume="reported")
    """Trains a pretrained part of the model in eval mode, if `build_model` returns it so."""
    init_from: str | None = setting(None, on_resume="free")
    """Takes the first weights from a run, a checkpoint, a Hugging Face folder, or a safetensors or torch file."""
    validate: Validate = field(default_factory=Validate)

    run_dir: str | None = setting(None, on_resume="free")
    """The run folder; by default a new one under `outputs/`. One that holds another run is refused."""
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    resume: str | None = setting(None, on_resume="free")
    """The folder or URL of a run or a checkpoint to continue, `auto`, or `last` for the newest under `outputs/`."""
    allow_changed_data: bool = setting(False, on_resume="free")
    """Lets a resume or `evaluate` go on although the data differ from those of the run. It holds for one command."""
    allow_lost_state: bool = setting(False, on_resume="free")
    """Lets a resume or `evaluate` go on although training state was not saved, or no longer fits the code."""
    upload_to: str | None = setting(None, on_resume="free")
    """A URL to which checkpoints and results are copied in the background."""
    storage_options: dict[str, Any] = field(default_factory=dict, metadata={"on_resume": "free"})
    """fsspec's options for the object store."""
    max_restarts: int = setting(0, whole_number(0, 10**9), "free")
    """How often to restart from the last whole step after a worker is lost, fails or freezes."""
    timeout: float = setting(600.0, _SECONDS, "free")
    """The time without progress that counts as a hang. A script is watched only if it reports."""
    startup_timeout: float = setting(3600.0, _SECONDS, "free")
    """The same for start-up, `prepare`, compiling, `summarize`, export and waiting for a save."""
    grace_seconds: float = setting(60.0, _SECONDS_OR_ZERO, "free")
    """How long a run may take to save after a signal."""

    exchange: str = setting("auto", ("auto", "ddp", "buffers"), "free")
    """What sums the gradients: DistributedDataParallel, or the launcher's own buffers."""
    shard_model: bool | str = setting(False, _SHARDING, "free", example="node")
    """Shards the model with FSDP2 over all slots, or with `node` over those of each node."""
    shard_optimizer: bool | None = setting(None, on_resume="free")
    """Each rank keeps only its part of the optimizer's state. By default, on for CPU slots without `max_restarts`."""
    gradient_compression: str | None = setting(None, DTYPES, "reported")
    """Sends the gradients in this dtype, with DDP's communication hook."""
    bucket_mb: float = setting(25.0, positive_up_to(10**5), "free")
    """The size of the gradient buckets, in MiB."""
    compile: bool = setting(False, on_resume="reported")
    """Applies `torch.compile` to the recipe's training loss, which includes the model."""
    cuda_graphs: bool = setting(False, on_resume="free")
    """Replays each pass as a CUDA graph. It never changes a result."""
    activation_checkpointing: bool = setting(False, on_resume="free")
    """Runs each block again in the backward pass, which saves memory."""
    tf32: bool | str | None = setting(None, _TF32, "reported", example="recipe")
    """Turns TF32 on or off. null keeps torch's defaults. `recipe` is off, unless the recipe turns it on."""
    profile: bool = setting(False, on_resume="free")
    """Writes `profile/rank-N.json`, a Chrome trace of up to five early steps."""

    logger: dict[str, Any] = field(default_factory=dict, metadata={"on_resume": "free"})
    """`none`, `tensorboard`, `mlflow`, `wandb`, a class, or a list of them. `logger.*` are the arguments."""
    report: bool = setting(True, on_resume="free")
    """Writes `report.html` when the run ends."""
    rules: str = setting("native", ("native", "determined"), "free")
    """`determined` adds Determined's restriction, and is the default with one of its files."""
    determined: str | None = setting(None, on_resume="free")
    """A Determined experiment file to take settings from."""
    simulated_memory_gb: float = setting(80.0, positive_up_to(10**6), "free")
    """The memory of each simulated GPU, in GiB."""
    python_path: list[str] = field(default_factory=list, metadata={"on_resume": "free"})
    """More folders for imports. The working folder is added if a `_target_` or the script is found there."""

    @property
    def node_range(self) -> tuple[int, int]:
        """The minimum and maximum number of nodes."""
        low, _, high = str(self.nodes or 1).partition("..")
        return int(low), int(high or low)

    @property
    def effective_batch(self) -> int:
        return self.global_batch_size * self.aggregation_frequency

    @property
    def schedule(self) -> Scheduler:
        """The scheduler's settings that the launcher itself reads."""
        if isinstance(self.scheduler, Scheduler):
            return self.scheduler
        given = {key: self.scheduler.get(key) for key in SHARED_SCHEDULER_KEYS}
        return Scheduler(**{key: value for key, value in given.items() if value is not None})

    def with_schedule_steps(self, steps: int | None) -> "Config":
        """The config with `scheduler.total_steps=steps`."""
        if isinstance(self.scheduler, Scheduler):
            return replace(self, scheduler=replace(self.scheduler, total_steps=steps))
        return self if steps is None else replace(self, scheduler=self.scheduler | {"total_steps": steps})

    def most_slots(self, world_size: int = 1) -> int:
        """With those of nodes that may join later."""
        return max(world_size, int(self.slots or 1) * self.node_range[1])

    def fixed_micro_batch_size(self, world_size: int = 1) -> int:
        """`micro_batch_size`, or its default, which leaves a micro-batch for each slot."""
        return int(self.micro_batch_size or -(-self.global_batch_size // self.most_slots(world_size)))


def _entries(section: Any, prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    for item in fields(section):
        if is_dataclass(item.default_factory):
            yield from _entries(item.default_factory, f"{prefix}{item.name}.")
        if not is_dataclass(item.type):
            yield f"{prefix}{item.name}", item.metadata


# What `setting` recorded about each key, by its dotted name.
ENTRIES = dict(_entries(Config))


def on_resume(key: str) -> OnResume:
    """How a resume treats a change to `key`. An argument such as `logger.log_dir` is treated as its group is."""
    return ENTRIES[key if key in ENTRIES else key.partition(".")[0]].get("on_resume", "refused")


def flatten(tree: Config | dict[str, Any]) -> dict[str, Any]:
    """The values by their dotted keys."""

    def leaves(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    return dict(leaves(asdict(tree) if isinstance(tree, Config) else tree, ""))


def show(value: Any) -> str:
    """A value as it is typed on the command line. A secret is hidden."""
    if isinstance(value, Secret):
        return value.shown
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    return str(value)
