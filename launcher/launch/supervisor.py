"""Watching one round of workers until it is clear how it ends."""

import signal
import time
from dataclasses import replace

from launcher.config.schema import Config
from launcher.launch.crew import Crew
from launcher.launch.ending import Ending
from launcher.launch.meeting import Meeting

_LISTEN_SECONDS = 0.2
# How long the cause of a lost connection, or another node's word on a hang, is waited for.
_WORD_SECONDS = 2.0


class Supervisor:
    def __init__(self, crew: Crew, meeting: Meeting, config: Config) -> None:
        self._crew, self._meeting, self._config = crew, meeting, config
        self._stopping: tuple[int, float] | None = None
        self._done = False
        self.stack = ""  # of the rank that hung, if it is this node's
        self._progress: tuple[int, int] = (0, 0)
        self._busy_told = 0
        self._quiet, self._clock = 0.0, time.monotonic()

    def ask_to_stop(self, number: int, others_go_on: bool) -> None:
        if self._stopping is None:
            self._meeting.count("regroup" if others_go_on else "stop", 1)
            self._stopping = number, time.monotonic() + self._config.grace_seconds
            self._crew.ask_to_stop(number)

    @property
    def is_regrouping(self) -> bool:
        """Whether the workers were stopped only because a node comes or goes."""
        return bool(self._meeting.count("regroup")) and not self._meeting.count("stop")

    def poll(self) -> Ending | None:
        """The round's ending, the same on all nodes, or None while it goes on."""
        crew, meeting = self._crew, self._meeting
        crew.listen(_LISTEN_SECONDS)
        # A node that has reported a fault then waits for the next round, so its report is looked at second.
        newcomers = meeting.newcomers()
        if reported := meeting.reported():
            return reported
        if newcomers or (self._stopping is None and crew.stop_signal):
            self.ask_to_stop(crew.stop_signal or signal.SIGTERM, others_go_on=not crew.stop_signal)
        ending = self._stopped() or self._fault() or self._finished() or self._hang()
        return ending and meeting.report(ending)

    def _stopped(self) -> Ending | None:
        if self._stopping is None:
            return None
        number, deadline = self._stopping
        if (self._config.script and self._crew.outcome()) or not self._crew.has_work_to_save:
            return Ending("stopped", signal=number)
        if time.monotonic() > deadline and not self._crew.outcome():
            error = f"The workers did not finish within grace_seconds={self._config.grace_seconds:g}, and were killed."
            return Ending("stopped", signal=number, error=error)
        return None

    def _fault(self) -> Ending | None:
        fault = self._crew.fault()
        if fault is None or (self._stopping and self._config.script):
            return None
        if fault.cause == "peer":
            return self._better_account() or replace(fault, cause="error")
        return fault

    def _finished(self) -> Ending | None:
        outcome = self._crew.outcome()
        if outcome is None or outcome.status == "failed":
            return None
        if self._meeting.count("done", int(not self._done)) >= self._meeting.size:
            return outcome
        self._done = True
        return self._lost_node()

    def _hang(self) -> Ending | None:
        crew, config = self._crew, self._config
        # A gap of minutes between two looks means that the whole job was suspended.
        self._quiet, self._clock = self._quiet + min(time.monotonic() - self._clock, 1.0), time.monotonic()
        # A node that is compiling, say, tells those that wait for it.
        busy = crew.beats != self._progress[0] or (crew.is_patient and bool(crew.behind()) and not crew.frozen())
        self._busy_told += busy
        progress = crew.beats, self._meeting.count("busy", busy) - self._busy_told
        if progress != self._progress:
            self._progress, self._quiet = progress, 0.0
        if config.script or self._done or self._quiet < min(config.timeout, config.startup_timeout):
            return None
        key = "startup_timeout" if crew.is_patient and not crew.frozen() else "timeout"
        if self._quiet < getattr(config, key):
            return None
        limit = f"{key}={getattr(config, key):g} seconds"
        behind = crew.behind()
        if not behind and (account := self._better_account()):
            return account
        if behind:
            state = "is frozen" if crew.frozen() else "is behind"
            others = f" (and rank {', rank '.join(map(str, behind[1:8]))})" if behind[1:] else ""
            error = f"Rank {behind[0]}{others} {state}: no progress for {limit}."
        else:
            error = f"No progress for {limit}, with every rank waiting for another. The network may be at fault."
        # Taking the stack ends the other workers, which other nodes must not take for the cause.
        ending = Ending.failure("hang", error)
        if (reported := self._meeting.report(ending)) != ending:
            return reported
        self.stack = crew.stack(behind[0] if behind else min(crew.children))
        return ending

    def _better_account(self) -> Ending | None:
        """For a node whose workers see only consequences: the cause, from a worker or another node, or a lost node."""
        deadline = time.monotonic() + _WORD_SECONDS
        while time.monotonic() < deadline:
            self._crew.listen(_LISTEN_SECONDS)
            fault = self._crew.fault()
            if account := self._meeting.reported() or (fault if fault and fault.cause != "peer" else None):
                return account
        return self._lost_node()

    def _lost_node(self) -> Ending | None:
        silent = self._meeting.silent_nodes()
        error = f"Lost the node {', '.join(silent)}: it has died, or the network to it is down."
        return Ending.failure("node", error) if silent else None
