"""A node's elastic agent. It runs in a child of the fork server, so that the launcher itself never imports torch."""

import json
import os
import signal
import socket
import threading
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousTimeoutError

from launcher.config.schema import Config
from launcher.config.targets import script_file
from launcher.distributed.accelerator import sharing_variables
from launcher.distributed.slots import ALL_SLOTS, ASKED_DEVICE
from launcher.errors import Refusal
from launcher.launch import network
from launcher.launch.elastic.messages import ConfigDecided, Note, Restarting, Stop, WorkersStarting
from launcher.launch.elastic.nodes import Nodes
from launcher.launch.elastic.rendezvous import Rendezvous
from launcher.launch.elastic.supervisor import Supervisor
from launcher.launch.elastic.worker_group import NodeWorkers
from launcher.launch.exit_status import ExitStatus
from launcher.launch.forkserver.client import Child
from launcher.launch.last_save import with_save_note
from launcher.launch.placement import count_workers, hardware_of, place
from launcher.launch.plan import Plan
from launcher.launch.repeat.search import STARTING, with_cause
from launcher.launch.shared_folder import remove_marker
from launcher.runs.folder import OWNER, add_event, write_text
from launcher.runs.ownership import TOKEN_VARIABLE, FolderToken
from launcher.runs.sources import digest_of
from launcher.training.last_step import SAVED_STEP

_NEVER_MET = (
    "The script's {} ranks did not train together: they never joined one process group, so each ran on its own. "
    "Call torch.distributed.init_process_group(), give Lightning's Trainer devices={}, or use slots=1."
)


class LauncherConnection:
    """The agent's connection to the launcher that started it. `signal` is the stop signal that it passed on, or 0."""

    def __init__(self, channel: Connection) -> None:
        self._channel, self._lock = channel, threading.RLock()
        self.signal = 0
        self.has_workers = False
        self.is_guest = False
        self._answered = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        with self._lock:
            self._channel.send(message)

    def announce_ranks(self, ranks: list[int], world_size: int) -> None:
        """Returns once the launcher watches the logs of these ranks, so that it misses none of their output."""
        self._answered.clear()
        self.send(WorkersStarting(ranks, world_size))
        self._answered.wait(5)

    def note(self, text: str) -> None:
        self.send(Note(text))

    def finish(self, exit_status: ExitStatus) -> NoReturn:
        with self._lock:
            self.send(exit_status)
            os._exit(0)

    def _listen(self) -> None:
        # Without workers this thread ends the agent, since the main thread may be blocked, waiting for other nodes.
        while self.has_workers or not self.signal:
            try:
                if self._channel.poll(0.05 if self.signal else None):
                    if isinstance(message := self._channel.recv(), Stop):
                        self.signal = message.signal
                    self._answered.set()
            except (EOFError, OSError):
                os._exit(1)
        self.finish(ExitStatus("stopped", signal=self.signal, others_go_on=self.is_guest))


def run_agent(channel: Connection, fds: Sequence[int], plan: Plan, asked: Config, check_only: bool) -> None:
    """Runs this node's part of the job. `asked` is the config as the user gave it, before the run folder was chosen.

    `fds` has the fork server's socket, a file for the output of `prepare`, and the rendezvous port on the host node.
    """
    launcher = LauncherConnection(channel)
    requests, listener = socket.socket(fileno=fds[0]), socket.socket(fileno=fds[2]) if fds[2:] else None
    nodes = None
    try:
        config = place(plan.config)
        if config.node_range[1] > 1 and not check_only:
            nodes, listener = Nodes(config, listener, launcher.note), None
            nodes.start_pinging(lambda: launcher.finish(_lost_rendezvous(plan.config, nodes)))
            config, launcher.is_guest = nodes.agree(place(asked), config), not nodes.is_host
            nodes.watch_for_room(lambda error: launcher.finish(ExitStatus.of(error, "")))
        launcher.send(ConfigDecided(config, hardware_of(config, count_workers(config))))
        os.environ[ASKED_DEVICE] = asked.device  # The workers inherit it.
        plan = replace(plan, config=config)
        exit_status = ExitStatus("completed") if config.script else _preflight(requests, plan, fds[1], not check_only)
        if nodes and exit_status.status != "completed":
            nodes.give_up(exit_status)
        elif exit_status.status == "completed" and not check_only:
            gave_up = nodes and nodes.wait_until_ready()
            exit_status = gave_up or Agent(launcher, requests, plan, nodes, listener).run_to_end()
    except RendezvousTimeoutError:
        error = f"Too few nodes came back to {plan.config.rendezvous} in time."
        exit_status = ExitStatus.failure("fatal", error)
    except (dist.DistError, RendezvousError) as error:
        exit_status = _lost_rendezvous(plan.config, nodes) if nodes else ExitStatus.of(error, "The agent")
    except Exception as error:
        exit_status = ExitStatus.of(error, "The agent")
    if nodes and nodes.is_host and (folder := FolderToken(Path(str(plan.config.run_dir)), plan.folder_token).find()):
        remove_marker(folder)
    launcher.finish(exit_status)


def _lost_rendezvous(config: Config, nodes: Nodes | None) -> ExitStatus:
    error = f"Lost the connection to the rendezvous at {config.rendezvous}: its node has gone, or the network is down."
    if nodes and nodes.is_spare:
        error = (
            f"The job at {config.rendezvous} has ended, or cannot be reached. It was full, so this node did not train."
        )
    return ExitStatus.failure("fatal", error)


def _turned_away(exit_status: ExitStatus) -> ExitStatus:
    heading = "This node is turned away, and the others go on."
    if exit_status.status == "refused":
        return ExitStatus.of(Refusal(*exit_status.problems, heading), "")
    return replace(exit_status, error=f"{heading}\n{exit_status.error}")


def _preflight(requests: socket.socket, plan: Plan, output: int, prepare: bool) -> ExitStatus:
    child = Child(requests, "launcher.launch.worker:preflight", (plan, prepare), output)
    for _ in range(int(plan.config.startup_timeout * 10) + 1):
        wait(child.wait_handles, 0.1)
        code = child.exit_code
        if messages := child.messages():
            return messages[0]
        if code is not None:
            return ExitStatus.of_exit(code, "Preparing the recipe", "")
    limit = f"startup_timeout={plan.config.startup_timeout:g} seconds"
    return ExitStatus.failure("fatal", f"Importing and preparing the recipe took more than {limit}.")


class Agent(SimpleElasticAgent):
    """torch's elastic agent, with workers from the fork server.

    A round lasts from one start of all workers until they end. The base class runs the rounds and assigns the ranks.
    This class decides after each round whether another one follows.
    """

    _supervisor: Supervisor  # of the running round

    def __init__(
        self,
        launcher: LauncherConnection,
        requests: socket.socket,
        plan: Plan,
        nodes: Nodes | None,
        listener: socket.socket | None,
    ) -> None:
        self._launcher, self._requests, self._plan, self._config = launcher, requests, plan, plan.config
        self._is_host = nodes is None or nodes.is_host
        self._has_own_folder = nodes is not None and nodes.has_own_folder
        self._token = FolderToken(Path(str(plan.config.run_dir)), plan.folder_token)
        self._handler = Rendezvous(plan.config, nodes, listener)
        self._workers: NodeWorkers | None = None
        self._exit_status = ExitStatus("completed")
        self._saved_step, self._save_note = 0, ""  # after the last fault
        self._own_fault: ExitStatus | None = None
        self._script = script_file(plan.config.script, plan.config.python_path)
        self._script_digest = digest_of(self._script)
        spec = WorkerSpec(
            "default",
            count_workers(plan.config),
            self._handler,
            entrypoint=plan.config.script or plan.task,
            max_restarts=plan.config.max_restarts,
            # The base class need not sleep, because `Supervisor.poll` waits for the workers.
            monitor_interval=1e-4,
        )
        super().__init__(spec)

    def run_to_end(self) -> ExitStatus:
        self.run()
        if self._exit_status.can_repeat and (store := self.get_worker_group().store):
            self._launcher.note(STARTING)
            arguments = self._own_fault, store, self._requests, self._plan
            self._exit_status = with_cause(self._exit_status, *arguments, self._gives_up_repeat)
        self._handler.leave()
        return with_save_note(self._exit_status, self._save_note)

    def _gives_up_repeat(self) -> bool:
        return bool(self._launcher.signal or self._handler.silent_nodes())

    def _renew_folder_token(self, store: dist.Store) -> str:
        """The token of this round's workers. From here on, workers of earlier rounds cannot write to the run folder."""
        if self._is_host:
            store.set("folder", json.dumps([self._token.start_round(), str(self._token.locate())]))
        token, run_dir = json.loads(store.get("folder"))
        if self._has_own_folder:
            write_text(Path(str(self._config.run_dir), OWNER), token)
            return token
        self._config = replace(self._config, run_dir=run_dir)  # The folder may have been renamed.
        self._plan = replace(self._plan, config=self._config)
        return token

    def _start_workers(self, group: WorkerGroup) -> dict[int, Any]:
        assert group.store is not None
        token = self._renew_folder_token(group.store)
        if (digest := digest_of(self._script)) != self._script_digest:
            self._launcher.note(f"{self._config.script} has changed. The workers restart with the new version.")
            self._script_digest = digest
        self._launcher.has_workers = True
        interface = network.interface_of(self._handler.address)
        # NCCL would end a worker that has lost a peer. A recipe's worker still has a step to save, and is watched.
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1" if self._config.script else "0"}
        if not self._config.script:  # After a failed kernel, NCCL's watchdog would abort the rank before it can report.
            defaults |= {"TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
        if interface:
            # By default gloo looks up the machine's name, which may give a public address or one that no node reaches.
            defaults |= {"GLOO_SOCKET_IFNAME": interface}
        if group.group_world_size == 1:
            defaults |= {"NCCL_SOCKET_IFNAME": network.LOOPBACK_INTERFACE}
        environments, slots = {}, int(self._config.slots or 1) * self._handler.size
        for worker in group.workers:
            variables = {
                "RANK": worker.global_rank,
                "LOCAL_RANK": worker.local_rank,
                "GROUP_RANK": group.group_rank,
                "ROLE_RANK": worker.role_rank,
                "ROLE_NAME": group.spec.role,
                "WORLD_SIZE": worker.world_size,
                "LOCAL_WORLD_SIZE": group.spec.local_world_size,
                "GROUP_WORLD_SIZE": group.group_world_size,
                "ROLE_WORLD_SIZE": worker.role_world_size,
                "MASTER_ADDR": group.master_addr,
                "MASTER_PORT": group.master_port,
                "TORCHELASTIC_RESTART_COUNT": self._handler.restarts,
                "TORCHELASTIC_MAX_RESTARTS": group.spec.max_restarts,
                "TORCHELASTIC_RUN_ID": self._handler.get_run_id(),
                "TORCHELASTIC_USE_AGENT_STORE": True,
                "TORCHELASTIC_ERROR_FILE": Path(str(self._config.run_dir), "logs", f"error-{worker.global_rank}.json"),
                "LAUNCHER_RUN_DIR": self._config.run_dir,
                ALL_SLOTS: slots,
                SAVED_STEP: self._saved_step or "",
                TOKEN_VARIABLE: token,
            }
            if self._config.device != "cpu":
                variables |= sharing_variables(worker.global_rank, worker.local_rank, self._config.slots_per_gpu)
            unset = {name: value for name, value in defaults.items() if name not in os.environ}
            environments[worker.global_rank] = unset | {name: str(value) for name, value in variables.items()}
        self._launcher.announce_ranks(list(environments), slots)
        self._workers = NodeWorkers(self._requests, self._plan, environments)
        self._supervisor = Supervisor(self._workers, self._handler, self._config)
        return {worker.local_rank: worker.global_rank for worker in group.workers}

    def _monitor_workers(self, group: WorkerGroup) -> RunResult:
        config, supervisor, stop_signal = self._config, self._supervisor, self._launcher.signal
        can_shrink = self._handler.size > config.node_range[0]
        if stop_signal:
            supervisor.ask_to_stop(stop_signal, others_go_on=can_shrink and not self._is_host)
        exit_status = supervisor.poll()
        if exit_status is None:
            return RunResult(WorkerState.HEALTHY)
        self._saved_step, self._save_note = supervisor.save_last_step(exit_status)
        if stack := supervisor.stack():
            exit_status = replace(
                exit_status, error=f"{exit_status.error}\nIts Python stack, innermost call first:\n{stack}"
            )
        if exit_status.cause == "joiner" and self._handler.is_joiner:
            return self._end(_turned_away(exit_status), group)
        if exit_status.status == "stopped":
            regroups = supervisor.is_regrouping
            exit_status = replace(exit_status, others_go_on=regroups and not self._is_host)
        else:
            regroups = exit_status.cause == "joiner" or (exit_status.cause == "node" and can_shrink)
        restarts = exit_status.cause in ("error", "hang", "node") and self._handler.restarts < config.max_restarts
        # A worker that fails while the job is being stopped must not start it again.
        if (regroups or restarts) and not (self._launcher.signal or self._handler.count("stop")):
            reason = exit_status.headline or "A node is joining or leaving."
            if exit_status.cause == "joiner":
                cause = " ".join(exit_status.error.split()) if exit_status.problems else reason
                reason = f"The joining node {', '.join(self._handler.joiners)} is turned away. {cause}"
            self._handler.restarts += not regroups
            self._launcher.send(
                Restarting(f"{reason}\n{self._save_note}".rstrip(), self._handler.restarts, is_counted=not regroups)
            )
            if self._is_host:
                add_event(self._token.locate(), "restart", reason=reason)
            self._handler.wants_new_round = regroups
            return RunResult(WorkerState.HEALTHY if regroups else WorkerState.FAILED)
        if exit_status.status == "refused" and self._handler.rounds > 1:
            # The job has started before, so this is no mistake in its command.
            exit_status = ExitStatus.failure("fatal", f"The workers cannot restart.\n{exit_status.error}")
        return self._end(exit_status, group)

    def _end(self, exit_status: ExitStatus, group: WorkerGroup) -> RunResult:
        self._exit_status, self._remaining_restarts = exit_status, 0
        self._own_fault = self._workers.fault() if self._workers else None
        if exit_status.status != "completed":
            return RunResult(WorkerState.FAILED)
        if self._config.script and group.workers[0].world_size > 1 and self._workers and not self._workers.has_joined:
            self._launcher.send(Note(_NEVER_MET.format(group.workers[0].world_size, len(group.workers)), True))
        return RunResult(WorkerState.SUCCEEDED, {worker.global_rank: None for worker in group.workers})

    def _stop_workers(self, group: WorkerGroup) -> None:
        self._shutdown()
        # After the last round the exit status is known, and a late signal must not replace it.
        self._launcher.has_workers = self._exit_status.status != "completed"

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 30) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    def _exit_barrier(self) -> None:
        """Not needed: the supervisor ends a round only when the workers of all nodes have ended."""
