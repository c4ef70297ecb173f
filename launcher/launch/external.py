"""Running as a worker that torchrun started, or srun with one task per slot. There is no agent then."""

import itertools
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the default group, whose threads can abort the exit.

from launcher.build.engine import build_recipe
from launcher.config.cluster import Cluster
from launcher.config.hydra.job import JobCallbacks
from launcher.config.schema import Config
from launcher.distributed import accelerator
from launcher.distributed.context import Context, open_context
from launcher.distributed.debugger import send_pdb_to
from launcher.distributed.heartbeat import Heartbeat
from launcher.distributed.store import StoreConnection
from launcher.errors import Problem, Refusal, refusal
from launcher.launch import network
from launcher.launch.cores import threads_per_slot
from launcher.launch.elastic.nodes import serve_store
from launcher.launch.exit_status import ExitStatus
from launcher.launch.last_save import with_save_note
from launcher.launch.monitor import Result, RunMonitor
from launcher.launch.placement import hardware_of, place
from launcher.launch.plan import Plan
from launcher.launch.repeat.suspects import with_suspects
from launcher.launch.shared_folder import remove_marker, sees_run_folder, take_node_folder, write_marker
from launcher.launch.watchdog import announce_end, stopping_in_time, watching
from launcher.launch.worker import check_recipe, exit_status_of, log_failure, resume_smoke_run, watch_compiler
from launcher.reporting.follow import START_MARK
from launcher.reporting.terminal import Display, Silent
from launcher.runs.folder import OWNER, SUMMARY, holds_run, log_path, read_json, write_text
from launcher.runs.ownership import TOKEN_VARIABLE, FolderToken
from launcher.runs.resume import LockedFolder
from launcher.standard_streams import duplicate_stream
from launcher.storage.start import take_folder_and_store
from launcher.storage.uploader import Uploader
from launcher.training.duties.source_recorder import RESTARTED_VARIABLE
from launcher.training.run import FIRST_PART_DONE, run_recipe

# A script may call `launcher.train` several times. After a restart, each call resumes the run that it made before.
_CALL_NUMBERS = itertools.count()
_UNKNOWN_FOLDER = (
    "torchrun has restarted the workers, but has kept no record of their run folder, so they start a new run. "
    "Give a run_dir to resume after a restart."
)


def run_as_worker(plan: Plan, cluster: Cluster, callbacks: JobCallbacks | None = None) -> Result:
    """Trains with the other ranks, on rank 0's config. Of the ranks that fail, only one keeps its error."""
    if plan.config.script:
        why = f"{cluster.name} has started the workers already."
        raise refusal(
            f"script={plan.config.script}", why, f"Have {cluster.name} run the script, or start one task per node."
        )
    started, heartbeat = time.monotonic(), Heartbeat()
    config = place(plan.config, is_one_of_the_workers=True)
    with ExitStack() as stack:
        stack.enter_context(stopping_in_time(heartbeat.status, config.grace_seconds))
        _set_up_ranks(config, cluster, stack)
        # If the GPU cannot be used, the other ranks have not counted on this one yet, and say that it is missing.
        accelerator.take_device(config.device)
        connection = StoreConnection(config.startup_timeout, heartbeat.status)
        store = connection.connect()
        context = open_context(config.device, store, heartbeat, max(config.timeout, config.startup_timeout) * 2 + 60)
        # Each node's torchrun counts only the failures that it has seen itself.
        restarts = max(context.gather(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))))
        # The uploader warns while this process's own output goes to its log.
        warn = Display(err=stack.enter_context(duplicate_stream(2))).warn
        config, locked, uploader = _share_folder(config, context, connection.job_store, restarts, warn)
        if callbacks and locked:
            callbacks.start(config)
            stack.callback(callbacks.end)
        out, err = stack.enter_context(_output_to(log_path(Path(str(config.run_dir)), context.rank)))
        display = Display(out, err) if context.rank == 0 else Silent()
        token = FolderToken.of_worker(Path(str(config.run_dir)))
        monitor = RunMonitor(config, display, context.rank == 0, started, token, uploader)
        monitor.restarts = restarts
        monitor.announce(config, hardware_of(config, cluster.slots or 1), context.size)
        monitor.watch([context.rank], context.size)
        stack.callback(send_pdb_to(err, heartbeat.status, config.run_dir))
        watch_compiler(heartbeat)
        try:
            with watching(monitor, heartbeat.status, context.rank, store, err):
                exit_status = exit_status_of(_train(replace(plan, config=config), context, cluster))
        except BaseException as error:
            exit_status = with_suspects(ExitStatus.of(error, f"Rank {context.rank}"), error)
            exit_status = with_save_note(exit_status, heartbeat.status.last_save_note)
            log_failure(exit_status)
        if exit_status.status in ("failed", "refused"):
            exit_status = _first_fault(exit_status, store, monitor)
            if monitor.is_owner:
                stack.callback(announce_end, store, exit_status)
        if locked and exit_status.status == "refused":
            locked.abandon()
        elif locked:
            stack.callback(locked.release)
        if exit_status.status == "refused":
            raise Refusal(*exit_status.problems)
        result = monitor.finish(exit_status)
        if callbacks:
            callbacks.end(result.summary)
        if uploader and uploader.has_started:
            uploader.wait()
            result = monitor.after_upload(result, uploader)
        if exit_status.status == "failed":
            return result
        # A barrier: torchrun kills all ranks as soon as one exits with a status other than 0, as a stopped rank does.
        context.sum([0.0])
        context.close()
        if store is not None:
            dist.destroy_process_group()
        return result


def _set_up_ranks(config: Config, cluster: Cluster, stack: ExitStack) -> None:
    """Sets the variables that torchrun would set. Under SLURM, rank 0 also starts the store."""
    host, port = network.split_address(str(cluster.address))
    if cluster.name == "SLURM":
        variables = {"RANK": cluster.rank, "LOCAL_RANK": cluster.local_rank, "WORLD_SIZE": cluster.world_size}
        variables |= {"LOCAL_WORLD_SIZE": cluster.slots, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR=host)
        torch.set_num_threads(threads_per_slot(cluster.slots or 1))
    if config.device != "cpu":
        os.environ.update(accelerator.sharing_variables(cluster.rank or 0, cluster.local_rank, config.slots_per_gpu))
    if cluster.nodes == 1:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, network.LOOPBACK_INTERFACE)
    claim = None
    if cluster.name == "SLURM" and cluster.rank == 0:
        claim = network.claim_rendezvous(replace(config, rendezvous=cluster.address))
    if claim:
        stack.callback(claim.close)
        # Keep this store alive. torch's own store for the port then shares its server, and so its listening address.
        stack.callback(id, serve_store(claim.listener, config.startup_timeout))


def _share_folder(
    config: Config, context: Context, job_store: dist.Store | None, restarts: int, warn: Callable[[str], None]
) -> tuple[Config, LockedFolder | None, Uploader | None]:
    locked, uploader, key = None, None, f"launcher/run_dir/{next(_CALL_NUMBERS)}"

    def take() -> tuple[Config, str, str]:
        nonlocal locked, uploader
        locked, uploader = _take_folder(config, job_store, key, restarts, warn)
        return locked.config, write_marker(locked.path), locked.token.value

    asked = config.run_dir
    config, marker, os.environ[TOKEN_VARIABLE] = context.run_on_rank_0(take)
    problems: tuple[Problem, ...] = ()
    node, own_folder = (socket.gethostname(), os.environ.get("GROUP_RANK")), None
    try:
        if os.environ["LOCAL_RANK"] == "0" and not locked and not sees_run_folder(config, asked, marker):
            own_folder = str(take_node_folder(asked or str(config.run_dir)))
            write_text(Path(own_folder, OWNER), os.environ[TOKEN_VARIABLE])
    except Refusal as error:
        problems = error.problems
    answers = context.gather((problems, node, own_folder))
    problems = next((found for found, _, _ in answers if found), ())
    own_folder = next((folder for _, other, folder in answers if other == node and folder), None)
    config = replace(config, run_dir=own_folder or config.run_dir)
    if locked:
        remove_marker(locked.path)
    if problems:
        if locked:
            locked.abandon()
        raise Refusal(*problems)
    return config, locked, uploader


def _take_folder(
    config: Config, job_store: dist.Store | None, key: str, restarts: int, warn: Callable[[str], None]
) -> tuple[LockedFolder, Uploader | None]:
    """After a restart, takes the earlier workers' folder. If torchrun has kept its store, `key` names that folder."""
    earlier = job_store.get(key).decode() if job_store and job_store.check([key]) else None
    if earlier is None and restarts:
        earlier = config.run_dir
    # A restart for a change of nodes is not counted. But a run that has ended may be that of an earlier command.
    if earlier and not restarts and read_json(Path(earlier, SUMMARY)).get("status", "stopped") != "stopped":
        earlier = None
    is_restart = bool(earlier) and holds_run(Path(str(earlier)))
    os.environ[RESTARTED_VARIABLE] = str(int(is_restart))
    try:
        config = replace(config, run_dir=earlier, resume="auto") if is_restart else config
        locked, uploader = take_folder_and_store(config, warn)
    except Refusal:
        # A restart must be refused too, and not resume a run that someone else has made in that folder.
        if job_store and not is_restart:
            job_store.set(key, "")
        raise
    if job_store:
        job_store.set(key, str(locked.path))
    if restarts and earlier is None and locked.is_new:
        print(_UNKNOWN_FOLDER, file=sys.stderr)
    return locked, uploader


def _train(plan: Plan, context: Context, cluster: Cluster) -> dict:
    plan.enter_working_folder()
    with context.heartbeat.long_timeout():
        if cluster.local_rank == 0:
            check_recipe(plan).prepare()
        context.sum([0.0])
        recipe = build_recipe(plan.config, plan.given_recipe)
    fields = run_recipe(recipe, plan.config, context)
    del recipe
    return resume_smoke_run(plan, context) if fields is FIRST_PART_DONE else fields


def _first_fault(exit_status: ExitStatus, store: dist.Store | None, monitor: RunMonitor) -> ExitStatus:
    """The rank that fails first prints the error and writes the summary, since rank 0 may be killed before it could."""
    first = exit_status
    with suppress(dist.DistError):
        if store is not None:
            if exit_status.cause == "peer":
                time.sleep(1)
            first = ExitStatus.from_json(store.compare_set("fault", "", exit_status.to_json()))
    monitor.is_owner = first == exit_status
    if first == exit_status:
        return exit_status
    # Wait, or torchrun kills the rank that is still printing the error.
    time.sleep(2)
    return replace(first, error="", problems=())


@contextmanager
def _output_to(log: Path) -> Iterator[tuple[TextIO, TextIO]]:
    """Sends all of this process's output to its log. Yields the streams that it had before."""
    with duplicate_stream(1) as out, duplicate_stream(2) as err, log.open("ab", buffering=0) as file:
        if file.tell():
            file.write(f"\n{START_MARK}\n".encode())
        try:
            _redirect(file.fileno(), file.fileno())
            yield out, err
        finally:
            _redirect(out.fileno(), err.fileno())


def _redirect(out: int, err: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(out, 1)
    os.dup2(err, 2)
