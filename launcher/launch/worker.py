"""The processes that run the user's code: the check before the start, a recipe's worker, and a script's worker."""

import atexit
import ctypes
import faulthandler
import gc
import importlib.util
import mmap
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from launcher.api.recipe import Recipe
from launcher.build.engine import build_recipe
from launcher.build.schedule import check_scheduler
from launcher.checks.same_arguments import check_against_defaults
from launcher.config.classes import optimizer_class
from launcher.config.targets import is_module, load_target
from launcher.distributed import accelerator
from launcher.distributed.context import Context, connect_store, open_context
from launcher.distributed.debugger import send_pdb_to
from launcher.distributed.heartbeat import Heartbeat, RankStatus
from launcher.errors import Refusal, refusal
from launcher.launch.cores import usable_cores
from launcher.launch.exit_status import ExitStatus
from launcher.launch.forkserver.server import launcher_stderr
from launcher.launch.last_save import serve_last_save
from launcher.launch.placement import place
from launcher.launch.plan import Plan
from launcher.launch.repeat.suspects import with_suspects
from launcher.launch.script_reports import Reporter
from launcher.lifetime import STOP_SIGNALS, active_stop_signals
from launcher.precision.levels import resolve_amp
from launcher.redaction import redact
from launcher.reporting.follow import FAILURE_MARK
from launcher.torch_private import on_compiling, on_process_group
from launcher.training import run
from launcher.training.duties.source_recorder import require_code_of_running_job

# A process ignores this signal unless it has asked for it.
STACK_SIGNAL = signal.SIGURG


def check_recipe(plan: Plan) -> Recipe:
    """The checks that need the recipe's class, or the device."""
    config = plan.config
    if config.sync_batchnorm and config.device == "cpu":
        why = "PyTorch's synchronised BatchNorm runs on CUDA only, and there is no GPU here."
        raise refusal("sync_batchnorm=true", why, "Use sync_batchnorm=false.")
    device = accelerator.device_of(config.device)
    if accelerator.is_gpu(device):
        accelerator.start_driver()
    recipe = build_recipe(config, plan.given_recipe, check_resume=True)
    check_against_defaults(config, "optimizer", optimizer_class(config))
    check_scheduler(config)
    resolve_amp(config.amp, device)
    return recipe


def preflight(channel: Connection, _: Sequence[int], plan: Plan, prepare: bool) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    plan.enter_working_folder()
    send_pdb_to(launcher_stderr(), RankStatus(), plan.config.run_dir)
    try:
        recipe = check_recipe(plan)
        if prepare:
            require_code_of_running_job(recipe, Path(str(plan.config.run_dir)))
            recipe.prepare()
        exit_status = ExitStatus("completed")
    except BaseException as error:
        exit_status = ExitStatus.of(error, "Preparing the recipe")
    _run_exit_handlers()
    channel.send(exit_status)


def check_jobs(channel: Connection, _: Sequence[int], plans: Sequence[Plan]) -> None:
    """Sends for each job its placed config, the problems of its refusal, or None after any other error."""
    plans[0].enter_working_folder()
    for number, plan in enumerate(plans, 1):
        answer: Any = None
        try:
            config = place(plan.config)
            if not config.script:
                check_recipe(replace(plan, config=config))
            answer = config
        except Refusal as error:
            answer = error.problems
        except Exception:
            pass
        if number == len(plans):
            _run_exit_handlers()
        channel.send(answer)


def count_gpus(channel: Connection, _: Sequence[int]) -> None:
    try:
        channel.send(accelerator.count_gpus())
    except Refusal:
        channel.send(0)


def work(channel: Connection, fds: Sequence[int], plan: Plan, threads: int) -> None:
    rank, config, heartbeat = int(os.environ["RANK"]), plan.config, Heartbeat(_connect_to_agent(fds))
    for number in active_stop_signals():
        signal.signal(number, lambda caught, _: heartbeat.status.request_stop(caught))
    _set_up_process(rank, threads)
    plan.enter_working_folder()
    send_pdb_to(launcher_stderr(), heartbeat.status, config.run_dir)
    watch_compiler(heartbeat)
    serve_last_save(channel, heartbeat)
    try:
        # The agent detects hangs, so the process group's own timeout must be longer.
        timeout = max(config.timeout, config.startup_timeout) * 2 + 60
        with heartbeat.long_timeout():
            heartbeat.status.long_timeout -= 1  # The agent set it, for the time until here.
            accelerator.take_device(config.device)
            recipe = build_recipe(config, plan.given_recipe)
            context = open_context(config.device, connect_store(timeout), heartbeat, timeout)
        fields = load_target(plan.task)(recipe, config, context, *plan.arguments)
        del recipe
        if fields is run.FIRST_PART_DONE:
            fields = resume_smoke_run(plan, context)
        with heartbeat.long_timeout():
            _run_exit_handlers()
        exit_status = exit_status_of(fields)
    except BaseException as error:
        exit_status = with_suspects(ExitStatus.of(error, f"Rank {rank}"), error)
        log_failure(exit_status)
    channel.send(exit_status)
    # Wait to be killed by the agent. An exit would close connections, and other ranks' errors would hide the cause.
    while True:
        signal.pause()


def resume_smoke_run(plan: Plan, context: Context) -> dict[str, Any]:
    """Builds everything anew, as a restart would. The first model is freed before that, since two may not fit."""
    with context.heartbeat.long_timeout():
        context.on_close.close()
        gc.collect()
        recipe = build_recipe(plan.config, plan.given_recipe)
    return run.run_recipe(recipe, plan.config, context, is_second_part=True)


def run_script(channel: Connection, fds: Sequence[int], plan: Plan, threads: int) -> None:
    rank, path, status = int(os.environ["RANK"]), str(plan.config.script), _connect_to_agent(fds)
    Reporter.current = Reporter(plan.config, status, *plan.arguments)
    # Scripts take LOCAL_RANK for the index of their GPU.
    os.environ["LOCAL_RANK"] = os.environ.get(accelerator.SHARED_GPU, os.environ["LOCAL_RANK"])
    if plan.config.device == "cpu" and int(os.environ["WORLD_SIZE"]) > 1:
        # Without it, Accelerate and Transformers train a separate copy on each rank.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    on_process_group(lambda size: setattr(status, "has_joined", status.has_joined or size > 1))
    for number in active_stop_signals():
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _set_up_process(rank, threads)
    plan.enter_working_folder()
    send_pdb_to(launcher_stderr(), status, plan.config.run_dir)
    # Every child has the server's random state, where a new interpreter would have its own.
    torch.default_generator.seed()
    np.random.seed()
    folders = plan.config.python_path if is_module(path) else [str(Path(path).resolve().parent)]
    sys.argv = [path, *plan.config.script_args]
    sys.path[:0] = folders
    if "triton" in sys.modules:  # It reports a leak if the objects that the fork server froze are never collected.
        atexit.register(gc.unfreeze)
    hidden = {name: module for folder in folders for name, module in _hide_shadowed_modules(folder).items()}
    try:
        # runpy would drop the script's globals as it returns, where DDP's destructor can deadlock with gloo's threads.
        main = sys.modules["__main__"] = _main_module(path)
        sys.argv[0] = path = str(main.__file__)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        sys.modules.update(hidden)  # The exit status is pickled by the name of its module.
        exit_status = ExitStatus.of(error, f"Rank {rank}")
        log_failure(exit_status)
        channel.send(exit_status)
        sys.exit(1)
    # Exit through the interpreter, so that the script's files are flushed and its exit handlers run.
    sys.exit(0)


def _main_module(script: str) -> ModuleType:
    """The script's empty `__main__`. For a module's name, this imports the packages above it, as `python -m` does."""
    if not is_module(script):
        main = ModuleType("__main__")
        main.__file__ = script
        return main
    spec = importlib.util.find_spec(script)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {script}")
    if spec.submodule_search_locations is not None:
        return _main_module(f"{script}.__main__")
    main = importlib.util.module_from_spec(spec)
    main.__name__ = "__main__"
    return main


def _hide_shadowed_modules(folder: str) -> dict[str, ModuleType]:
    """Removes the fork server's modules for which a new interpreter would import a file in `folder`. Returns them."""
    shadowed = set()
    for name in [name for name in sys.modules if "." not in name and name != "__main__"]:
        # A folder without `__init__.py` has no location, and shadows nothing. Nothing shadows a built-in module.
        if (own := PathFinder.find_spec(name, [folder])) and own.has_location:
            loaded = getattr(sys.modules[name], "__spec__", None)
            if loaded and loaded.has_location and os.path.realpath(loaded.origin) != os.path.realpath(str(own.origin)):
                shadowed.add(name)
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in shadowed}


def exit_status_of(fields: dict[str, Any]) -> ExitStatus:
    rest = {key: value for key, value in fields.items() if key not in ("status", "signal")}
    return ExitStatus(fields.get("status", "completed"), rest, fields.get("signal", 0))


def watch_compiler(heartbeat: Heartbeat) -> None:
    def mark(compiling: int) -> None:
        heartbeat.beat()
        heartbeat.status.compiling = compiling

    on_compiling(lambda: mark(1), lambda: mark(0))


def _connect_to_agent(fds: Sequence[int]) -> RankStatus:
    """The status that the agent watches. After a hang, the agent can also ask for this process's stack."""
    faulthandler.register(STACK_SIGNAL, fds[1])
    return RankStatus.from_buffer(mmap.mmap(fds[0], 0), int(os.environ["LOCAL_RANK"]) * ctypes.sizeof(RankStatus))


def _set_up_process(rank: int, threads: int) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    faulthandler.enable()
    torch.set_num_threads(threads)
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"rank-{rank}")
    # With more workers than cores, one that wakes up at a barrier should not push aside one that computes.
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > usable_cores():
        with suppress(OSError, AttributeError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def log_failure(exit_status: ExitStatus) -> None:
    """Call it while the error is handled. The terminal shows nothing of what follows the mark."""
    error: Any = sys.exc_info()[1]
    whole = redact(getattr(error, "full_traceback", None) or traceback.format_exc())
    with suppress(OSError):
        sys.stdout.flush()
        print(f"\n{FAILURE_MARK}\n{whole}\n{exit_status.error}", file=sys.stderr, flush=True)


def _run_exit_handlers() -> None:
    """The part of an interpreter's end that a recipe can notice: its files are closed, and its exit handlers run."""
    gc.collect()
    atexit._run_exitfuncs()  # noqa: SLF001
    sys.stdout.flush()
    sys.stderr.flush()
