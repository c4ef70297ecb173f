"""The rendezvous that starts each round of workers. Several nodes use torch's c10d rendezvous for it."""

import json
import os
import socket
import time
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

from launcher.config.schema import Config
from launcher.launch import network
from launcher.launch.elastic.nodes import Nodes, serve_store
from launcher.launch.exit_status import ExitStatus
from launcher.torch_private import set_rendezvous_clock

# Once the minimum number of nodes is there, a round waits this long for more.
_LAST_CALL = timedelta(seconds=2)


@dataclass(frozen=True)
class Member:
    """What a node tells the others at the start of a round."""

    name: str
    is_host: bool
    rounds: int  # that it has been in before
    restarts: int
    is_joiner: bool


class Rendezvous(RendezvousHandler):
    """Forms the group of nodes for each round, and holds what they share during it.

    Each round gets a new store for its workers, so that none of them finds the address of a dead worker.
    """

    def __init__(self, config: Config, nodes: Nodes | None, listener: socket.socket | None) -> None:
        self._config, self._nodes, self._listener = config, nodes, listener
        self._workers_store: dist.TCPStore | None = None
        self._round_store: dist.Store = dist.HashStore()
        self._names: list[str] = []
        self.address = listener.getsockname()[0] if listener else network.LOOPBACK
        self.restarts = self.rounds = 0
        self.joiners: list[str] = []  # the nodes that came to a running job, and have not finished a step in it
        self.wants_new_round = False
        self._elastic: DynamicRendezvousHandler | None = None
        if nodes is not None:
            # torch's own store for the workers would listen on every interface, and be kept from round to round.
            os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            # torch drops a node by the age of its last heartbeat. The system's clock may jump, or differ among nodes.
            set_rendezvous_clock(nodes.clock)
            self._elastic = DynamicRendezvousHandler.from_backend(
                "job",
                nodes.store,
                C10dRendezvousBackend(nodes.store, "job"),
                *config.node_range,
                local_addr=nodes.address(),
                timeout=RendezvousTimeout(join=timedelta(seconds=nodes.join_timeout), last_call=_LAST_CALL),
                keep_alive_interval=2,
                keep_alive_max_attempt=5,
            )

    def next_rendezvous(self) -> RendezvousInfo:
        self.wants_new_round, self._workers_store = False, None
        rank, size, self._round_store = 0, 1, dist.HashStore()
        if self._elastic and self._nodes:
            rank, size = self._join(self._elastic, self._nodes), self.size
        self.rounds += 1
        if rank == 0:
            listener, self._listener = self._listener or network.listen(self.address), None
            self._workers_store = serve_store(listener, self._config.startup_timeout)
            self._round_store.set("workers", json.dumps([self.address, self._workers_store.port]))
        address, port = json.loads(self._round_store.get("workers"))
        return RendezvousInfo(self._round_store, rank, size, RendezvousStoreInfo(address, port))

    def _join(self, elastic: DynamicRendezvousHandler, nodes: Nodes) -> int:
        """Returns this node's rank in the next round that has the host, without which no workers can start."""
        own, members = Member(nodes.name, nodes.is_host, self.rounds, self.restarts, self.is_joiner), list[Member]()
        while not any(member.is_host for member in members):
            info = elastic.next_rendezvous()
            info.store.set(f"member/{info.rank}", json.dumps(asdict(own)))
            members = [Member(**json.loads(info.store.get(f"member/{node}"))) for node in range(info.world_size)]
        # Rank 0 writes to the run folder, which other nodes may not see. So the host comes first.
        members.sort(key=lambda member: not member.is_host)
        self._round_store, self.address = info.store, nodes.address()
        self._names, self.restarts = [each.name for each in members], max(each.restarts for each in members)
        is_running = any(member.rounds for member in members)
        self.joiners = [each.name for each in members if each.is_joiner or (is_running and not each.rounds)]
        nodes.announce_members(self._names)
        return members.index(own)

    @property
    def is_joiner(self) -> bool:
        return self._nodes is not None and self._nodes.name in self.joiners

    @property
    def size(self) -> int:
        return len(self._names) or 1

    def count(self, what: str, more: int = 0) -> int:
        """A counter that the nodes of this round share."""
        return self._round_store.add(what, more)

    def report(self, exit_status: ExitStatus) -> ExitStatus:
        """Sets the round's exit status, unless another node has set it. Returns the one that was set first."""
        # If the job cannot do without the joiners, an error that a restart may cure is left to `max_restarts`.
        are_needed = self.size - len(self.joiners) < self._config.node_range[0]
        would_repeat = exit_status.status == "refused" or exit_status.cause == "fatal"
        if self.joiners and (would_repeat or (exit_status.cause in ("error", "hang") and not are_needed)):
            exit_status = replace(exit_status, cause="joiner")
        return ExitStatus.from_json(self._round_store.compare_set("exit_status", "", exit_status.to_json()))

    def reported(self) -> ExitStatus | None:
        return (
            ExitStatus.from_json(self._round_store.get("exit_status"))
            if self._round_store.check(["exit_status"])
            else None
        )

    def newcomers(self) -> int:
        return self._elastic.num_nodes_waiting() if self._elastic else 0

    def pings(self) -> dict[str, int]:
        return self._nodes.pings(self._names) if self._nodes else {}

    def silent_nodes(self) -> list[str]:
        return self._nodes.silent(self._names) if self._nodes else []

    def leave(self) -> None:
        """The host waits for the other nodes, because the store ends with its process."""
        self.count("left", 1)
        deadline = time.monotonic() + 5
        while self._nodes and self._nodes.is_host and self.count("left") < self.size and time.monotonic() < deadline:
            time.sleep(0.02)

    def num_nodes_waiting(self) -> int:
        # torch starts a new round at once when this is positive, so it stays 0 until the workers have saved.
        return int(self.wants_new_round)

    def get_run_id(self) -> str:
        return Path(str(self._config.run_dir)).name

    def get_backend(self) -> str:
        return "c10d" if self._elastic else "static"

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """The rendezvous ends with its host's process."""

    def shutdown(self) -> bool:
        return True
