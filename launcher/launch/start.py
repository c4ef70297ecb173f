"""Running one job to its end, from the command line or from Python."""

import os
import signal
import sys
from contextlib import closing
from dataclasses import asdict, is_dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from launcher.config.cluster import Cluster, read_cluster
from launcher.config.compose.composer import Request, compose
from launcher.config.compose.hydra_job import JobCallbacks, job_environment
from launcher.config.compose.layers import Tree
from launcher.errors import TrainingError, refusal
from launcher.launch.cores import threads_per_slot
from launcher.launch.forkserver.client import ForkServers, warm_servers
from launcher.launch.job import Job
from launcher.launch.monitor import Result
from launcher.launch.plan import Plan
from launcher.launch.simulation import install_simulator
from launcher.runs.progress import Display, Silent


def run_once(
    plan: Plan, cluster: Cluster, callbacks: JobCallbacks | None = None, caught_signals: list[int] | None = None
) -> Result:
    """Runs the job on a new fork server. If torchrun or srun started this process, it runs as one worker instead.

    The stop signals that the launcher gets are added to `caught_signals`.
    """
    if cluster.rank is not None:
        with job_environment(plan.config):
            install_simulator(plan.config.device)
            from launcher.launch.external import run_as_worker

            return run_as_worker(plan, cluster, callbacks)
    slots = plan.config.slots
    threads = {"OMP_NUM_THREADS": str(threads_per_slot(slots) if isinstance(slots, int) else 1)}
    with job_environment(plan.config), closing(Job(plan, Display(), callbacks)) as job, ForkServers(threads) as servers:
        if caught_signals is not None:
            job.caught_signals = caught_signals
        return job.run(servers)


def run_scheduled(plan: Plan, cluster: Cluster, callbacks: JobCallbacks | None) -> None:
    """Runs a job for a scheduler such as submitit, whose own signal handlers are called once the run has saved.

    On SIGUSR2, submitit's handler then puts the job back in the queue.
    """
    caught: list[int] = []
    result = run_once(plan, cluster, callbacks, caught)
    if result.status == "stopped":
        for number in dict.fromkeys([*caught, result.exit_code - 128]):
            if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler:
                signal.raise_signal(number)


def run_warm(
    plan: Plan, display: Silent, cluster: Cluster | None = None, callbacks: JobCallbacks | None = None
) -> Result:
    """Runs the job on this process's shared fork server. A stop signal is raised again after the run has saved."""
    if cluster and cluster.rank is not None:
        return run_once(plan, cluster, callbacks)
    with job_environment(plan.config), closing(Job(plan, display, callbacks)) as job:
        result = job.run(warm_servers())
    for number in dict.fromkeys(job.caught_signals):
        signal.raise_signal(number)
    return result


def train(recipe: Any = None, /, *overrides: str, **settings: Any) -> Result:
    """Runs a job as the command line would, and returns its result.

    `recipe` is a `Recipe`, its class, or what `recipe=` takes. `overrides` are as on the command line, and `settings`
    are config keys with Python values: `train(Net(), "optimizer.lr=0.1", slots=2, amp=AMPConfig.bf16())`.

    Raises `Refusal` if the job cannot start, and `TrainingError` if it fails.
    """
    cluster, display = read_cluster(os.environ), Display()
    request, packed = make_request(recipe, overrides, settings, cluster)
    composed = compose(request)
    for note in composed.notes:
        display.warn(note)
    result = run_warm(Plan(composed.config, packed_recipe=packed), display, cluster, composed.callbacks())
    if result.status == "failed":
        raise TrainingError(result.error or "Another rank failed.")
    return result


def make_request(
    recipe: Any, overrides: tuple[str, ...], settings: dict[str, Any], cluster: Cluster
) -> tuple[Request, bytes | None]:
    """The arguments of `train` as a `Request`, and the pickled recipe if it was given as an object or a class."""
    settings, packed = dict(settings), None
    if recipe is None and not isinstance(settings.get("recipe"), dict):
        recipe = settings.pop("recipe", None)
    layers: list[Tree] = []
    if isinstance(recipe, str) and "=" in recipe:
        overrides = (recipe, *overrides)
    elif isinstance(recipe, str):
        layers.append({"recipe": recipe})
    elif recipe is not None:
        kind = recipe if isinstance(recipe, type) else type(recipe)
        layers.append({"recipe": {"_target_": f"{kind.__module__}:{kind.__qualname__}"}})
        packed = pack(recipe, kind)
    return Request(overrides, layers=[*layers, _to_config_value(settings)], cluster=cluster), packed


def pack(value: Any, kind: type) -> bytes:
    """Pickles `value`. The code of `kind` is included if the workers cannot import it, as from a notebook or a test."""
    import cloudpickle

    package, module = kind.__module__.partition(".")[0], sys.modules.get(kind.__module__)
    by_value = module is not None and package not in ("launcher", "builtins") and PathFinder.find_spec(package) is None
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        why = f"It cannot be sent to the workers: {error}."
        raise refusal(
            f"the {type(value).__name__}", why, "Open files and connections in its methods instead."
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _to_config_value(value: Any) -> Any:
    """`value` with dicts for dataclasses, lists for tuples, and strings for paths."""
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, dict):
        return {key: _to_config_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_config_value(item) for item in value]
    return str(value) if isinstance(value, Path) else value
