"""One job in the launcher's process: it locks the run folder, starts the agent, and waits for the result."""

import importlib
import signal
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from launcher.config.hydra.job import JobCallbacks
from launcher.errors import Refusal, TrainingError
from launcher.launch import network
from launcher.launch.elastic.messages import ConfigDecided, Note, Restarting, Stop, WatchingLogs, WorkersStarting
from launcher.launch.exit_status import ExitStatus
from launcher.launch.forkserver.client import Child, ForkServers
from launcher.launch.monitor import Result, RunMonitor
from launcher.launch.plan import Plan
from launcher.launch.simulation import build_simulator
from launcher.lifetime import catching_stops, passing_on_ctrl_z
from launcher.os_errors import check_open_files
from launcher.reporting.follow import LogReader, Tail
from launcher.reporting.terminal import Silent
from launcher.runs.resume import LockedFolder
from launcher.storage.start import take_folder_and_store
from launcher.storage.uploader import Uploader

POLL_SECONDS = 0.2
STOPPING = "Stopping after this step. A second Ctrl-C stops at once, without saving."
_UPLOADING = "Finishing the upload. A second Ctrl-C stops at once."
_AGENT = "launcher.launch.elastic.agent:run_agent"
# The agent enforces grace_seconds itself. If it still runs this much later, it is stuck and is killed.
_AGENT_GRACE_SECONDS = 10.0


class Job:
    """A job on this node. The caller must close it.

    The constructor binds the rendezvous port and locks the run folder, or raises `Refusal`.
    """

    monitor_class = RunMonitor
    stopping_message = STOPPING

    def __init__(self, plan: Plan, display: Silent, callbacks: JobCallbacks | None = None) -> None:
        self._callbacks, plan = callbacks, plan.to_start()
        self._plan, self._requested_config, self._display = plan, plan.config, display
        self._started = time.monotonic()
        self.caught_signals: list[int] = []  # the stop signals that this process got during `run`
        self._monitor: RunMonitor | None = None
        self._folder: LockedFolder | None = None
        self._agent: Child | None = None
        self._uploader: Uploader | None = None
        self._result: Result | None = None  # once the workers have ended; the final upload may still be running
        self._stop_signal, self._kill_at = 0, 0.0  # after `stop`: the signal, and when the agent is killed
        check_open_files(plan.config.slots if isinstance(plan.config.slots, int) else 1, display.warn)
        build_simulator(plan.config.device)
        with ExitStack() as stack:
            self._claim = network.claim_rendezvous(plan.config) if plan.config.rendezvous else None
            if self._claim:
                stack.callback(self._claim.close)
            self._agent_output, self._prepare_output = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            self._prepare_log = LogReader(self._prepare_output.fileno())
            if self._claim or not plan.config.rendezvous:
                self._folder, self._uploader = take_folder_and_store(plan.config, display.warn)
                self._plan = replace(plan, config=self._folder.config, folder_token=self._folder.token.value)
                self._monitor = self.monitor_class(
                    self._folder.config, display, True, self._started, self._folder.token, self._uploader
                )
            self._resources = stack.pop_all()

    def start(self, servers: ForkServers, environment: Mapping[str, str] | None = None) -> None:
        if self._callbacks and self._folder:
            self._callbacks.start(self._plan.config)
        server = servers.for_job(self._plan.config)
        environment = {**self._plan.config.env_set, **(environment or {})}
        fds = [server.requests.fileno(), self._prepare_output.fileno()]
        fds += [self._claim.listener.fileno()] if self._claim else []
        arguments = self._plan, self._requested_config, False
        self._agent = Child(server.requests, _AGENT, arguments, self._agent_output.fileno(), fds, environment)

    @property
    def wait_handles(self) -> list[Any]:
        """The connections that become readable when `poll` has something new."""
        return self._agent.wait_handles if self._agent and not self._result else []

    def stop(self, number: int) -> None:
        """The first signal asks the workers to save and stop. A second Ctrl-C does not wait for that."""
        assert self._agent is not None
        if not self._stop_signal:
            self._stop_signal = number
            self._kill_at = time.monotonic() + self._plan.config.grace_seconds + _AGENT_GRACE_SECONDS
            if self._uploader:
                self._uploader.hurry()
            if not self._result:
                self._agent.send(Stop(number))
        elif number == signal.SIGINT:
            self._kill_at = 0.0
            if self._uploader:
                self._uploader.close()

    def poll(self) -> Result | None:
        """The result, or None while the job runs. Raises `Refusal` if the job could not start."""
        self._result = self._result or self._poll_training()
        if self._result is None or self._uploader is None or not self._uploader.has_started:
            return self._result
        assert self._monitor is not None
        return self._monitor.after_upload(self._result, self._uploader) if self._uploader.is_done() else None

    def _poll_training(self) -> Result | None:
        exit_status = self._read_agent_messages()
        for line in self._prepare_log.lines(final=exit_status is not None):
            self._display.line(line)
        if exit_status is None:
            if self._monitor:
                self._monitor.update()
            return None
        assert self._agent is not None
        self._agent.close()
        if exit_status.status == "refused":
            if self._monitor:
                self._monitor.update(final=True)
            if self._folder and self._folder.holds_training and self._monitor and self._monitor.has_started:
                # The recipe refused late, for example in its export. The run's folder stays, so it needs a summary.
                self._monitor.finish(ExitStatus.failure("fatal", exit_status.error))
            if self._folder:
                self._folder.abandon()
                self._folder = None
            raise Refusal(*exit_status.problems)
        if self._monitor is None and exit_status.status == "failed":
            raise TrainingError(exit_status.error.removeprefix("Training failed: "))
        if self._monitor is None:
            raise SystemExit(128 + exit_status.signal)
        result = self._monitor.finish(exit_status)
        if self._callbacks:
            self._callbacks.end(result.summary)
        return result

    def _read_agent_messages(self) -> ExitStatus | None:
        """Handles what the agent has sent. Returns the exit status once the job has ended."""
        assert self._agent is not None
        code = self._agent.exit_code
        for message in self._agent.messages():
            if isinstance(message, ExitStatus):
                return message
            if isinstance(message, Note):
                (self._display.warn if message.is_warning else self._display.line)(message.text)
                continue
            self._monitor = monitor = self._monitor or RunMonitor(message.config, self._display, False, self._started)
            if isinstance(message, ConfigDecided):
                monitor.announce(message.config, message.hardware)
            elif isinstance(message, WorkersStarting):
                monitor.watch(message.ranks, message.world_size)
                self._agent.send(WatchingLogs())
            elif isinstance(message, Restarting):
                monitor.restarts = message.restarts
                monitor.update(final=True)
                restart = f"Restart {monitor.restarts} of {monitor.config.max_restarts}."
                self._display.warn(f"{message.reason}\n{restart if message.is_counted else 'Regrouping.'}")
        if self._stop_signal and (code is not None or time.monotonic() > self._kill_at or not self._agent.pid):
            return ExitStatus("stopped", signal=self._stop_signal)
        if code is not None:
            output = b"\n".join(list(Tail(self._agent_output.fileno()).lines(final=True))[-25:])
            return ExitStatus.of_exit(code, "The launcher's agent", output.decode(errors="replace"))
        return None

    def run(self, servers: ForkServers) -> Result:
        """Starts the job and waits for its result. Stop signals are forwarded to the agent."""
        forwarded = 0
        with catching_stops(self.caught_signals.append), passing_on_ctrl_z(servers.set_paused):
            self.start(servers)
            if self._plan.config.report:
                # This process is idle while the fork server imports torch, so import the report now.
                importlib.import_module("launcher.reporting.page")
            while (result := self.poll()) is None:
                wait(self.wait_handles, POLL_SECONDS)
                for number in self.caught_signals[forwarded:]:
                    if not forwarded:
                        self._display.warn(_UPLOADING if self._result else self.stopping_message)
                    self.stop(number)
                    forwarded += 1
        return result

    def close(self) -> None:
        if self._agent:
            self._agent.close()
        self._display.close()
        if self._uploader:
            self._uploader.close()
        if self._folder:
            self._folder.release()
        self._agent = self._folder = None
        self._resources.close()
        if self._callbacks:
            self._callbacks.end()


def check_on_machine(plan: Plan, servers: ForkServers, environment: Mapping[str, str] | None = None) -> Plan:
    """Runs only the checks that need the recipe's class or the devices. Returns the plan with its device chosen."""
    server = servers.for_job(plan.config)
    environment = {**plan.config.env_set, **(environment or {})}
    with tempfile.TemporaryFile() as output:
        fds = [server.requests.fileno(), output.fileno()]
        agent = Child(server.requests, _AGENT, (plan.to_start(), plan.config, True), 2, fds, environment)
        try:
            while not isinstance(message := agent.channel.recv(), ExitStatus):
                if isinstance(message, ConfigDecided):
                    plan = replace(plan.checked(message.config), hardware=message.hardware)
        except (EOFError, OSError):
            raise TrainingError("The check's process ended without an answer. Its output is above.") from None
        finally:
            agent.close()
    if message.status == "refused":
        raise Refusal(*message.problems)
    if message.status != "completed":
        raise TrainingError(message.error)
    return plan
