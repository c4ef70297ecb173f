"""Starting a fork server, and asking it for children. Nothing here imports torch."""

import atexit
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from launcher.config.schema import Config
from launcher.errors import TrainingError
from launcher.launch.forkserver.server import CONTINUE, FORK, NUMBER, PAUSE
from launcher.launch.simulation import build_simulator, needs_simulator
from launcher.lifetime import holding_stops

_SERVE = (
    "import json, sys; sys.path[:], *rest = json.loads(sys.argv[1]); "
    "from launcher.launch.forkserver.server import serve; serve(*rest)"
)
# What a library reads as it is loaded is fixed when the server starts.
_READ_AT_IMPORT = ("TORCH", "PYTORCH", "ATEN_", "OMP_", "MKL_", "DNNL_", "ONEDNN_", "LD_", "PYTHONHASHSEED", "THP_")
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
HASH_SEED = "PYTHONHASHSEED"


def hash_seed() -> str:
    """The user's, or a constant. With a random one, a set of strings would have another order in each command."""
    return os.environ.get(HASH_SEED) or "0"


class Child:
    """A process forked by the server. It is killed by `close`, or when the process that holds this object dies.

    `channel` carries messages to and from the child. The control socket goes to the server, which sends the child's
    pid and later its exit code, passes signals on, and kills the child when the socket closes.
    """

    def __init__(
        self,
        requests: socket.socket,
        entry: str,
        arguments: Sequence[Any],
        output: int,
        fds: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Runs `module:function(channel, fds, *arguments)`, writing to the descriptor `output`."""
        self._control, theirs = socket.socketpair()
        self.channel, their_channel = multiprocessing.Pipe()
        self._received = b""
        self._ended = False
        # If the server is gone, that shows as the end of the control socket.
        with suppress(BrokenPipeError, ConnectionResetError):
            with theirs, their_channel:
                socket.send_fds(requests, [FORK], [theirs.fileno(), their_channel.fileno(), output, *fds])
            self.channel.send(({**os.environ, HASH_SEED: hash_seed(), **(environment or {})}, os.getcwd(), sys.path))
            self.channel.send((entry, tuple(arguments)))

    def _receive(self) -> None:
        while not self._ended and wait([self._control], 0):
            try:
                data = self._control.recv(2 * NUMBER.size)
            except ConnectionResetError:
                data = b""
            self._received += data
            self._ended = not data or len(self._received) == 2 * NUMBER.size

    @property
    def pid(self) -> int | None:
        self._receive()
        return NUMBER.unpack_from(self._received)[0] if len(self._received) >= NUMBER.size else None

    @property
    def exit_code(self) -> int | None:
        """None while it runs, and minus the signal if one killed it, as one does when the server dies."""
        self._receive()
        if not self._ended:
            return None
        return NUMBER.unpack_from(self._received, NUMBER.size)[0] if len(self._received) == 2 * NUMBER.size else -9

    @property
    def wait_handles(self) -> list[Any]:
        """One of these becomes readable when the child sends a message or ends."""
        return [] if self._ended else [self._control, *([] if self.channel.closed else [self.channel])]

    def messages(self) -> list[Any]:
        received = []
        try:
            while not self.channel.closed and self.channel.poll():
                received.append(self.channel.recv())
        except (EOFError, OSError):
            self.channel.close()
        return received

    def send(self, message: Any) -> None:
        with suppress(OSError):
            self.channel.send(message)

    def signal(self, number: int) -> None:
        """A child that has started has the signal when this returns. Any other gets it from the server."""
        with suppress(OSError):
            if (pid := self.pid) is None:
                self._control.send(bytes([number]))
            elif self.exit_code is None:
                os.kill(pid, number)

    def kill(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def close(self, timeout: float = 30.0) -> None:
        """Kills it and waits. A process stuck in a driver may never go, hence the limit."""
        self.kill()
        while self.pid is not None and self.exit_code is None and wait([self._control], timeout):
            pass
        self._ended = True
        self._control.close()
        self.channel.close()


class ForkServer:
    """A fork server's process. Children can be requested at once, while it is still importing torch.

    `defaults` are environment variables that it gets unless this process has them set. It always gets `fixed`.
    """

    def __init__(self, defaults: Mapping[str, str], simulated: bool, fixed: Mapping[str, str] | None = None) -> None:
        self.requests, theirs = socket.socketpair()
        in_side_thread = threading.current_thread() is not threading.main_thread()
        settings = json.dumps([[str(entry) for entry in sys.path], theirs.fileno(), in_side_thread, simulated])
        with theirs, holding_stops():
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, settings],
                pass_fds=[theirs.fileno()],
                env={**defaults, **os.environ, HASH_SEED: hash_seed(), **(fixed or {})},
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, entry: str, *arguments: Any) -> Any:
        """Runs an entry in a child that writes to this process's stderr, and returns the one message that it sends."""
        child = Child(self.requests, entry, arguments, output=2)
        try:
            return child.channel.recv()
        except (EOFError, OSError):
            raise TrainingError("A helper process ended without an answer. Its output is above.") from None
        finally:
            child.close()

    def close(self, timeout: float = 0.3) -> None:
        """The server ends by itself after its children. One that is still importing is killed."""
        self.requests.close()
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class ForkServers:
    """The servers that jobs start from, each started when it is first needed.

    Simulated GPUs are set up before torch is imported, so jobs that use them have a server of their own. So do jobs
    whose `env_set` has a variable that is read during that import.
    """

    def __init__(self, defaults: Mapping[str, str]) -> None:
        self._defaults = defaults
        self._started: dict[Any, ForkServer] = {}
        self._lock = threading.Lock()

    def for_job(self, config: Config) -> ForkServer:
        """Sharded CPU slots get new memory for each block in each pass. There, torch is told to ask for huge pages."""
        is_wanted = config.shard_model and config.device in ("cpu", "auto") and _HUGE_PAGES not in os.environ
        return self.for_device(config.device, {_HUGE_PAGES: "1", **config.env_set} if is_wanted else config.env_set)

    def for_device(self, device: str, env_set: Mapping[str, str] | None = None) -> ForkServer:
        simulated = needs_simulator(device)
        fixed = {name: value for name, value in (env_set or {}).items() if name.startswith(_READ_AT_IMPORT)}
        key = (simulated, *sorted(fixed.items()))
        with self._lock:
            if key not in self._started or not self._started[key].is_alive:
                build_simulator(device)
                self._started[key] = ForkServer(self._defaults, simulated, fixed)
            return self._started[key]

    def set_paused(self, paused: bool) -> None:
        """Pauses or continues all children. A server itself goes on, so it still kills them if this process dies."""
        for server in list(self._started.values()):
            with suppress(OSError):
                server.requests.send(PAUSE if paused else CONTINUE)

    def close(self) -> None:
        while self._started:
            self._started.popitem()[1].close()

    def __enter__(self) -> "ForkServers":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def shared_servers() -> ForkServers:
    """Servers for jobs that run side by side. Their idle threads sleep, so that they leave the cores to other jobs."""
    return ForkServers({"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"})


_warm: dict[Any, ForkServers] = {}
_warm_lock = threading.Lock()


def warm_servers() -> ForkServers:
    """The servers that this process keeps for launches from Python, so that only the first launch waits for torch."""
    key = (os.getpid(), *sorted(item for item in os.environ.items() if item[0].startswith(_READ_AT_IMPORT)))
    with _warm_lock:
        if key not in _warm:
            _warm[key] = shared_servers()
            atexit.register(_warm[key].close)
        return _warm[key]
