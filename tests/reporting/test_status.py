"""`status` shows every run below a folder, and disturbs none."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from launcher import Refusal
from launcher.cli.main import main
from launcher.runs import folder as files
from tests.toys import Toy

STORED = Path(__file__).parents[1] / "data"


@pytest.fixture
def status(capsys):
    def status(*words):
        capsys.readouterr()
        assert main(["status", *words, "--json"]) == 0
        return {run["name"]: run for run in json.loads(capsys.readouterr().out)}

    return status


def write(path, *records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{json.dumps(each)}\n" for each in records))


def timing(step, steps, seconds):
    return {"step": step, "steps": steps, "examples": 8 * steps, "seconds": seconds}


@pytest.fixture
def long_run():
    """It was resumed at step 4,000, and is at 5,000 of 6,000. Its best validation is far from the end of the file."""
    records = []
    for step in range(1, 5001):
        records.append({"kind": "train", "step": step, "loss": 9.0, "accuracy": 1.0})
        if step % 100 == 0:
            records.append({"kind": "validation", "step": step, "loss": 1.0, "accuracy": 0.75 if step == 1300 else 0.5})
    write("runs/long/metrics.jsonl", *records)
    with open("runs/long/metrics.jsonl", "a") as file:
        file.write('{"kind": "train", "step": 5001, "lo')
    starts = [{"kind": "start", "step": step, "total_steps": 6000, "exchange": "ddp"} for step in (0, 4000)]
    write("runs/long/events.jsonl", *starts, {"kind": "restart", "reason": "start"})
    write(
        "runs/long/timing.jsonl", timing(4000, 1, 99), timing(4001, 1, 99), timing(4500, 499, 10), timing(5000, 501, 30)
    )
    Path("runs/long/config.yaml").write_text("seed: 0\nobjective:\n  metric: accuracy\n  mode: max\nslots: 1\n")
    save_file({}, "runs/long/best.safetensors", {"step": "1300"})
    return Path("runs/long")


def test_a_live_run_has_its_best_value_its_recent_speed_and_its_time_left(long_run, status, capsys):
    lock = files.lock_folder(long_run)
    assert main(["status"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "name       status   step       objective      speed           time left",
        "runs/long  running  5000/6000  accuracy 0.75  200 examples/s  0:00:40",
    ]
    os.close(lock)
    dead = status("runs")["long"]
    assert (dead["status"], dead["step"], dead["objective"], dead["time_left"]) == ("killed", 5000, 0.75, None)
    assert dead["folder"] == str(long_run.absolute())


class Looks(Toy):
    def after_step(self, model, result):
        if self.progress.step == 3:
            command = [sys.executable, "-X", "importtime", "-m", "launcher", "status", "--json"]
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            Path("seen").write_text(done.stdout)
            Path("imports").write_text(done.stderr)


def test_a_real_run_while_it_trains_and_after_its_end(toy, status):
    result = toy(Looks([1.0] * 8, [2.0]), "validate.every=2", slots=1, global_batch_size=2)
    (live,) = json.loads(Path("seen").read_text())
    assert (live["status"], live["step"], live["total_steps"], live["objective"]) == ("running", 3, 4, -4)
    assert live["speed"] > 0 and live["time_left"] > 0
    imported = {line.rpartition("|")[2].strip() for line in Path("imports").read_text().splitlines()}
    assert "yaml" in imported and not imported & {"torch", "hydra", "numpy"}
    ended = status()["run-1"]
    assert (ended["status"], ended["step"], ended["objective"]) == ("completed", 4, -8)
    assert (ended["speed"], ended["time_left"]) == (result.summary["examples_per_second"], None)


def test_stored_runs_of_all_formats(status):
    runs = status(str(STORED))
    assert set(runs) == {str(path.parent.relative_to(STORED)) for path in STORED.rglob("metrics.jsonl")}
    first = runs["run-v1"]
    assert (first["status"], first["step"], first["metric"]) == ("completed", 3, "distance")
    assert (first["objective"], first["speed"]) == pytest.approx((37.07437, 128 / 0.020626))


def test_a_script_has_its_speed_in_steps(status):
    write("script/events.jsonl", {"kind": "start", "time": 1000, "step": 0, "total_steps": 10})
    write("script/metrics.jsonl", *({"kind": "validation", "step": n, "loss": abs(n - 2.5)} for n in range(1, 6)))
    os.utime("script/metrics.jsonl", (1008, 1008))
    lock = files.lock_folder(Path("script"))
    run = status("script")["script"]
    os.close(lock)
    assert [run[key] for key in ("step", "objective", "speed", "speed_unit", "time_left")] == [
        5,
        0.5,
        0.5,
        "steps/s",
        10,
    ]


def test_a_sweep_has_a_line_for_each_job(status):
    jobs = [("2", "paused"), ("10", "pending"), (None, "refused")]
    write("sweep/sweep.json", {"jobs": [{"folder": folder, "status": state} for folder, state in jobs]})
    write("sweep/2/summary.json", {"status": "pruned", "steps": 4})
    shown = [(name, run["status"], run["step"]) for name, run in status().items()]
    assert shown == [("sweep/2", "paused", 4), ("sweep/10", "pending", None), ("sweep/job 2", "refused", None)]


def test_a_damaged_folder_does_not_hide_the_others(status):
    write("newer/summary.json", {"format": 99, "status": "completed"})
    write("cut/summary.json")
    write("sweep/sweep.json", {"jobs": 3})
    write("odd/summary.json", {"status": "failed", "steps": "many", "objective": [1]})
    for name in ("metrics.jsonl", "events.jsonl", "timing.jsonl", "config.yaml", "best.safetensors"):
        Path("odd", name).write_bytes(b'\xff\0"step"\n["seconds", "start", "train"]\nobjective: [\n')
    found = {name: run["status"] for name, run in status().items()}
    assert found == {"cut": "unreadable", "newer": "unreadable", "odd": "failed", "sweep/sweep.json": "unreadable"}


def test_which_folders_are_searched(status, tmp_path, monkeypatch, capsys):
    for run in ("disk/day/a", "project/b", "project/b/c", "project/.hidden/d", "data/e"):
        write(f"{run}/summary.json", {"status": "completed"})
    monkeypatch.chdir("project")
    write("conf/config.yaml", {})
    for link, target in {"outputs": "../disk", "latest": "b", "data": "../data", "up": "..", "gone": "x"}.items():
        Path(link).symlink_to(target)
    assert list(status()) == ["b", "b/c", "outputs/day/a"]
    assert status("conf") == {} and main(["status", "nowhere"]) == 2


def test_a_run_starts_although_status_is_looking_at_its_lock(tmp_path, monkeypatch):
    with (tmp_path / files.LOCK).open("w") as probe:
        fcntl.flock(probe, fcntl.LOCK_SH)
        monkeypatch.setattr(files.time, "sleep", lambda _: probe.close())
        lock = files.lock_folder(tmp_path)
    monkeypatch.setattr(files.time, "sleep", pytest.fail)
    with pytest.raises(Refusal, match="is in use"):
        files.lock_folder(tmp_path)
    os.close(lock)


def test_a_report_of_all_runs_below_a_folder(long_run):
    shutil.copytree(STORED / "run-v1", "runs/older/gan", ignore=shutil.ignore_patterns("checkpoints"))
    assert main(["report", "runs"]) == 0
    page = Path("runs/report.html").read_text()
    assert "older/gan" in page and ">long<" in page
