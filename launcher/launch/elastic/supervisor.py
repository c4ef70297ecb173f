"""Watching one round of workers until it is clear how it ends."""

import signal
import time
from dataclasses import replace

from launcher.config.schema import Config
from launcher.launch.elastic.nodes import LOST_SECONDS
from launcher.launch.elastic.rendezvous import Rendezvous
from launcher.launch.elastic.worker_group import NodeWorkers
from launcher.launch.exit_status import ExitStatus

_LISTEN_SECONDS = 0.2
# After a lost connection or a hang, wait this long for a worker or another node to report the cause.
_CAUSE_SECONDS = 2.0
_PING_CHECK_SECONDS = 1.0


class Supervisor:
    """Watches this node's workers during one round, and agrees with the other nodes on its exit status."""

    def __init__(self, workers: NodeWorkers, rendezvous: Rendezvous, config: Config) -> None:
        self._workers, self._rendezvous, self._config = workers, rendezvous, config
        self._stopping: tuple[int, float] | None = None
        self._done = False
        self._stack = ""
        self._hung: int | None = None  # the rank, if it is this node's
        self._progress: tuple[int, int] = (0, 0)
        self._own_busy_count = 0
        self._seconds_without_progress, self._last_poll = 0.0, time.monotonic()
        self._pings: dict[str, int] = {}
        self._silent_for: dict[str, float] = {}
        self._beats_at_pings, self._seconds_since_pings = 0, 0.0

    def ask_to_stop(self, number: int, others_go_on: bool) -> None:
        if self._stopping is None:
            self._rendezvous.count("regroup" if others_go_on else "stop", 1)
            self._stopping = number, time.monotonic() + self._config.grace_seconds
            self._workers.ask_to_stop(number)

    @property
    def is_regrouping(self) -> bool:
        """Whether the workers were stopped only because a node comes or goes."""
        return bool(self._rendezvous.count("regroup")) and not self._rendezvous.count("stop")

    def poll(self) -> ExitStatus | None:
        """The round's exit status, the same on all nodes, or None while it goes on."""
        workers, rendezvous = self._workers, self._rendezvous
        workers.listen(_LISTEN_SECONDS)
        if workers.has_stepped:
            rendezvous.joiners.clear()
        # A node that has reported a fault then waits for the next round, like a newcomer. So read reports second.
        newcomers = rendezvous.newcomers()
        if reported := rendezvous.reported():
            return reported
        if newcomers or (self._stopping is None and workers.stop_signal):
            self.ask_to_stop(workers.stop_signal or signal.SIGTERM, others_go_on=not workers.stop_signal)
        # A long gap between two polls means that the whole job was suspended, so it counts as one second.
        elapsed, self._last_poll = min(time.monotonic() - self._last_poll, 1.0), time.monotonic()
        exit_status = self._stopped() or self._fault() or self._finished() or self._silent_node(elapsed)
        exit_status = exit_status or self._hang(elapsed)
        return exit_status and rendezvous.report(exit_status)

    def save_last_step(self, exit_status: ExitStatus) -> tuple[int, str]:
        """After a fault, on all nodes: lets a worker save the last whole step. Returns that step or 0, and a note."""
        rendezvous = self._rendezvous
        if self._config.script or exit_status.cause not in ("error", "hang", "node"):
            return 0, ""
        workers, is_hang = self._workers, exit_status.cause == "hang"
        if is_hang and rendezvous.size == len(workers.children) == len(workers.frozen()) == 1:
            self._stack, is_hang = self.stack(), False  # That wakes the job's only rank, which then can save.
        step, note = workers.save_last_step(is_hang, self._config.timeout)
        if step and rendezvous.count("nodes that saved", 1) == 1:
            rendezvous.count("saved step", step)
        rendezvous.count("tried to save", 1)
        # The next round would take the run folder from a worker of another node that still writes.
        while not rendezvous.count("saved step") and (tried := rendezvous.count("tried to save")) < rendezvous.size:
            if tried + len(rendezvous.silent_nodes()) >= rendezvous.size:
                break
        step = rendezvous.count("saved step")
        return step, f"Step {step} is saved." if step else note

    def stack(self) -> str:
        """That of the rank that hung, if it is this node's. This kills the other workers."""
        return self._stack or ("" if self._hung is None else self._workers.stack(self._hung))

    def _stopped(self) -> ExitStatus | None:
        if self._stopping is None:
            return None
        number, deadline = self._stopping
        if (self._config.script and self._workers.outcome()) or not self._workers.has_work_to_save:
            return ExitStatus("stopped", signal=number)
        if time.monotonic() > deadline and not self._workers.outcome():
            error = f"The workers did not finish within grace_seconds={self._config.grace_seconds:g}, and were killed."
            return ExitStatus("stopped", signal=number, error=error)
        return None

    def _fault(self) -> ExitStatus | None:
        fault = self._workers.fault()
        if fault is None or (self._stopping and self._config.script):
            return None
        if fault.cause == "peer":
            return self._find_cause() or replace(fault, cause="error")
        # NCCL's watchdog aborts a healthy worker when it loses a node.
        return (fault.cause == "error" and self._lost_node()) or fault

    def _finished(self) -> ExitStatus | None:
        outcome = self._workers.outcome()
        if outcome is None or outcome.status == "failed":
            return None
        if self._rendezvous.count("done", int(not self._done)) >= self._rendezvous.size:
            return outcome
        self._done = True
        return self._lost_node()

    def _silent_node(self, elapsed: float) -> ExitStatus | None:
        """A node that has given no sign of life for `LOST_SECONDS`, in which this node's workers made no progress."""
        self._seconds_since_pings += elapsed
        if self._rendezvous.size == 1 or self._seconds_since_pings < _PING_CHECK_SECONDS:
            return None
        waited, self._seconds_since_pings = self._seconds_since_pings, 0.0
        pings, stalled = self._rendezvous.pings(), self._workers.beats == self._beats_at_pings
        self._silent_for = {
            name: self._silent_for.get(name, 0.0) + waited
            for name, count in pings.items()
            if stalled and count == self._pings.get(name)
        }
        self._pings, self._beats_at_pings = pings, self._workers.beats
        return _lost([name for name, seconds in self._silent_for.items() if seconds >= LOST_SECONDS])

    def _hang(self, elapsed: float) -> ExitStatus | None:
        workers, config = self._workers, self._config
        self._seconds_without_progress += elapsed
        # A node that does slow work, such as compiling, tells the other nodes, so that they keep waiting for it.
        busy = workers.beats != self._progress[0] or (
            workers.has_long_timeout and bool(workers.behind()) and not workers.frozen()
        )
        busy = busy or workers.is_debugging
        self._own_busy_count += busy
        progress = workers.beats, self._rendezvous.count("busy", busy) - self._own_busy_count
        if progress != self._progress or workers.is_debugging:
            self._progress, self._seconds_without_progress = progress, 0.0
        # A script that has never called `launcher.report` gives no sign of life.
        is_watched = not self._done and (workers.beats or not config.script)
        if not is_watched or self._seconds_without_progress < min(config.timeout, config.startup_timeout):
            return None
        key = "startup_timeout" if workers.has_long_timeout and not workers.frozen() else "timeout"
        if self._seconds_without_progress < getattr(config, key):
            return None
        limit = f"{key}={getattr(config, key):g} seconds"
        behind = workers.behind()
        if not behind and (cause := self._find_cause()):
            return cause
        if behind and config.script and not workers.frozen():
            error = f"No rank of the script has called launcher.report() for {limit}. Rank {behind[0]} still runs."
        elif behind:
            state = "is frozen" if workers.frozen() else "is behind"
            others = f" (and rank {', rank '.join(map(str, behind[1:8]))})" if behind[1:] else ""
            error = f"Rank {behind[0]}{others} {state}: no progress for {limit}."
        else:
            error = f"No progress for {limit}, with every rank waiting for another. The network may be at fault."
        exit_status = ExitStatus.failure("hang", error)
        if (reported := self._rendezvous.report(exit_status)).time == exit_status.time:
            self._hung = behind[0] if behind else min(workers.children)
        return reported

    def _find_cause(self) -> ExitStatus | None:
        """The cause of errors that only follow from another: a worker's error, a node's report, or a lost node."""
        deadline = time.monotonic() + _CAUSE_SECONDS
        while time.monotonic() < deadline:
            self._workers.listen(_LISTEN_SECONDS)
            fault = self._workers.fault()
            if cause := self._rendezvous.reported() or (fault if fault and fault.cause != "peer" else None):
                return cause
        return self._lost_node()

    def _lost_node(self) -> ExitStatus | None:
        return _lost(self._rendezvous.silent_nodes())


def _lost(nodes: list[str]) -> ExitStatus | None:
    error = f"Lost the node {', '.join(nodes)}: it has died, or the network to it is down."
    return ExitStatus.failure("node", error) if nodes else None
