"""The fork server: a process that imports torch once, and then forks agents and workers from that state.

It differs from multiprocessing's fork server in four ways. A child does not import the caller's main module again. It
gets the caller's present environment. Any process that holds the server's socket can ask for children. And a child is
killed, with all that it started, as soon as the process that asked for it closes its control socket or dies.
"""

import gc
import importlib
import os
import selectors
import signal
import socket
import struct
import sys
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn, TextIO

from launcher.lifetime import die_with_parent

NUMBER = struct.Struct("i")
# The requests, of one byte each. FORK comes with the child's descriptors. The other two are for all children.
FORK, PAUSE, CONTINUE = b".", b"p", b"c"
_MAX_FDS = 16
# The first optimizer imports torch's compiler, which would cost every worker a second. None of these touches CUDA.
_PRELOADED = ("torch", "torch._dynamo", "launcher.launch.elastic.agent", "launcher.launch.worker")

_launcher_stderr = 2


def launcher_stderr() -> TextIO:
    """In a child, whose own output goes to a file: the stderr of the launcher that started the server."""
    return open(_launcher_stderr, "w", 1, errors="backslashreplace", closefd=False)


def serve(fd: int, parent_outlives_its_thread: bool, simulated: bool) -> NoReturn:
    global _launcher_stderr
    _launcher_stderr = os.dup(2)
    # During the imports nothing would notice that the socket has closed.
    die_with_parent(not parent_outlives_its_thread)
    # An import may ask whether there is a GPU. Answer that without starting CUDA, which does not survive a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()
    if simulated:
        importlib.import_module("launcher.simulated").install()
    for name in _PRELOADED:
        importlib.import_module(name)
    importlib.import_module("launcher.precision.levels").warm()
    # torch's allocator reads its variables when it is first used, and a child does not keep the server's variables.
    importlib.import_module("torch").empty(1, device="cpu")
    # At its exit, each child would otherwise spend a twentieth of a second on unregistering torch's own operators.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]  # noqa: SLF001
        finalizer.atexit = False
    # A collection in a child would write to every object's header, and so copy every page.
    gc.freeze()
    gc.enable()
    die_with_parent(False)
    _become_child(simulated, *_fork_on_request(socket.socket(fileno=fd)))


def _fork_on_request(requests: socket.socket) -> list[int]:
    """Returns only in a child, with the descriptors that were sent for it."""
    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
    controls: dict[int, socket.socket] = {}
    is_paused = False
    with selectors.PollSelector() as selector, requests, wakeup_reader, wakeup_writer:
        selector.register(requests, selectors.EVENT_READ)
        selector.register(wakeup_reader, selectors.EVENT_READ)
        while controls or requests in selector.get_map():
            for key, _ in selector.select():
                if key.fileobj is wakeup_reader:
                    wakeup_reader.recv(4096)
                elif key.fileobj is not requests:
                    if not _forward_signal(controls[key.data], key.data):
                        selector.unregister(key.fileobj)
                elif (request := socket.recv_fds(requests, 1, _MAX_FDS))[0] in (PAUSE, CONTINUE):
                    is_paused = request[0] == PAUSE
                    # The agent is older than its workers. It is paused first and continued last, so it sees no hang.
                    for pid in controls if is_paused else reversed(controls):
                        _signal_group(pid, signal.SIGSTOP if is_paused else signal.SIGCONT)
                elif not (fds := request[1]):
                    selector.unregister(requests)
                else:
                    control = socket.socket(fileno=fds.pop(0))
                    if (pid := os.fork()) == 0:
                        signal.set_wakeup_fd(-1)
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        for other in (control, *controls.values()):
                            other.close()
                        return fds
                    for fd in fds:
                        os.close(fd)
                    controls[pid] = control
                    selector.register(control, selectors.EVENT_READ, pid)
                    _send_number(control, pid)
                    if is_paused:
                        _signal_group(pid, signal.SIGSTOP)
            while controls and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with suppress(OSError):
                    os.killpg(ended[0], signal.SIGKILL)
                # A library may have started a process of its own as it was imported.
                with suppress(KeyError), controls.pop(ended[0]) as control:
                    _send_number(control, os.waitstatus_to_exitcode(ended[1]))
                    selector.unregister(control)
    os._exit(0)


def _forward_signal(control: socket.socket, pid: int) -> bool:
    """Sends the child the signal that its owner asks for. If the socket is closed, kills it and returns False."""
    try:
        asked = control.recv(1)
    except OSError:
        asked = b""
    os.kill(pid, asked[0] if asked else signal.SIGKILL)
    return bool(asked)


def _signal_group(pid: int, number: int) -> None:
    os.kill(pid, number)
    # A new child may not have its own group yet.
    with suppress(OSError):
        os.killpg(pid, number)


def _send_number(control: socket.socket, number: int) -> None:
    with suppress(OSError):
        control.sendall(NUMBER.pack(number))


def _become_child(simulated: bool, channel_fd: int, output: int, *fds: int) -> NoReturn:
    # Its own session keeps Ctrl-C for the launcher, and gives all that the child starts one group to be killed by.
    os.setsid()
    die_with_parent()
    for name, number in (("stdout", 1), ("stderr", 2)):
        os.dup2(output, number)
        stream = open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        vars(sys).update({name: stream, f"__{name}__": stream})
    os.close(output)
    for fd in (channel_fd, *fds):
        os.set_inheritable(fd, False)
    channel = Connection(channel_fd)
    environment, directory, sys.path[:] = channel.recv()
    os.environ.clear()
    os.environ.update(environment)
    if simulated:
        importlib.import_module("launcher.simulated").install()  # It sets its variables again.
    os.chdir(directory)
    importlib.invalidate_caches()
    entry, arguments = channel.recv()
    importlib.import_module(entry.partition(":")[0]).__dict__[entry.partition(":")[2]](channel, fds, *arguments)
    # Taking the interpreter apart would cost each child most of a second.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
