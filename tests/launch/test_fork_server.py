import os
import signal
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from launcher.launch.forkserver.client import Child, ForkServer

WAITS = """
import os, signal

def wait(channel, fds):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    channel.send(os.getppid())
    channel.send(signal.sigwait([signal.SIGTERM]))
"""


@pytest.mark.long
def test_a_stop_signal_does_not_wait_for_a_busy_server(tmp_path, monkeypatch):
    """A paused script would train on until the signal comes."""
    Path(tmp_path, "waits.py").write_text(WAITS)
    monkeypatch.syspath_prepend(tmp_path)
    server = ForkServer({}, simulated=False)
    child = Child(server.requests, "waits:wait", (), output=2)
    server_pid = child.channel.recv()
    while child.pid is None:
        wait(child.wait_handles, 1)
    os.kill(server_pid, signal.SIGSTOP)
    try:
        child.signal(signal.SIGTERM)
        assert child.channel.poll(30) and child.channel.recv() == signal.SIGTERM
    finally:
        os.kill(server_pid, signal.SIGCONT)
        child.close()
        server.close()
