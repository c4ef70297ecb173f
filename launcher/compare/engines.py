"""The jobs under comparison: making them see the same data, and running them a step at a time."""

import math
import shlex
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch.utils.data import DataLoader, default_collate

from launcher.compare.probe import Orders
from launcher.compare.snapshot import Snapshot
from launcher.config.cluster import Cluster
from launcher.config.compose.composer import compose
from launcher.config.lightning import OF_THE_LOADER
from launcher.config.rules import check_rules
from launcher.config.schema import Config
from launcher.errors import Refusal, TrainingError, refusal
from launcher.launch.forkserver.client import ForkServers
from launcher.launch.job import POLL_SECONDS, Job
from launcher.launch.plan import Plan
from launcher.launch.start import make_request, pack
from launcher.reporting.terminal import Silent


@dataclass(frozen=True)
class Evaluator:
    """An engine that does not train. Its steps are the batches of the validation data, and its outputs are compared."""

    job: Any


def plan_of(engine: Any) -> Plan:
    """An engine is a config, overrides in a list or one string, or a dict of `launcher.train`'s settings."""
    job = engine.job if isinstance(engine, Evaluator) else engine
    if isinstance(job, Plan | Config):
        plan = job if isinstance(job, Plan) else Plan(job)
        if problems := check_rules(plan.config):
            raise Refusal(*problems)
        return plan
    if not isinstance(job, Mapping | Sequence):
        fix = "Give a config from launcher.testing.load_config, overrides, or a dict of settings."
        raise refusal(f"an engine that is a {type(job).__name__}", "An engine is a job.", fix)
    overrides = shlex.split(job) if isinstance(job, str) else () if isinstance(job, Mapping) else job
    request, packed = make_request(None, tuple(overrides), dict(job) if isinstance(job, Mapping) else {}, Cluster())
    return Plan(compose(request).config, packed_recipe=packed)


def in_full_fp32(plan: Plan) -> Plan:
    """Without the TF32 that torch has on by default."""
    return replace(plan, config=replace(plan.config, tf32="recipe")) if plan.config.tf32 is None else plan


def align(configs: dict[str, Config]) -> dict[str, Config]:
    """The configs with a `micro_batch_size`, where none was given, that splits the data alike for all."""
    (first, baseline), *_ = configs.items()
    for name, config in configs.items():
        if config.script or config.node_range[1] > 1:
            raise refusal(f"comparing {name}", "Only recipes on one node can be compared.", "Use recipe= and nodes=1.")
        if config.global_batch_size == OF_THE_LOADER:
            why = "The engines must cut their batches alike, so their size is needed before they start."
            raise refusal(f"comparing {name}", why, "Add global_batch_size=N, with the batch size of the loader.")
        if config.effective_batch != baseline.effective_batch:
            why = f"Their effective batches differ: {baseline.effective_batch} and {config.effective_batch}."
            fix = "Make global_batch_size x aggregation_frequency the same for all."
            raise refusal(f"comparing {first} with {name}", why, fix)
    batches = {config.global_batch_size for config in configs.values()}
    given = [config.micro_batch_size for config in configs.values() if isinstance(config.micro_batch_size, int)]
    size = min(given or [math.ceil(c.global_batch_size / int(c.slots or 1)) for c in configs.values()])
    while not given and len(batches) > 1 and math.gcd(*batches) % size:
        size -= 1
    return configs | {
        name: replace(config, micro_batch_size=min(size, config.global_batch_size))
        for name, config in configs.items()
        if not (config.micro_batch_size or config.micro_batch_tokens)
    }


def pack_data(loader: Any) -> bytes:
    """A dataset, or a DataLoader's dataset and collation. The job itself makes the batches."""
    if not isinstance(loader, DataLoader):
        return pack((loader, None), type(loader))
    own = loader.batch_sampler is not None and loader.collate_fn is not default_collate
    return pack((loader.dataset, loader.collate_fn if own else None), type(loader.dataset))


class SteppedJob:
    """A job whose workers wait for this process before each step."""

    def __init__(
        self, name: str, plan: Plan, orders: Orders, folder: Path, servers: ForkServers, stack: ExitStack
    ) -> None:
        self.name = name
        self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(address := f"{folder}.socket")
        self._listener.listen()
        self._connection: Connection | None = None
        self._stack = stack
        config = replace(
            plan.config,
            run_dir=str(folder),
            resume=None,
            upload_to=None,
            rendezvous=None,
            report=False,
            logger={},
            max_restarts=0,
        )
        plan = replace(
            plan, config=config, task="launcher.compare.probe:run_probe", arguments=(replace(orders, address=address),)
        )
        self._job = stack.enter_context(closing(Job(plan, Silent())))
        self._job.start(servers)

    @property
    def wait_handles(self) -> list[Any]:
        return [self._connection or self._listener, *self._job.wait_handles]

    def request_step(self, wanted: bool, weights: bytes | None) -> None:
        """Lets the workers take one step. `wanted` asks for its tensors."""
        assert self._connection is not None
        try:
            self._connection.send((wanted, weights))
        except OSError:
            self._await_error()

    def poll_snapshot(self) -> bytes | None:
        """The step's snapshot, or None if it is not ready yet. It is empty if the job has ended."""
        self._check()
        if self._connection is None and wait([self._listener], 0):
            self._connection = self._stack.enter_context(Connection(self._listener.accept()[0].detach()))
        try:
            return self._connection.recv_bytes() if self._connection and self._connection.poll() else None
        except (EOFError, OSError):
            self._await_error()
            return None

    def _check(self) -> None:
        if result := self._job.poll():
            raise TrainingError(f"The engine {self.name} {result.status}.\n{result.error or ''}".rstrip())

    def _await_error(self) -> None:
        while True:
            wait(self._job.wait_handles, POLL_SECONDS)
            self._check()


class Lockstep:
    """Jobs that take each step together, at most `concurrency` of them computing at once."""

    def __init__(self, jobs: list[SteppedJob], concurrency: int | None) -> None:
        self._jobs, self._concurrency = jobs, concurrency or len(jobs)

    def start(self) -> dict[str, Snapshot | None]:
        return self._collect([], list(self._jobs), True, {})

    def step(self, wanted: bool, weights: Mapping[str, bytes]) -> dict[str, Snapshot | None]:
        """Each job's snapshot, or None for one that has ended. Those named in `weights` start from them."""
        return self._collect(list(self._jobs), [], wanted, weights)

    def _collect(
        self, waiting: list[SteppedJob], busy: list[SteppedJob], wanted: bool, weights: Mapping[str, bytes]
    ) -> dict[str, Snapshot | None]:
        snapshots: dict[str, Snapshot | None] = dict.fromkeys(job.name for job in self._jobs)
        while waiting or busy:
            while waiting and len(busy) < self._concurrency:
                busy.append(waiting.pop(0))
                busy[-1].request_step(wanted, weights.get(busy[-1].name))
            wait([handle for job in self._jobs for handle in job.wait_handles], POLL_SECONDS)
            for job in self._jobs:
                if (data := job.poll_snapshot()) is not None:
                    busy.remove(job)
                    snapshots[job.name] = Snapshot.from_bytes(data) if data else None
        return snapshots


@contextmanager
def lockstep(
    plans: dict[str, Plan], orders: dict[str, Orders], servers: ForkServers, concurrency: int | None
) -> Iterator[Lockstep]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="compare-")))
        jobs = [
            SteppedJob(name, plan, orders[name], folder / str(number), servers, stack)
            for number, (name, plan) in enumerate(plans.items())
        ]
        yield Lockstep(jobs, concurrency)
