"""A job as its launcher sees it: a folder to hold, an agent to start, and a result to wait for."""

import importlib
import signal
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from launcher.errors import Refusal, TrainingError
from launcher.launch import network
from launcher.launch.exit_status import ExitStatus
from launcher.launch.forkserver.client import Child, ForkServers
from launcher.launch.monitor import Result, RunMonitor
from launcher.launch.plan import Plan
from launcher.launch.simulation import build_simulator
from launcher.lifetime import catching_stops
from launcher.runs.follow import LogReader, Tail
from launcher.runs.progress import Silent
from launcher.runs.resume import LockedFolder, take_folder

POLL_SECONDS = 0.2
STOPPING = "Stopping after this step. A second Ctrl-C stops at once, without saving."
_AGENT = "launcher.launch.elastic.agent:run_agent"
# The agent keeps to grace_seconds itself. This much later, it is taken to be stuck.
_AGENT_GRACE_SECONDS = 10.0


class Job:
    """Making one takes the rendezvous port and the run folder, or raises `Refusal`. It must be closed."""

    def __init__(self, plan: Plan, display: Silent) -> None:
        self._plan, self._asked, self._display = plan, plan.config, display
        self._started = time.monotonic()
        self.caught: list[int] = []  # the stop signals that this process got during `run`
        self._monitor: RunMonitor | None = None
        self._held: LockedFolder | None = None
        self._agent: Child | None = None
        self._stopping: tuple[int, float] | None = None
        build_simulator(plan.config.device)
        with ExitStack() as stack:
            self._claim = network.claim_rendezvous(plan.config) if plan.config.rendezvous else None
            if self._claim:
                stack.callback(self._claim.close)
            self._agent_output, self._prepare_output = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            self._prepare_echo = LogReader(self._prepare_output.fileno())
            if self._claim or not plan.config.rendezvous:
                self._held = take_folder(plan.config, display.warn)
                self._plan = replace(plan, config=self._held.config)
                self._monitor = RunMonitor(self._held.config, display, True, self._started)
            self._open = stack.pop_all()

    def start(self, servers: ForkServers, environment: Mapping[str, str] | None = None) -> None:
        server = servers.for_device(self._plan.config.device)
        fds = [server.requests.fileno(), self._prepare_output.fileno()]
        fds += [self._claim.listener.fileno()] if self._claim else []
        arguments = self._plan, self._asked, False
        self._agent = Child(server.requests, _AGENT, arguments, self._agent_output.fileno(), fds, environment)

    @property
    def wakers(self) -> list[Any]:
        return self._agent.wakers if self._agent else []

    def stop(self, number: int) -> None:
        """The first signal has the workers save and stop. A second Ctrl-C does not wait for that."""
        assert self._agent is not None
        if self._stopping is None:
            self._stopping = number, time.monotonic() + self._plan.config.grace_seconds + _AGENT_GRACE_SECONDS
            self._agent.send(number)
        elif number == signal.SIGINT:
            self._stopping = self._stopping[0], 0.0

    def poll(self) -> Result | None:
        """The result once the job has ended. Raises `Refusal` for one that could not start."""
        ending = self._hear()
        for line in self._prepare_echo.lines(final=ending is not None):
            self._display.line(line)
        if ending is None:
            if self._monitor:
                self._monitor.update()
            return None
        assert self._agent is not None
        self._agent.close()
        if ending.status == "refused":
            if self._held:
                self._held.abandon()
                self._held = None
            raise Refusal(*ending.problems)
        if self._monitor is None and ending.status == "failed":
            raise TrainingError(ending.error.removeprefix("Training failed: "))
        if self._monitor is None:
            raise SystemExit(128 + ending.signal)
        return self._monitor.conclude(ending)

    def _hear(self) -> ExitStatus | None:
        assert self._agent is not None
        code = self._agent.exit_code
        for kind, value in self._agent.messages():
            if kind == "ending":
                return value
            if kind == "note":
                self._display.line(value)
                continue
            self._monitor = monitor = self._monitor or RunMonitor(value, self._display, False, self._started)
            if kind == "config":
                monitor.announce(value)
            elif kind == "ranks":
                monitor.watch(*value)
                self._agent.send(0)
            elif kind == "restart":
                reason, monitor.restarts, counted = value
                monitor.update(final=True)
                turn = f"Restart {monitor.restarts} of {monitor.config.max_restarts}." if counted else "Regrouping."
                self._display.warn(f"{reason}\n{turn}")
        if self._stopping and (code is not None or time.monotonic() > self._stopping[1] or not self._agent.pid):
            return ExitStatus("stopped", signal=self._stopping[0])
        if code is not None:
            output = b"\n".join(list(Tail(self._agent_output.fileno()).lines(final=True))[-25:])
            return ExitStatus.of_exit(code, "The launcher's agent", output.decode(errors="replace"))
        return None

    def run(self, servers: ForkServers) -> Result:
        """Starts it and waits, passing stop signals on."""
        passed_on = 0
        with catching_stops(self.caught.append):
            self.start(servers)
            if self._plan.config.report:
                # While the server imports torch, this process has time to spare.
                importlib.import_module("launcher.runs.report.page")
            while (result := self.poll()) is None:
                wait(self.wakers, POLL_SECONDS)
                for number in self.caught[passed_on:]:
                    if not passed_on:
                        self._display.warn(STOPPING)
                    self.stop(number)
                    passed_on += 1
        return result

    def close(self) -> None:
        if self._agent:
            self._agent.close()
        self._display.close()
        if self._held:
            self._held.release()
        self._agent = self._held = None
        self._open.close()


def check_on_machine(plan: Plan, servers: ForkServers, environment: Mapping[str, str] | None = None) -> Plan:
    """Runs only the checks that need the recipe's class or the devices. Returns the plan as placed on them."""
    server = servers.for_device(plan.config.device)
    with tempfile.TemporaryFile() as output:
        fds = [server.requests.fileno(), output.fileno()]
        agent = Child(server.requests, _AGENT, (plan, plan.config, True), 2, fds, environment)
        try:
            heard: dict[str, Any] = {}
            while "ending" not in heard:
                heard.update([agent.channel.recv()])
        except (EOFError, OSError):
            raise TrainingError("The check's process ended without an answer. Its output is above.") from None
        finally:
            agent.close()
    if heard["ending"].status == "refused":
        raise Refusal(*heard["ending"].problems)
    if heard["ending"].status != "completed":
        raise TrainingError(heard["ending"].error)
    return replace(plan, config=heard["config"])
