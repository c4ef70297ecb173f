from contextlib import nullcontext

import pytest

from launcher.cli.main import main
from launcher.launch.forkserver.client import warm_servers
from launcher.sweep import sweep


@pytest.fixture
def run_sweep(monkeypatch, capsys):
    """The command in this process, on the suite's warm server."""
    monkeypatch.setattr(sweep, "shared_servers", lambda: nullcontext(warm_servers()))

    def run_sweep(*words):
        code = main(["-m", *words])
        return code, "".join(capsys.readouterr())

    return run_sweep
