"""The workers of one node in one round: starting them, and telling which of them is at fault."""

import ctypes
import mmap
import os
import signal
import socket
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from launcher.anonymous_file import anonymous_file
from launcher.distributed.heartbeat import BEGUN, ENDED, SYNCING, RankStatus, not_saved
from launcher.launch.cores import threads_per_slot
from launcher.launch.exit_status import ExitStatus
from launcher.launch.forkserver.client import Child
from launcher.launch.last_save import MAX_SECONDS
from launcher.launch.plan import Plan
from launcher.launch.worker import STACK_SIGNAL
from launcher.lifetime import signal_main_thread
from launcher.reporting.follow import START_MARK, last_lines
from launcher.runs.folder import log_path, writing

# How long scripts get to act on the SIGTERM that ends a failed round.
_SCRIPT_EXIT_SECONDS = 5.0
# The save after a fault is given up once it has made no progress for this long.
_SAVE_SECONDS = 30.0


class NodeWorkers:
    """The worker processes of this node in one round, with the heartbeat and the exit status of each."""

    def __init__(self, requests: socket.socket, plan: Plan, environments: dict[int, dict[str, str]]) -> None:
        """`environments` has each worker's variables, by its global rank."""
        self._is_script, self._folder = bool(plan.config.script), Path(str(plan.config.run_dir))
        self._grace = plan.config.grace_seconds
        self._exits: dict[int, ExitStatus] = {}
        self._stacks = {rank: anonymous_file() for rank in environments}
        self.children: dict[int, Child] = {}
        shared = anonymous_file()
        layout = RankStatus * len(environments)
        os.ftruncate(shared, ctypes.sizeof(layout))
        self._status = dict(zip(environments, layout.from_buffer(mmap.mmap(shared, 0)), strict=True))
        threads = threads_per_slot(len(environments))
        entry = f"launcher.launch.worker:{'run_script' if self._is_script else 'work'}"
        for rank, environment in environments.items():
            self._status[rank].long_timeout = int(not self._is_script)
            path = log_path(self._folder, rank)
            with writing(path), path.open("ab", buffering=0) as log:
                if log.tell():
                    log.write(f"\n{START_MARK}\n".encode())
                variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)), **environment}
                fds = [shared, self._stacks[rank]]
                self.children[rank] = Child(requests, entry, (plan, threads), log.fileno(), fds, variables)
        os.close(shared)

    def listen(self, seconds: float) -> None:
        """Waits that long at most for a worker to end."""
        wait([each for rank in self._running() for each in self.children[rank].wait_handles], seconds)
        for rank in self._running():
            child = self.children[rank]
            code = child.exit_code
            if messages := child.messages():
                self._exits[rank] = messages[0]
            elif code == 0 and self._is_script:
                self._exits[rank] = ExitStatus("completed")
            elif code is not None:
                output = last_lines(log_path(self._folder, rank)) if code != -signal.SIGKILL else ""
                self._exits[rank] = ExitStatus.of_exit(code, f"Rank {rank}", output)

    def fault(self) -> ExitStatus | None:
        """The earliest failure. One that only follows from another rank's failure counts if there is no other."""
        faults = [status for status in self._exits.values() if status.status in ("failed", "refused")]
        return min(faults, key=lambda status: (status.cause == "peer", status.time), default=None)

    def outcome(self) -> ExitStatus | None:
        """Once all have ended, the first rank's exit status."""
        return None if self._running() else self._exits[min(self._exits)]

    def _running(self) -> list[int]:
        return [rank for rank in self.children if rank not in self._exits]

    @property
    def beats(self) -> int:
        return sum(status.beats for status in self._status.values())

    @property
    def has_long_timeout(self) -> bool:
        """Whether a worker is doing work that `startup_timeout` limits."""
        return any(status.has_long_timeout for status in self._status.values())

    @property
    def has_work_to_save(self) -> bool:
        return self._is_script or any(status.training for status in self._status.values())

    @property
    def is_debugging(self) -> bool:
        return any(status.debugging for status in self._status.values())

    @property
    def has_stepped(self) -> bool:
        """Whether the ranks of all nodes have finished a step together. A script's steps cannot be seen."""
        return self._is_script or any(status.stepped for status in self._status.values())

    @property
    def has_joined(self) -> bool:
        """Whether a rank of a script has joined a process group with others."""
        return any(status.has_joined for status in self._status.values())

    @property
    def stop_signal(self) -> int:
        return max(status.stop_signal for status in self._status.values())

    def ask_to_stop(self, number: int) -> None:
        for rank, status in self._status.items():
            status.request_stop(number)
            if self._is_script:
                self.children[rank].signal(number)
                status.stop_sent = 1

    def frozen(self) -> list[int]:
        """The ranks that the system has stopped, as SIGSTOP does."""
        ranks = []
        for rank in self._running():
            with suppress(OSError, IndexError):
                if Path(f"/proc/{self.children[rank].pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt":
                    ranks.append(rank)
        return ranks

    def behind(self) -> list[int]:
        """The ranks that others wait for. A rank that cannot tell whether it waits counts if there is no other."""
        running = {rank: self._status[rank] for rank in self._running()}
        busy = [rank for rank, status in running.items() if not status.is_waiting]
        return self.frozen() or busy or [rank for rank, status in running.items() if status.may_be_behind]

    def save_last_step(self, is_hang: bool, timeout: float) -> tuple[int, str]:
        """After a fault: the step that a worker has saved, or 0, and a note for the user.

        The sync of the files shows no progress, and may take `timeout` seconds. A rank that hangs is asked last.
        """
        alive = [rank for rank in self._running() if rank not in self.frozen()]
        asked = [rank for rank in alive if not (is_hang and rank in self.behind())] or alive
        for rank in asked:
            self.children[rank].send(is_hang)
        beats, since = self.beats, time.monotonic()
        while not any(status.saved_step for status in self._status.values()):
            stages = {self._status[rank].last_save for rank in asked if rank not in self._exits} - {ENDED}
            limits = {0: 2 + MAX_SECONDS * (not is_hang), BEGUN: _SAVE_SECONDS, SYNCING: max(timeout, _SAVE_SECONDS)}
            if not stages:
                break
            if time.monotonic() > since + max(limits[stage] for stage in stages):
                return 0, not_saved("no rank that has it could finish the save")
            self.listen(0.002)
            if self.beats != beats and stages != {0}:
                beats, since = self.beats, time.monotonic()
        best = max(self._status.values(), key=lambda status: (status.saved_step, bool(status.why_not_saved)))
        if not any(status.last_save for status in self._status.values()) and self.has_stepped:
            return 0, not_saved("no rank is left that has it")
        return best.saved_step, best.last_save_note

    def stack(self, rank: int) -> str:
        """The Python stack of the rank's main thread. This wakes a frozen rank, so the others are killed first."""
        for other, child in self.children.items():
            if other != rank:
                child.kill()
        if pid := self.children[rank].pid:
            signal_main_thread(pid, STACK_SIGNAL)
        self.children[rank].signal(signal.SIGCONT)
        text = ""
        for _ in range(20):
            time.sleep(0.1)
            text, before = os.pread(self._stacks[rank], 1 << 20, 0).decode(errors="replace"), text
            if text and text == before:
                break
        frames = [line for line in text.rpartition("(most recent call first):")[2].splitlines() if line.strip()]
        return "\n".join(line for line in frames if "/launch/" not in line and '"<string>"' not in line)

    def close(self) -> None:
        if self._is_script:
            for rank in self._running():
                self.children[rank].signal(signal.SIGTERM)
            deadline = time.monotonic() + min(self._grace, _SCRIPT_EXIT_SECONDS)
            while time.monotonic() < deadline and any(child.exit_code is None for child in self.children.values()):
                time.sleep(0.02)
        for child in self.children.values():
            child.kill()
        for child in self.children.values():
            child.close()
        for fd in self._stacks.values():
            os.close(fd)
