"""`script=`: an unchanged torchrun script."""

import json
import math
import signal
from pathlib import Path

import pytest

from tests.toys import summary, until

ENVIRONMENT = """
import atexit, json, os, sys
import torch, torch.distributed as dist
import neighbour

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1.0)
dist.all_reduce(total)
facts = dict(env=dict(os.environ), argv=sys.argv[1:], name=__name__, total=total.item(), random=torch.rand(()).item())
unclosed = open(f"{sys.argv[1]}-{dist.get_rank()}.json", "w")
unclosed.write(json.dumps(facts))
atexit.register(print, "goodbye from", dist.get_rank())
dist.destroy_process_group()
"""
FAILING = """
import os, torch, torch.distributed as dist

dist.init_process_group("gloo")
try:
    if dist.get_rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] in "01":
        raise KeyError("planted")
    dist.all_reduce(torch.ones(1))
finally:
    dist.destroy_process_group()
"""


@pytest.mark.long
def test_a_script_sees_what_it_would_under_torchrun(cli):
    Path("code").mkdir()
    Path("code/train.py").write_text(ENVIRONMENT)
    Path("code/neighbour.py").touch()
    odd = ["--epochs", "a b", "x=$(y),z", "--"]
    code, output = cli("script=code/train.py", "slots=2", "run_dir=run", "--", "ours", *odd)
    assert (
        code == 0
        and "goodbye from 0" in output
        and "goodbye from 1" in output
        and summary("run")["status"] == "completed"
    )
    assert cli.finish(cli.torchrun(2, "code/train.py", "theirs", *odd))[0] == 0
    first, ours, theirs = (json.loads(Path(f"{name}.json").read_text()) for name in ("ours-0", "ours-1", "theirs-1"))
    assert (ours["argv"], ours["name"], ours["total"]) == (["ours", *odd], "__main__", 3) and ours["random"] != first[
        "random"
    ]
    missing = theirs["env"].keys() - ours["env"].keys()
    assert missing <= {"TORCHELASTIC_SIGNALS_TO_HANDLE"}  # the agent's own setting
    places = [name for name in theirs["env"] if name.endswith(("RANK", "WORLD_SIZE", "ROLE_NAME", "RESTART_COUNT"))]
    assert len(places) >= 10 and all(ours["env"][name] == theirs["env"][name] for name in places)


def test_a_script_gets_one_traceback_and_restarts(run):
    Path("train.py").write_text(FAILING)
    failed = run("script=train.py", max_restarts=1)
    assert (
        failed.error.startswith("Rank 1 failed:")
        and failed.error.count("Traceback") == 1
        and "runpy" not in failed.error
    )
    assert run("script=train.py", max_restarts=2).status == "completed"


def test_a_scripts_exit_status_is_a_failure_with_its_last_words(run):
    Path("train.py").write_text("import sys; sys.exit('no such flag')")
    error = run("script=train.py").error
    assert "exited with status 1" in error and "no such flag" in error


@pytest.mark.long
def test_a_script_gets_the_launchers_signal(cli):
    handler = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print('saving')))"
    Path("train.py").write_text(f"import signal, sys, time; {handler}; open('ready', 'w'); time.sleep(1000)")
    launcher = cli.start("script=train.py")
    until(Path("ready").exists)
    launcher.send_signal(signal.SIGUSR1)
    code, output = cli.finish(launcher)
    assert code == 128 + signal.SIGUSR1 and "saving" in output


def test_a_script_imports_its_own_launcher_and_still_reports_its_error(run):
    Path("code/numpy").mkdir(parents=True)  # It has no `__init__.py`, so it is no package.
    for name in ("launcher", "omegaconf", "sys"):
        Path(f"code/{name}.py").write_text(f"NAME = 'own {name}'")
    imports = "import launcher, omegaconf, numpy, sys\n"
    Path("code/train.py").write_text(f"{imports}raise KeyError(launcher.NAME, omegaconf.NAME, numpy.e, sys.argv[1:])")
    error = run("script=code/train.py", slots=1).error
    assert error.startswith("Rank 0 failed:") and f"('own launcher', 'own omegaconf', {math.e}, [])" in error
