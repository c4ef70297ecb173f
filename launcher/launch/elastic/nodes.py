"""What the nodes of a job tell each other through the rendezvous store, beyond who is there."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from launcher.config.schema import Config, flatten, show
from launcher.config.typed import build_config
from launcher.errors import Problem, Refusal, TrainingError, refusal
from launcher.launch import network
from launcher.launch.exit_status import ExitStatus
from launcher.runs.folder import write_text

_PING_SECONDS = 0.5
# A node is lost if it is silent for this long after a worker has failed,
_SILENT_SECONDS = 3.0
# or for this long while the workers make no progress. NCCL may never report a lost node.
LOST_SECONDS = 10.0
_PROOF = ".shared"


def host_store(listener: socket.socket, timeout: float) -> dist.TCPStore:
    """A store on a socket of ours. By itself it would listen on every interface, whatever address it is given."""
    ip, port = listener.getsockname()[:2]
    return dist.TCPStore(
        network.LOOPBACK if ip == "0.0.0.0" else ip,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def leave_proof(folder: Path) -> str:
    """Writes a token that other nodes can see only if they share the folder."""
    token = uuid.uuid4().hex
    write_text(folder / _PROOF, token)
    return token


def check_proof(folder: Path, token: str) -> None:
    for _ in range(10):
        # Listing the folder makes a network file system's client look again.
        with suppress(OSError):
            if _PROOF in os.listdir(folder) and (folder / _PROOF).read_text() == token and os.access(folder, os.W_OK):
                return
        time.sleep(0.3)
    why = f"The node {socket.gethostname()} cannot write to the folder that the first node made there."
    raise refusal(f"run_dir={folder}", why, "Put run_dir on a disk that all nodes share, under the same path.")


def remove_proof(folder: Path) -> None:
    (folder / _PROOF).unlink(missing_ok=True)


class Nodes:
    """This node's link to the others. The host holds the store and the run folder; a guest takes both from it."""

    def __init__(self, config: Config, listener: socket.socket | None, tell: Callable[[str], None]) -> None:
        self._config, self._tell, self.is_host = config, tell, listener is not None
        self._ip, self._port = network.resolve(str(config.rendezvous)), network.split_address(str(config.rendezvous))[1]
        self.name = f"{socket.gethostname()} (process {os.getpid()})"
        # The rendezvous needs a few seconds even when all is well.
        self.patience = max(config.timeout, 30.0)
        self._heard = time.monotonic()
        self.store = host_store(listener, self.patience) if listener else self._wait_for_host()

    def _connect(self) -> dist.TCPStore:
        return dist.TCPStore(self._ip, self._port, timeout=timedelta(seconds=self.patience))

    def _wait_for_host(self) -> dist.TCPStore:
        deadline, told = time.monotonic() + self._config.startup_timeout, False
        while time.monotonic() < deadline:
            try:
                socket.create_connection((self._ip, self._port), timeout=5).close()
                return self._connect()
            except OSError:
                if not told:
                    self._tell(f"Waiting for the node at {self._config.rendezvous}.")
                told = True
                time.sleep(0.3)
        raise TrainingError(f"No node answered at {self._config.rendezvous} within startup_timeout.")

    def keep_in_touch(self, lost: Callable[[], None]) -> None:
        """Shows that this node is alive. A call on a dead link blocks for good, so another thread calls `lost`."""

        def ping() -> None:
            with suppress(dist.DistError):
                store = self._connect()
                while True:
                    store.add(f"alive/{self.name}", 1)
                    self._heard = time.monotonic()
                    time.sleep(_PING_SECONDS)

        def watch() -> None:
            # Counting rounds, not reading the clock, keeps a suspended job from looking like a lost one.
            missed, last = 0, self._heard
            while missed < min(self._config.timeout, LOST_SECONDS) + 2 * _SILENT_SECONDS:
                time.sleep(1)
                missed, last = (missed + 1 if self._heard == last else 0), self._heard
            lost()

        for target in (ping, watch):
            threading.Thread(target=target, daemon=True).start()

    def agree(self, asked: Config, config: Config) -> Config:
        """The host's `config`, if this node was `asked` for the same job and shares its folder."""
        if self.is_host:
            proof = leave_proof(Path(str(config.run_dir)))
            self.store.set("job", json.dumps({"asked": asdict(asked), "config": asdict(config), "proof": proof}))
            return config
        job = json.loads(self.store.get("job"))
        try:
            theirs, unknown = build_config(job["config"])
            problems = unknown + _differences(asked, job["asked"], job["config"])
            if problems:
                raise Refusal(*problems)
            check_proof(Path(str(theirs.run_dir)), job["proof"])
        except Refusal as error:
            self.give_up(ExitStatus.of(error, ""))
            raise
        self.store.set("host_address", self._ip)
        return replace(theirs, rendezvous=config.rendezvous)

    def give_up(self, ending: ExitStatus) -> None:
        """Tells the nodes that are still waiting to start why they need not."""
        with suppress(dist.DistError):
            self.store.set("no_start", ending.to_json())

    def gather(self) -> ExitStatus | None:
        """Waits until enough nodes are ready. Returns the ending of one that never will be."""
        least, deadline = self._config.node_range[0], time.monotonic() + self._config.startup_timeout
        if self.store.add("ready", 1) < least:
            self._tell(f"Waiting at {self._config.rendezvous} for {least} nodes.")
        while (ready := self.store.add("ready", 0)) < least:
            if self.store.check(["no_start"]):
                return ExitStatus.from_json(self.store.get("no_start"))
            if time.monotonic() > deadline:
                raise TrainingError(
                    f"Only {ready} of {least} nodes came to {self._config.rendezvous} in startup_timeout."
                )
            time.sleep(0.05)
        return None

    def address(self) -> str:
        """This node's address as the others reach it."""
        known = self.is_host and self.store.check(["host_address"])
        return network.address_towards(self.store.get("host_address").decode() if known else self._ip)

    def pings(self, names: list[str]) -> dict[str, int]:
        """How many signs of life each of the nodes has given."""
        return {name: self.store.add(f"alive/{name}", 0) for name in names}

    def silent(self, names: list[str]) -> list[str]:
        """Those of the nodes that give no sign of life for a few seconds."""
        before = self.pings(names)
        deadline = time.monotonic() + _SILENT_SECONDS
        while before and time.monotonic() < deadline:
            time.sleep(0.1)
            before = {name: count for name, count in self.pings(list(before)).items() if count == before[name]}
        return list(before)


def _differences(asked: Config, *hosts: dict) -> list[Problem]:
    ours, theirs = flatten(json.loads(json.dumps(asdict(asked)))), [flatten(config) for config in hosts]
    problems = []
    for key in dict.fromkeys([*ours, *theirs[0]]):
        left_open = key == "rendezvous" or (key in ("run_dir", "resume") and ours[key] is None)
        if not left_open and all(ours.get(key) != config.get(key) for config in theirs):
            why = f"The nodes disagree: the rendezvous host has {key}={show(theirs[0].get(key))}."
            what = f"{key}={show(ours.get(key))} on {socket.gethostname()}"
            problems.append(Problem(what, why, "Start every node with the same command."))
    return problems
