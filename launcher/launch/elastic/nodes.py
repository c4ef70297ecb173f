"""What the nodes of a job share through the rendezvous store: the config, readiness and signs of life."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from launcher.config.schema import Config, flatten, show
from launcher.config.secrets import hashes_of, shown_values, with_own_secrets
from launcher.config.targets import script_file
from launcher.config.typed import build_config
from launcher.errors import Problem, Refusal, TrainingError, refusal
from launcher.launch import network
from launcher.launch.exit_status import ExitStatus
from launcher.launch.shared_folder import sees_run_folder, take_node_folder, write_marker
from launcher.runs.sources import digest_of

_PING_SECONDS = 0.5
# A node is lost if it is silent for this long after a worker has failed,
_SILENT_SECONDS = 3.0
# or for this long while the workers make no progress. NCCL may never report a lost node.
LOST_SECONDS = 10.0


def serve_store(listener: socket.socket, timeout: float) -> dist.TCPStore:
    """A store that serves on `listener`. With its own socket it would always listen on all interfaces."""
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


class Nodes:
    """This node's connection to the other nodes.

    The host is the node at the rendezvous address. It serves the store and owns the run folder. The others are guests.
    """

    def __init__(self, config: Config, listener: socket.socket | None, note: Callable[[str], None]) -> None:
        self._config, self._note, self.is_host = config, note, listener is not None
        self._ip, self._port = network.resolve(str(config.rendezvous)), network.split_address(str(config.rendezvous))[1]
        self.name = f"{socket.gethostname()} (process {os.getpid()})"
        # The rendezvous needs a few seconds even when all is well.
        self.join_timeout = max(config.timeout, 30.0)
        self._last_answer = time.monotonic()
        self.store = serve_store(listener, self.join_timeout) if listener else self._wait_for_host()
        self.is_spare = False  # The job was full when this node came, and still is.
        self.has_own_folder = False  # It cannot see the run folder.
        self._clock_offset = 0.0
        self._sync_clock(self.store)

    def clock(self) -> float:
        """The host's monotonic clock, to within a ping."""
        return time.monotonic() + self._clock_offset

    def _sync_clock(self, store: dist.Store) -> None:
        if self.is_host:
            store.set("clock", str(time.monotonic()))
        else:
            self._clock_offset = float(store.get("clock")) - time.monotonic()

    def _connect(self) -> dist.TCPStore:
        return dist.TCPStore(self._ip, self._port, timeout=timedelta(seconds=self.join_timeout))

    def _wait_for_host(self) -> dist.TCPStore:
        deadline, told = time.monotonic() + self._config.startup_timeout, False
        while time.monotonic() < deadline:
            try:
                socket.create_connection((self._ip, self._port), timeout=5).close()
                return self._connect()
            except OSError:
                if not told:
                    self._note(f"Waiting for the node at {self._config.rendezvous}.")
                told = True
                time.sleep(0.3)
        raise TrainingError(f"No node answered at {self._config.rendezvous} within startup_timeout.")

    def start_pinging(self, lost: Callable[[], None]) -> None:
        """Pings the store, and calls `lost` when it stops answering. A ping on a dead link never returns."""

        def ping() -> None:
            with suppress(dist.DistError):
                store = self._connect()
                while True:
                    store.add(f"alive/{self.name}", 1)
                    self._sync_clock(store)
                    self._last_answer = time.monotonic()
                    time.sleep(_PING_SECONDS)

        def watch() -> None:
            # Count the sleeps instead of reading the clock, so that a suspended job does not look like a lost one.
            missed, last = 0, self._last_answer
            while missed < min(self._config.timeout, LOST_SECONDS) + 2 * _SILENT_SECONDS:
                time.sleep(1)
                missed, last = (missed + 1 if self._last_answer == last else 0), self._last_answer
            lost()

        for target in (ping, watch):
            threading.Thread(target=target, daemon=True).start()

    def agree(self, asked: Config, config: Config) -> Config:
        """Returns the host's config. Raises `Refusal` if this node was asked for another job, or lacks the folder."""
        script = digest_of(script_file(config.script, config.python_path))
        if self.is_host:
            # The store answers anyone who can reach it, so each node brings its own secrets.
            job = {"asked": shown_values(asdict(asked)), "config": shown_values(asdict(config)), "script": script}
            marker = write_marker(Path(str(config.run_dir)))
            self.store.set("job", json.dumps(job | {"marker": marker, "hashes": hashes_of(asdict(asked), marker)}))
            return config
        job = json.loads(self.store.get("job"))
        try:
            theirs, unknown = build_config(with_own_secrets(job["config"], asdict(asked)))
            problems = unknown + _differences(asked, job["asked"], job["config"])
            for key, digest in hashes_of(asdict(asked), job["marker"]).items():
                if job["hashes"].get(key, digest) != digest and not key.startswith("storage_options."):
                    why = "The nodes disagree: the environment gives it another value on the rendezvous host."
                    problems.append(Problem(f"{key} on {socket.gethostname()}", why, "Set it alike on all nodes."))
            if problems:
                raise Refusal(*problems)
            if script != job.get("script"):
                why = f"{config.script} differs between the node {socket.gethostname()} and the rendezvous host."
                raise refusal("the nodes have different code", why, "Copy the same files to all nodes.")
            if not sees_run_folder(theirs, asked.run_dir, job["marker"]):
                theirs = replace(theirs, run_dir=str(take_node_folder(asked.run_dir or str(theirs.run_dir))))
                self.has_own_folder = True
        except Refusal as error:
            self.give_up(ExitStatus.of(error, ""))
            raise
        self.store.set("host_address", self._ip)
        return replace(theirs, rendezvous=config.rendezvous, python_path=config.python_path)

    def announce_members(self, names: list[str]) -> None:
        if self.is_host:
            self.store.set("members", json.dumps(names))

    def watch_for_room(self, refuse: Callable[[Refusal], None]) -> None:
        """If the job is full, this node waits as a spare. It calls `refuse` if no place can ever become free."""
        config, (minimum, maximum) = self._config, self._config.node_range
        full = f"The job at {config.rendezvous} is full: it has its {maximum} nodes."

        def watch() -> None:
            with suppress(dist.DistError):
                store, names = self._connect(), list[str]()
                while self.name not in names:
                    if len(names) == maximum and not self.is_spare and not self.silent(names):
                        if minimum == maximum and not config.max_restarts:
                            fix = f"To let more nodes join, start the job with nodes={minimum}..{maximum + 1}."
                            refuse(refusal(f"nodes={config.nodes}", full, fix))
                        self._note(f"{full} This node waits, and joins if one of them leaves.")
                        self.is_spare = True
                    time.sleep(_PING_SECONDS)
                    names = json.loads(store.get("members")) if store.check(["members"]) else []
                self.is_spare = False

        threading.Thread(target=watch, daemon=True).start()

    def give_up(self, exit_status: ExitStatus) -> None:
        """Tells the nodes that are still waiting that the job cannot start, and why."""
        with suppress(dist.DistError):
            self.store.set("no_start", exit_status.to_json())

    def wait_until_ready(self) -> ExitStatus | None:
        """Waits until enough nodes are ready. Returns the exit status of a node that gave up, if one did."""
        minimum, deadline = self._config.node_range[0], time.monotonic() + self._config.startup_timeout
        if self.store.add("ready", 1) < minimum:
            self._note(f"Waiting at {self._config.rendezvous} for {minimum} nodes.")
        while (ready := self.store.add("ready", 0)) < minimum:
            if self.store.check(["no_start"]):
                return ExitStatus.from_json(self.store.get("no_start"))
            if time.monotonic() > deadline:
                raise TrainingError(
                    f"Only {ready} of {minimum} nodes came to {self._config.rendezvous} within startup_timeout."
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


def _differences(asked: Config, *host_configs: dict) -> list[Problem]:
    ours = flatten(json.loads(json.dumps(shown_values(asdict(asked)))))
    theirs = [flatten(config) for config in host_configs]
    problems = []
    for key in dict.fromkeys([*ours, *theirs[0]]):
        may_differ = key in ("rendezvous", "python_path") or (key in ("run_dir", "resume") and ours[key] is None)
        may_differ |= key.startswith("storage_options.") or (key == "run_dir" and bool(asked.upload_to))
        if not may_differ and all(ours.get(key) != config.get(key) for config in theirs):
            why = f"The nodes disagree: the rendezvous host has {key}={show(theirs[0].get(key))}."
            what = f"{key}={show(ours.get(key))} on {socket.gethostname()}"
            problems.append(Problem(what, why, "Start every node with the same command."))
    return problems
