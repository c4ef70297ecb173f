"""Running one job to its end, from the command line or from Python."""

import os
import re
import signal
import sys
from contextlib import closing
from dataclasses import asdict, is_dataclass
from importlib.machinery import PathFinder
from itertools import count
from pathlib import Path
from typing import Any

from launcher.config.arguments import FROM_PYTHON
from launcher.config.cluster import Cluster, read_cluster
from launcher.config.compose.composer import Request, compose
from launcher.config.hydra.job import JobCallbacks, job_environment
from launcher.config.object_arguments import object_record
from launcher.config.targets import Given
from launcher.config.tree.layers import Tree
from launcher.errors import TrainingError, refusal
from launcher.launch.cores import threads_per_slot
from launcher.launch.forkserver.client import ForkServers, warm_servers
from launcher.launch.job import Job
from launcher.launch.monitor import Result
from launcher.launch.plan import Plan
from launcher.launch.simulation import install_simulator
from launcher.reporting.terminal import Display, Silent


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
    `callbacks` may also have `Callback` objects and classes, in a dict by name or in a list.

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
    """The arguments of `train` as a `Request`, and the pickled objects and classes among them, if any."""
    settings, objects = dict(settings), []
    if recipe is None and not isinstance(settings.get("recipe"), dict):
        recipe = settings.pop("recipe", None)
    layers: list[Tree] = []
    if isinstance(recipe, str) and "=" in recipe:
        overrides = (recipe, *overrides)
    elif isinstance(recipe, str):
        layers.append({"recipe": recipe})
    elif recipe is not None:
        layers.append({"recipe": {"_target_": _target_of(recipe), **object_record(recipe)}})
        objects.append(recipe)
    given = Given(objects[0] if objects else None)
    if settings.get("callbacks") is not None:
        settings["callbacks"] = _name_callbacks(settings["callbacks"])
        for name, each in settings["callbacks"].items():
            if not isinstance(each, dict | str | None):
                given.callbacks[name] = each
                mark = {} if isinstance(each, type) else {FROM_PYTHON: True, **object_record(each)}
                settings["callbacks"][name] = {"_target_": _target_of(each), **mark}
    objects += given.callbacks.values()
    packed = pack(given, *map(_class_of, objects)) if objects else None
    return Request(overrides, layers=[*layers, _to_config_value(settings)], cluster=cluster), packed


def _class_of(value: Any) -> type:
    return value if isinstance(value, type) else type(value)


def _target_of(value: Any) -> str:
    return f"{_class_of(value).__module__}:{_class_of(value).__qualname__}"


def _name_callbacks(callbacks: Any) -> dict[str, Any]:
    """Those in a list are named after their classes: `Teacher`, `Teacher_2`."""
    if isinstance(callbacks, dict):
        return dict(callbacks)
    named: dict[str, Any] = {}
    for each in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
        target = each.get("_target_", "") if isinstance(each, dict) else each
        kind = re.split("[.:]", target)[-1] if isinstance(target, str) else _class_of(each).__name__
        named[next(name for n in count(1) if (name := kind if n == 1 else f"{kind}_{n}") not in named)] = each
    return named


def pack(value: Any, *kinds: type) -> bytes:
    """Pickles `value`. The code of `kinds` is included if the workers cannot import it, as from a notebook."""
    import cloudpickle

    packages = {sys.modules.get(kind.__module__): kind.__module__.partition(".")[0] for kind in kinds}
    by_value = [
        module
        for module, package in packages.items()
        if module is not None and package not in ("launcher", "builtins") and PathFinder.find_spec(package) is None
    ]
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        why = f"It cannot be sent to the workers: {error}."
        what = " or ".join(f"the {kind.__name__}" for kind in kinds)
        raise refusal(what, why, "Open files and connections in its methods instead.") from None
    finally:
        for module in by_value:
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
