"""`script=`: an unchanged torchrun script."""

import json
import math
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import launcher
from launcher import Refusal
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


MODULE = """
import json, os, sys, torch
from . import NAME

facts = [__name__, __package__, __spec__.name, sys.argv, NAME, torch.cuda.device_count()]
with open(os.path.join(os.environ["LAUNCHER_RUN_DIR"], f"facts-{os.environ['RANK']}.json"), "w") as file:
    json.dump(facts, file)
"""


@pytest.fixture
def package():
    Path("pkg/sub").mkdir(parents=True)
    for folder in ("pkg", "pkg/sub"):
        Path(folder, "__init__.py").write_text(f"NAME = {folder!r}")
    for name in ("pkg/train.py", "pkg/sub/__main__.py"):
        Path(name).write_text(MODULE)
    return Path("pkg").absolute()


def facts(folder, rank=0):
    return json.loads(Path(folder, f"facts-{rank}.json").read_text())


def test_a_module_runs_as_under_python_m_and_resumes_from_another_folder(train, package, monkeypatch):
    first = train("script=pkg.train", "script_args=[--lr,1]")
    expected = ["__main__", "pkg", "pkg.train", [str(package / "train.py"), "--lr", "1"], "pkg"]
    assert facts(first.run_dir, 0)[:5] == facts(first.run_dir, 1)[:5] == expected
    monkeypatch.chdir(first.run_dir)
    train("script=pkg.sub", "chdir=true", resume=first.run_dir, slots=1)
    main = str(package / "sub/__main__.py")
    assert facts(first.run_dir)[:5] == ["__main__", "pkg.sub", "pkg.sub.__main__", [main, "--lr", "1"], "pkg/sub"]


@pytest.mark.parametrize("name", ["pkg.trian", "pgk.train", "pkg", "pkg.train.main"])
def test_a_missing_module_is_refused_before_anything_starts(run, package, name):
    with pytest.raises(Refusal, match="no such module"):
        run(f"script={name}")
    assert list(Path().iterdir()) == [Path("pkg")]


@pytest.mark.long
@pytest.mark.simulated
def test_a_sweep_of_modules_on_simulated_gpus(cli, package):
    code, output = cli("-m", "script=pkg.train,pkg.sub", "device=simulated", "slots=2", "run_dir=grid", "--", "a b")
    assert code == 0, output
    assert [facts(f"grid/{job}", 1)[2] for job in (0, 1)] == ["pkg.train", "pkg.sub.__main__"]
    assert facts("grid/1")[3][1:] == ["a b"] and facts("grid/1")[5] >= 2


def test_a_scripts_reports_are_its_records_and_its_objective(train):
    lines = (
        "for n in (3, 1, 2): launcher.report(loss=torch.tensor(n + 10.0 * rank, requires_grad=True)); launcher.report()"
    )
    Path("train.py").write_text(f"import launcher, os, torch\nrank = int(os.environ['RANK'])\n{lines}")
    result = train("script=train.py", report=True)
    assert [(each["step"], each["loss"]) for each in result.metrics("validation")] == [(1, 3), (2, 1), (3, 2)]
    assert (result.objective, result.summary["steps"], result.validation["loss"]) == (1, 3, 2)
    assert "<svg" in (result.run_dir / "report.html").read_text()


def test_a_report_is_checked_also_where_nothing_records_it():
    launcher.report(loss=torch.ones(1), step=np.int64(0), total_steps=1)
    for wrong in ({"loss": "0.5"}, {"loss": torch.ones(2)}, {"step": 1.5}, {"total_steps": 0}, {"kind": 1}):
        with pytest.raises((TypeError, ValueError), match=rf"launcher.report\(\) .* {next(iter(wrong))}"):
            launcher.report(**wrong)
    assert list(Path().iterdir()) == []


HANGING = """
import launcher, os, time

time.sleep(3)  # Nothing limits the time before the first report, and startup_timeout limits that after the last.
for step in (1, 2, 3):
    launcher.report(accuracy=step, step=step, total_steps=3)
    if step == 2 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        time.sleep(1000)
time.sleep(3)
"""


@pytest.mark.long
def test_a_script_that_stops_reporting_has_hung(run, capsys):
    Path("train.py").write_text(HANGING)
    error = run("script=train.py", slots=1, timeout=2).error
    assert "has called launcher.report() for timeout=2 seconds" in error and 'train.py", line 8' in error
    restarted = run("script=train.py", slots=1, timeout=2, max_restarts=1)
    assert restarted.status == "completed" and [each["step"] for each in restarted.metrics("validation")] == [1, 2, 3]
    assert "objective.metric=loss, but the script has reported only accuracy" in capsys.readouterr().err


APART = "2 ranks did not train together"
ALONE = "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
MESH = "dist.device_mesh.init_device_mesh('cpu', (2,)); dist.barrier(); dist.destroy_process_group()"


@pytest.mark.parametrize(("code", "slots", "is_said"), [(ALONE, 2, True), (MESH, 2, False), ("", 1, False)])
def test_the_run_says_if_the_ranks_never_met(train, capsys, code, slots, is_said):
    Path("train.py").write_text(f"import torch.distributed as dist\n{code}")
    train("script=train.py", slots=slots)
    assert ("did not train together" in "".join(capsys.readouterr())) == is_said


LINE = """
import json, os, sys, torch
from torch.utils.data import DataLoader

torch.manual_seed(0)
model, loader = torch.nn.Linear(4, 1), DataLoader(torch.randn(64, 4), 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def save(*facts):
    with open(f"{os.environ['LAUNCHER_RUN_DIR']}/facts-{os.environ['RANK']}.json", "w") as file:
        json.dump([*facts, [each.tolist() for each in model.parameters()]], file)
"""
ACCELERATE = """
from accelerate import Accelerator

accelerator = Accelerator()
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    optimizer.zero_grad()
    accelerator.backward(model(batch).pow(2).mean())
    optimizer.step()
save(accelerator.num_processes, len(loader))
"""
LIGHTNING = """
import lightning

class Module(lightning.LightningModule):
    def training_step(self, batch, index):
        return self.model(batch).pow(2).mean()

    def configure_optimizers(self):
        return optimizer

(module := Module()).model = model
devices = int(sys.argv[1]) or "auto"
trainer = lightning.Trainer(accelerator="cpu", devices=devices, max_epochs=1, barebones=True)
trainer.fit(module, loader)
save(trainer.world_size, trainer.global_step)
"""


@pytest.mark.long
def test_accelerate_trains_as_one_job_on_cpu_slots(train, capsys):
    pytest.importorskip("accelerate")
    Path("train.py").write_text(LINE + ACCELERATE)
    folder = train("script=train.py", slots=2).run_dir
    assert facts(folder)[:2] == [2, 4] and facts(folder) == facts(folder, 1) and APART not in str(capsys.readouterr())


@pytest.mark.long
@pytest.mark.parametrize(("devices", "expected"), [(0, [1, 8]), (2, [2, 4])])
def test_lightning_on_cpu_slots_is_told_to_set_its_devices(train, capsys, devices, expected):
    pytest.importorskip("lightning")
    Path("train.py").write_text(LINE + LIGHTNING)
    assert facts(train("script=train.py", f"script_args=[{devices}]", slots=2).run_dir)[:2] == expected
    output = "".join(capsys.readouterr())
    assert (APART in output and "Trainer devices=2" in output) == (not devices)
