"""Sweeps with real workers."""

import csv
import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher.config.schema import Config, Objective
from launcher.launch.plan import Plan
from launcher.sweep import pool
from launcher.sweep.results import JobRecord, write_results
from tests.sweep.sweeps import jobs
from tests.toys import Net, records, summary, target, until

NET = (target("Net"), "global_batch_size=8", "device=cpu", "hydra.sweep.dir=sweep")


class Counted(Net):
    def build_model(self):
        with open("workers", "a") as file:
            file.write(f"{os.getpid()}\n")
        return super().build_model()


class NeedsAnotherJob(Net):
    """Can finish only if another job is running beside it."""

    def build_model(self):
        Path(f"here-{os.getpid()}").touch()
        until(lambda: len(list(Path().glob("here-*"))) == 2, 30)
        return super().build_model()


def test_each_job_equals_its_single_run(run_sweep, train):
    code, output = run_sweep(*NET, f"recipe={__name__}:Counted", "slots=2", "optimizer.lr=1e-3,1e-1")
    assert code == 0 and len(set(Path("workers").read_text().split())) == 4 and jobs("folder") == ["0", "1"]
    for job, lr in zip(jobs(), (0.001, 0.1), strict=True):
        single = train(Net(), f"optimizer.lr={lr}", global_batch_size=8)
        assert summary(f"sweep/{job['folder']}")["checksum"] == single.summary["checksum"]
        assert job["objective"] == job["metrics"]["loss"] == single.objective
    assert [line.split()[:3] for line in output.splitlines()[-3:-1]] == [
        ["1", "completed", "0.1"],
        ["2", "completed", "0.001"],
    ]


@pytest.mark.long
def test_a_refused_job_a_failing_job_an_interruption_and_the_rerun(cli, train):
    faults = ("recipe.fault=raise", "recipe.once=once", "recipe.at_rank=0", "recipe.pause=0.03", "max_length.steps=40")
    words = (
        "-m",
        *NET,
        *faults,
        "aggregation_frequency=2",
        "amp.level=O0,O3",
        "seed=0,1,2,3",
        "hydra.launcher.max_jobs=1",
    )
    launcher = cli.start(*words)
    until(lambda: len(records("sweep/2")) > 2)
    os.killpg(launcher.pid, signal.SIGINT)
    code, output = cli.finish(launcher)
    assert code == 130 and jobs("status") == ["failed", "completed", "stopped", "pending", *["refused"] * 4], output
    assert "O3 divides each batch" in output and "planted" in jobs("error")[0] and not cli.leftovers()

    finished = Path("sweep/1/summary.json").stat().st_mtime_ns
    assert cli(*words[:-1], "recipe.pause=0.03")[0] == 0 and jobs("status")[:4] == ["completed"] * 4
    assert Path("sweep/1/summary.json").stat().st_mtime_ns == finished
    assert [event["step"] > 0 for event in records("sweep/2", "events.jsonl") if event["kind"] == "start"] == [
        False,
        True,
    ]
    single = train(Net(), "seed=2", "max_length.steps=40", aggregation_frequency=2, global_batch_size=8, slots=1)
    assert summary("sweep/2")["checksum"] == single.summary["checksum"] and Path("sweep/report.html").exists()


@pytest.mark.parametrize(("fail_fast", "second"), [("false", "completed"), ("true", "pending")])
def test_a_failed_job_stops_the_others_only_if_asked(run_sweep, fail_fast, second):
    pooling = ("hydra.launcher.max_jobs=1", f"hydra.launcher.fail_fast={fail_fast}")
    assert run_sweep(*NET, "recipe.at_rank=0", "recipe.fault=raise,null", *pooling)[0] == 1
    assert jobs("status") == ["failed", second]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("amp.level=O3 aggregation_frequency=2,4", "O3 divides each batch"),
        ("slot=1,2", "Did you mean slots?"),
        ("seed=range(0,1000000000)", "10,000 jobs"),
        ("optimizer.lr=interval(0,1)", "hydra/sweeper=optuna"),
    ],
)
def test_a_sweep_with_no_runnable_job_is_refused(run_sweep, words, reason):
    code, output = run_sweep(*NET, *words.split())
    assert code == 2 and output.count(reason) in (1, 2) and not Path("sweep").exists()


def test_a_job_keeps_its_folder_when_the_sweep_grows(run_sweep):
    run_sweep(*NET, "seed=2")
    code, output = run_sweep(*NET, "seed=1,2")
    assert code == 0 and "1 to run, 1 finished before" in output and jobs("folder") == ["0-2", "0"]


@pytest.mark.skipif(pool.usable_cores() < 2, reason="needs 2 cores")
def test_jobs_run_side_by_side(run_sweep):
    assert run_sweep(*NET, f"recipe={__name__}:NeedsAnotherJob", "seed=0,1")[0] == 0


def test_scripts_are_swept(run_sweep):
    Path("train.py").write_text("import sys; print('got', sys.argv[1:])")
    assert run_sweep("script=train.py", "script_args=[--lr,0.1],[--lr,0.2]", "hydra.sweep.dir=sweep")[0] == 0
    assert Path("sweep/1/logs/rank-0.log").read_text() == "got ['--lr', '0.2']\n"


def run_in_pool(monkeypatch, visible, configs):
    """The GPUs of all running jobs after each start, and how many each job got."""
    running, seen = {}, []

    class FakeJob:
        wait_handles = ()

        def __init__(self, plan, display, callbacks):
            self.ends = time.monotonic() + 0.15 * plan.config.slots

        def start(self, server, environment):
            running[self] = environment["CUDA_VISIBLE_DEVICES"].split(",")
            seen.append([gpu for gpus in running.values() for gpu in gpus])

        def poll(self):
            return SimpleNamespace(summary={"status": "completed"}) if time.monotonic() > self.ends else None

        def close(self):
            del running[self]

    monkeypatch.setattr(pool, "Job", FakeJob)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(visible))
    runnables = [pool.RunnableJob(JobRecord([]), Plan(config)) for config in configs]
    pool.Pool(None, len(visible), None, False).run(runnables, [], lambda runnable: None)
    return seen, [len(runnable.gpus) for runnable in runnables]


def test_jobs_never_share_a_gpu(monkeypatch):
    visible = ["2", "0", "GPU-a", "GPU-b"]
    seen, counts = run_in_pool(monkeypatch, visible, [Config(slots=n, device="cuda") for n in (2, 1, 1, 3, 8, 1)])
    assert seen[2] == visible and all(len(set(gpus)) == len(gpus) for gpus in seen)
    assert counts == [2, 1, 1, 3, 4, 1]


def test_slots_per_gpu_lets_that_many_small_jobs_share_a_gpu(monkeypatch):
    configs = [Config(slots=n, slots_per_gpu=2, device="cuda") for n in (1, 1, 1, 1, 2, 3)]
    seen, counts = run_in_pool(monkeypatch, ["0", "1"], configs)
    assert seen[3] == ["0", "1", "0", "1"] and all(gpus.count("0") <= 2 >= gpus.count("1") for gpus in seen)
    assert seen[5] == ["0", "1"] and counts == [1, 1, 1, 1, 1, 2]


def test_the_csv_keeps_text_escape_formula(tmp_path):
    job = JobRecord(["recipe.note==HYPERLINK(1)", "recipe.shift=-0.5"], "failed", metrics={"@x": -1.0}, error="+1\nü")
    write_results(tmp_path, [job], Objective())
    with open(tmp_path / "sweep.csv", encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["recipe.note"], row["recipe.shift"], row["'@x"], row["error"]) == (
        "'=HYPERLINK(1)",
        "-0.5",
        "-1.0",
        "'+1\nü",
    )


@pytest.mark.long
def test_optuna_gets_each_jobs_objective(run_sweep):
    pytest.importorskip("optuna")
    small = ("hydra.sweeper.n_trials=3", "max_length.batches=4", "recipe.n_filters1=2", "recipe.n_filters2=2")
    code, output = run_sweep("+example=optuna", *small, "hydra.sweep.dir=sweep")
    assert code == 0 and len(set(map(tuple, jobs("overrides")))) == 3, output
    assert f"best_value: {max(jobs('objective'))}" in Path("sweep/optimization_results.yaml").read_text()


@pytest.mark.long
def test_submitit_runs_the_jobs_that_pass_the_checks(cli):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    code, output = cli(
        "-m", *NET, "hydra/launcher=submitit_local", "slots=2", "micro_batch_size=9,4", "env_set.API_KEY=made-up"
    )
    assert os.stat("sweep/.submitit").st_mode & 0o777 == 0o700
    assert code == 0 and jobs("status") == ["refused", "completed"] and summary("sweep/1")["world_size"] == 2, output
    assert jobs("objective")[1] == summary("sweep/1")["objective"]
    code, output = cli("+example=submitit", "--cfg", "hydra", "-p", "hydra.launcher")
    assert code == 0 and "SlurmLauncher" in output and "gpus_per_node: 4" in output


class RenamesTheSweep(Net):
    def export(self, model, folder):
        if not os.path.exists("moved"):
            os.rename("sweep", "moved")
            os.mkdir("sweep")


def test_a_sweep_whose_folder_is_renamed_leaves_the_old_name_alone(run_sweep):
    words = (f"recipe={__file__}:RenamesTheSweep", *NET[1:], "slots=1", "seed=1,2", "hydra.launcher.max_jobs=1")
    code, output = run_sweep(*words)
    assert code == 0 and os.listdir("sweep") == [], output
    assert [job["status"] for job in json.loads(Path("moved/sweep.json").read_text())["jobs"]] == ["completed"] * 2
    assert summary("moved/1")["status"] == "completed"
