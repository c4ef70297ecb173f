"""A node's elastic agent. It runs in a child of the fork server, so that the launcher itself never imports torch."""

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
from launcher.launch import network
from launcher.launch.elastic.nodes import Nodes, remove_proof
from launcher.launch.elastic.rendezvous import Rendezvous
from launcher.launch.elastic.supervisor import Supervisor
from launcher.launch.elastic.worker_group import NodeWorkers
from launcher.launch.exit_status import ExitStatus
from launcher.launch.forkserver.client import Child
from launcher.launch.placement import place
from launcher.launch.plan import Plan
from launcher.runs.folder import add_event


class Launcher:
    """The agent's line to the launcher that started it. Messages go up as pairs, and stop signals come down."""

    def __init__(self, channel: Connection) -> None:
        self._channel, self._lock = channel, threading.RLock()
        self.signal = 0
        self.has_workers = False
        self._answered = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, value: Any) -> None:
        with self._lock:
            self._channel.send((kind, value))

    def announce_ranks(self, ranks: list[int], world_size: int) -> None:
        """Returns once the launcher has noted where their logs end, so that it echoes all that they add."""
        self._answered.clear()
        self.send("ranks", (ranks, world_size))
        self._answered.wait(5)

    def tell(self, text: str) -> None:
        self.send("note", text)

    def finish(self, ending: ExitStatus) -> NoReturn:
        with self._lock:
            self.send("ending", ending)
            os._exit(0)

    def _listen(self) -> None:
        # The main thread may be waiting for other nodes, in calls that nothing interrupts.
        while self.has_workers or not self.signal:
            try:
                if self._channel.poll(0.05 if self.signal else None):
                    self.signal = self._channel.recv() or self.signal
                    self._answered.set()
            except (EOFError, OSError):
                os._exit(1)
        self.finish(ExitStatus("stopped", signal=self.signal))


def run_agent(channel: Connection, fds: Sequence[int], plan: Plan, asked: Config, check_only: bool) -> None:
    """`fds`: the fork server, a file for the output of `prepare`, and the rendezvous port if this node hosts it."""
    launcher = Launcher(channel)
    requests, listener = socket.socket(fileno=fds[0]), socket.socket(fileno=fds[2]) if fds[2:] else None
    nodes = None
    try:
        config = place(plan.config)
        if config.node_range[1] > 1 and not check_only:
            nodes, listener = Nodes(config, listener, launcher.tell), None
            nodes.keep_in_touch(lambda: launcher.finish(_lost_rendezvous(plan.config)))
            config = nodes.agree(place(asked), config)
        launcher.send("config", config)
        plan = replace(plan, config=config)
        ending = ExitStatus("completed") if config.script else _preflight(requests, plan, fds[1], not check_only)
        if nodes and ending.status != "completed":
            nodes.give_up(ending)
        elif ending.status == "completed" and not check_only:
            ending = (nodes and nodes.gather()) or Agent(launcher, requests, plan, nodes, listener).run_to_end()
    except RendezvousTimeoutError:
        error = f"Too few nodes came back to {plan.config.rendezvous} in time, or it had no room for this one."
        ending = ExitStatus.failure("fatal", error)
    except (dist.DistError, RendezvousError) as error:
        ending = _lost_rendezvous(plan.config) if nodes else ExitStatus.of(error, "The agent")
    except Exception as error:
        ending = ExitStatus.of(error, "The agent")
    if nodes and nodes.is_host:
        remove_proof(Path(str(plan.config.run_dir)))
    launcher.finish(ending)


def _lost_rendezvous(config: Config) -> ExitStatus:
    error = f"Lost the connection to the rendezvous at {config.rendezvous}: its node has gone, or the network is down."
    return ExitStatus.failure("fatal", error)


def _preflight(requests: socket.socket, plan: Plan, output: int, prepare: bool) -> ExitStatus:
    child = Child(requests, "launcher.launch.worker:preflight", (plan, prepare), output)
    for _ in range(int(plan.config.startup_timeout * 10) + 1):
        wait(child.wakers, 0.1)
        code = child.exit_code
        if messages := child.messages():
            return messages[0]
        if code is not None:
            return ExitStatus.of_exit(code, "Preparing the recipe", "")
    limit = f"startup_timeout={plan.config.startup_timeout:g} seconds"
    return ExitStatus.failure("fatal", f"Importing and preparing the recipe took more than {limit}.")


class Agent(SimpleElasticAgent):
    """Elastic runs the rounds, ranks and restarts. This starts workers from the fork server, and judges their ends."""

    def __init__(
        self,
        launcher: Launcher,
        requests: socket.socket,
        plan: Plan,
        nodes: Nodes | None,
        listener: socket.socket | None,
    ) -> None:
        self._launcher, self._requests, self._plan, self._config = launcher, requests, plan, plan.config
        self._is_host = nodes is None or nodes.is_host
        self._handler = Rendezvous(plan.config, nodes, listener)
        self._workers: NodeWorkers | None = None
        self._ending = ExitStatus("completed")
        spec = WorkerSpec(
            "default",
            int(plan.config.slots or 1),
            self._handler,
            entrypoint=plan.config.script or plan.task,
            max_restarts=plan.config.max_restarts,
            # The supervisor does the waiting, on the workers themselves.
            monitor_interval=1e-4,
        )
        super().__init__(spec)

    def run_to_end(self) -> ExitStatus:
        self.run()
        self._handler.leave()
        return self._ending

    def _start_workers(self, group: WorkerGroup) -> dict[int, Any]:
        self._launcher.has_workers = True
        interface = network.interface_of(self._handler.address)
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        if interface:
            # Left alone, gloo would go by the host's name, which may mean a public address or a useless one.
            defaults |= {"GLOO_SOCKET_IFNAME": interface}
        if group.group_world_size == 1:
            defaults |= {"NCCL_SOCKET_IFNAME": network.LOOPBACK_INTERFACE}
        environments = {}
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
            }
            unset = {name: value for name, value in defaults.items() if name not in os.environ}
            environments[worker.global_rank] = unset | {name: str(value) for name, value in variables.items()}
        self._launcher.announce_ranks(list(environments), group.workers[0].world_size)
        self._workers = NodeWorkers(self._requests, self._plan, environments)
        self._supervisor = Supervisor(self._workers, self._handler, self._config)
        return {worker.local_rank: worker.global_rank for worker in group.workers}

    def _monitor_workers(self, group: WorkerGroup) -> RunResult:
        config, supervisor, asked = self._config, self._supervisor, self._launcher.signal
        can_shrink = self._handler.size > config.node_range[0]
        if asked:
            supervisor.ask_to_stop(asked, others_go_on=can_shrink and not self._is_host)
        ending = supervisor.poll()
        if ending is None:
            return RunResult(WorkerState.HEALTHY)
        if supervisor.stack:
            ending = replace(
                ending, error=f"{ending.error}\nIts Python stack, innermost call first:\n{supervisor.stack}"
            )
        regroups = supervisor.is_regrouping if ending.status == "stopped" else ending.cause == "node" and can_shrink
        restarts = ending.cause in ("error", "hang", "node") and self._remaining_restarts > 0
        # A worker that fails while the job is being stopped must not start it again.
        if (regroups or restarts) and not (self._launcher.signal or self._handler.count("stop")):
            reason = ending.headline or "A node is joining or leaving."
            self._handler.restarts += not regroups
            self._launcher.send("restart", (reason, self._handler.restarts, not regroups))
            if self._is_host:
                add_event(Path(str(config.run_dir)), "restart", reason=reason)
            self._handler.wants_new_round = regroups
            return RunResult(WorkerState.HEALTHY if regroups else WorkerState.FAILED)
        self._ending, self._remaining_restarts = ending, 0
        if ending.status != "completed":
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, {worker.global_rank: None for worker in group.workers})

    def _stop_workers(self, group: WorkerGroup) -> None:
        self._shutdown()
        # After the last round the ending is known, and must not be overtaken by a late signal.
        self._launcher.has_workers = self._ending.status != "completed"

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 30) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    def _exit_barrier(self) -> None:
        """A round is only finished once every node's workers are."""
