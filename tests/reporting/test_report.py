import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from launcher import Refusal
from launcher.reporting.page import write_report
from launcher.reporting.records import read_metrics, read_timing

CHECKOUT = Path(__file__).parents[2]
MARKUP = "<script>alert(1)</script>$\\frac{$ & \"'"


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def train(step, **fields):
    usual = {"loss": 1.0, "count": 64, "lr": 0.1, "grad_norm": 1.0, "loss_scale": 1024.0, "skipped": False}
    return {"kind": "train", "step": step, "batches": step, "epoch": 0, **usual, **fields}


def learning(steps, lr):
    noise, scale = random.Random(lr), 65536.0
    for step in range(1, steps + 1):
        loss = 0.1 + 2.2 * math.exp(-step * lr / 30)
        fields = {"loss": loss * noise.uniform(0.7, 1.3), "lr": lr * (1 - step / steps), "loss_scale": scale}
        if step in (1, 2, 120):
            overflow = {"ranks": [3], "parameters": ["head.weight"], "loss_nonfinite": False}
            yield train(step, **fields, skipped=True, grad_norm=None, overflow=overflow)
            scale /= 2
        else:
            yield train(step, **fields, grad_norm=loss + noise.random())
        if step % 50 == 0:
            yield {"kind": "validation", "step": step, "loss": loss, "count": 1000, "accuracy": 1 - loss / 3}


def make_run(folder, lr=1.0, status="completed", **summary):
    """200 steps on 8 slots, of which rank 5 is slow."""
    (folder / "logs").mkdir(parents=True)
    config = {"recipe": {"_target_": "net.py:Net"}, "optimizer": {"lr": lr}, "seed": 1234, "run_dir": str(folder)}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    write_lines(folder / "metrics.jsonl", records := list(learning(200, lr)))
    data = [0.7 if rank == 5 else 0.1 for rank in range(8)]
    times = {"data": data, "compute": [0.3] * 8, "wait": [0.7 - each for each in data]}
    timing = ({"step": step, "steps": 20, "examples": 1280, "seconds": 1.0, **times} for step in range(20, 201, 20))
    write_lines(folder / "timing.jsonl", timing)
    start = {"kind": "start", "time": 1.7e9, "world_size": 8, "device": "cpu", "dtype": "fp16", "total_steps": 200}
    restart = {"kind": "restart", "time": 1.7e9 + 5, "reason": "rank 2 was killed"}
    write_lines(folder / "events.jsonl", [{**start, "step": 0}, restart, {**start, "step": 80}])
    if status:
        ending = {"validation": records[-1], "objective": records[-1]["loss"], "seconds": 75.0, "loss_scale": 8192.0}
        summary = {"format": 1, "status": status, "versions": {"torch": "2.99"}, **ending, **summary}
        (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def make_sweep(folder, rates=(0.1, 1.0, 0.3), metric="loss", mode="min"):
    blank = {"folder": None, "objective": None, "metrics": {}, "seconds": None, "error": None}
    jobs = []
    for number, lr in enumerate(rates):
        last = json.loads((make_run(folder / str(number), lr) / "summary.json").read_text())["validation"]
        result = {"folder": str(number), "objective": last[metric], "metrics": last, "seconds": 3.0}
        jobs.append({**blank, **result, "overrides": [f"optimizer.lr={lr}", "slots=8"], "status": "completed"})
    others = {"refused": "Cannot start: optimizer.lr=-1.\n  A rate is positive.", "failed": "Boom", "pending": None}
    for lr, (status, error) in zip((-1, 9, 7), others.items(), strict=True):
        jobs.append({**blank, "overrides": [f"optimizer.lr={lr}", "slots=8"], "status": status, "error": error})
    sweep = {"format": 1, "objective": {"metric": metric, "mode": mode}, "jobs": jobs}
    (folder / "sweep.json").write_text(json.dumps(sweep))
    return folder


class Page:
    """A report, parsed. Its body is well-formed XML, so unescaped text fails here already."""

    def __init__(self, *folders):
        self.path = folders[0] / "report.html"
        write_report(folders, self.path)
        self.source = self.path.read_text(encoding="utf-8")
        self.body = ET.fromstring(re.search("<body>.*</body>", self.source, re.S)[0])
        self.text = " ".join(self.body.itertext())
        self.figures = {figure[0].text: figure for figure in self.body.iter("figure")}

    def table(self, index):
        return [["".join(cell.itertext()) for cell in row] for row in list(self.body.iter("table"))[index]]

    def marks(self, figure, kind):
        return re.findall(r"M([\d.]+)", self.figures[figure].find(f".//path[@class='{kind}']").get("d"))

    def lines(self, figure):
        paths = self.figures[figure].findall(".//g[@class='series lines']/path")
        return [[(float(x), float(y)) for x, y in re.findall(r"[ML] (\S+) (\S+)", path.get("d"))] for path in paths]


def test_a_run_shows_its_curves_straggler_restarts_config_and_versions(tmp_path):
    page = Page(make_run(tmp_path / "run"))
    assert list(page.figures) == [
        *("Loss", "accuracy", "Loss scale", "Gradient norm", "Learning rate"),
        *("Throughput, examples per second", "Time by rank"),
    ]
    assert len(page.marks("Loss scale", "skips")) == 3
    assert len(page.marks("Loss", "restarts")) == 1
    for expected in ("Rank 5 was busy 2.5 times", "rank 2 was killed", "head.weight", "seed 1234", "torch 2.99"):
        assert expected in page.text
    assert not re.search(r"<script|<link|\b(src|href|id)=|url\(|@import", page.source)


def test_simulated_gpus_are_named_and_their_times_are_not_given_as_a_gpus(tmp_path):
    calls = {"launches": 1234, "syncs": 1, "collectives": 2}
    run = make_run(tmp_path / "fake", device="simulated", device_calls=calls, sync_lines=["net.py:12", MARKUP])
    text = Page(run).text
    for expected in ("simulated GPUs", "CPU times, not a GPU's", "launches 1,234", "syncs 1", "net.py:12", MARKUP):
        assert expected in text
    other = make_run(tmp_path / "other")
    assert not re.search("simulated GPUs|Device calls", Page(other).text)
    assert "On simulated GPUs: fake. " in Page(run, other).text

    sweep = make_sweep(tmp_path / "sweep")
    assert "simulated GPUs" not in Page(sweep).text
    for config in sweep.glob("*/config.yaml"):
        config.write_text("device: simulated")
    assert re.search("These runs used simulated GPUs.*CPU times", Page(sweep).text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_config_and_summary_may_be_saved_again_in_another_encoding(tmp_path, encoding):
    run = make_run(tmp_path / "run")
    expected = Page(run).source
    for path in (run / "config.yaml", run / "summary.json"):
        path.write_text(path.read_text(), encoding=encoding)
    assert Page(run).source == expected


def test_a_live_run_shows_all_but_its_half_written_line(tmp_path):
    run = make_run(tmp_path / "run", status=None)
    write_lines(run / "metrics.jsonl", learning(60, 1.0))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "train", "step": 61, "lo')
    page = Page(run)
    assert "unfinished" in page.text and "60 of 200" in page.text and "validation accuracy" in page.text


def test_a_failed_script_shows_its_error_and_the_end_of_its_log(tmp_path):
    run = make_run(tmp_path / "run", status="failed", error="ZeroDivisionError", validation=None)
    (run / "metrics.jsonl").unlink()
    (run / "timing.jsonl").unlink()
    (run / "logs" / "rank-0.log").write_bytes(b"first\n" + b"more\n" * 100 + b"\x1b[31mlast words\x1b[0m \xff\n")
    page = Page(run)
    assert not page.figures
    assert "ZeroDivisionError" in page.text and "last words" in page.text and "first" not in page.text


def test_each_optimizer_has_a_curve(tmp_path):
    phases = {"critic": {"loss": 1.0, "loss_scale": 4.0}, "generator": {"loss": 2.0, "loss_scale": 8.0}}
    write_lines(tmp_path / "metrics.jsonl", [train(step, phases=phases) for step in (1, 2)])
    page = Page(tmp_path)
    assert len(page.lines("Loss")) == len(page.lines("Loss scale")) == 2
    assert "generator" in "".join(page.figures["Loss"].itertext())


def test_steps_that_come_again_replace_the_earlier_ones(tmp_path):
    lines = [train(1, loss=1), train(2, loss=9, skipped=True), train(3, loss=9), train(2, loss=2), train(3, loss=None)]
    write_lines(tmp_path / "metrics.jsonl", lines)
    metrics = read_metrics(tmp_path / "metrics.jsonl")
    assert metrics.train["loss"].values.tolist() == [1, 2]
    assert (metrics.steps, metrics.skipped.tolist()) == (3, [])


def test_time_is_summed_by_rank_when_the_slots_change(tmp_path):
    first = {"step": 1, "examples": 6, "seconds": 2, "data": [1], "compute": [2], "wait": [0]}
    second = {"step": 2, "examples": 6, "seconds": 0, "data": [1, 5], "compute": [2, None], "wait": [3, 0]}
    write_lines(tmp_path / "timing.jsonl", [first, second])
    timing = read_timing(tmp_path / "timing.jsonl")
    totals = {part: each.tolist() for part, each in timing.seconds.items()}
    assert totals == {"data": [2, 5], "compute": [4, 0], "wait": [3, 0]}
    assert timing.throughput.values.tolist() == [3]


@pytest.mark.parametrize(
    "values",
    [[0], [0, 0], [-3, -3], [5, 5 + 1e-12], [1e-45, 3e38], [-1.7e308, 1.7e308], [5e-324, 1e-323], [None, "x", [], 2]],
    ids=str,
)
def test_any_values_stay_inside_the_chart(tmp_path, values):
    records = [train(step, loss=v, loss_scale=v, lr=v) for step, v in enumerate(values, 1)]
    write_lines(tmp_path / "metrics.jsonl", [*records, [1], {"kind": "train"}])
    page = Page(tmp_path)
    for figure in ("Loss", "Loss scale", "Learning rate"):
        (points,) = page.lines(figure)
        assert points and all(0 <= x <= 520 and 0 <= y <= 280 for x, y in points)


@pytest.mark.long
def test_a_million_steps_stay_small_and_keep_one_spike_and_one_skip(tmp_path):
    with (tmp_path / "metrics.jsonl").open("w") as file:
        for step in range(1, 1_000_001):
            loss, skipped = 50 if step == 250_123 else 1 + step % 7 / 10, "true" if step == 750_001 else "false"
            file.write(f'{{"kind":"train","step":{step},"loss":{loss},"loss_scale":8,"skipped":{skipped}}}\n')
    page = Page(tmp_path)
    (tmp_path / "metrics.jsonl").unlink()
    assert page.path.stat().st_size < 2_000_000
    points = page.lines("Loss")[0]
    (x, y), (_, next_highest) = sorted(points, key=lambda point: point[1])[:2]
    assert x / points[-1][0] == pytest.approx(0.25, abs=0.002) and y < 10 and next_highest > 150
    (skip,) = page.marks("Loss scale", "skips")
    assert float(skip) / page.lines("Loss scale")[0][-1][0] == pytest.approx(0.75, abs=0.002)


@pytest.mark.parametrize(("metric", "mode"), [("loss", "min"), ("accuracy", "max")])
def test_a_sweep_is_ranked_and_shows_only_what_differs(tmp_path, metric, mode):
    page = Page(make_sweep(tmp_path, metric=metric, mode=mode))
    assert [row[:4] for row in page.table(0)] == [
        ["place", "run", "optimizer.lr", "status"],
        ["1", "1", "1.0", "completed"],
        ["2", "2", "0.3", "completed"],
        ["3", "0", "0.1", "completed"],
        ["–", "4", "9", "failed"],
        ["–", "5", "7", "pending"],
    ]
    assert page.table(1)[1] == ["-1", "Cannot start: optimizer.lr=-1.\n  A rate is positive."]
    assert page.table(2)[1] == ["4", "Boom"]
    assert len(page.lines("Validation accuracy")) == 3
    assert not re.search("seed|slots|run_dir", page.text)


def test_a_large_sweep_lists_every_job_and_stays_small(tmp_path):
    page = Page(make_sweep(tmp_path, rates=[number / 60 for number in range(1, 61)]))
    assert len(page.table(0)) == 1 + 62
    assert len(page.lines("Validation loss")) == 50 and "the next 40 runs" in page.text
    assert page.path.stat().st_size < 2_000_000


def test_runs_of_one_name_are_told_apart(tmp_path):
    page = Page(make_run(tmp_path / "a" / "run", lr=0.5), make_run(tmp_path / "b" / "run", status=None))
    assert page.table(1) == [["run", "optimizer.lr"], ["a/run", "0.5"], ["b/run", "1.0"]]
    assert "–" not in page.table(0)[2][4:6], "a live run's metrics come from its records"


def test_users_text_is_shown_as_text(tmp_path):
    run = make_run(tmp_path / "<b>run", status="failed", error=MARKUP, versions={MARKUP: "\udcff"})
    (run / "config.yaml").write_text(yaml.safe_dump({MARKUP: MARKUP}))
    (run / "logs" / "rank-0.log").write_text(MARKUP)
    write_lines(run / "metrics.jsonl", [train(1, phases={MARKUP: {MARKUP: 1}})])
    write_lines(run / "events.jsonl", [{"kind": "restart", "reason": MARKUP}])
    assert Page(run).text.count(MARKUP) == 8
    together = Page(run, make_run(tmp_path / "other", status=MARKUP))
    assert MARKUP in together.text and "<b>run" in together.text
    assert "<script" not in together.source and "<b>run" not in together.source


def test_passwords_are_left_out(tmp_path):
    config = {"logger": {"uri": "postgresql://me:hunter2@db/runs", "api_key": "hunter2"}, "eos_token": "END"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    page = Page(tmp_path)
    assert "hunter2" not in page.source and "postgresql://***@db/runs" in page.text and "END" in page.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "neither a run nor a sweep"),
        ({"sweep.json": '{"jobs": ['}, "is damaged"),
        ({"summary.json": '{"format": 2}'}, "has format 2"),
    ],
)
def test_other_folders_are_refused(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(Refusal, match=message):
        write_report([tmp_path], tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


def test_a_report_that_cannot_be_written_is_refused_and_leaves_nothing(tmp_path):
    with pytest.raises(Refusal, match="cannot be written"):
        write_report([make_run(tmp_path / "run")], tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_threads_may_write_one_report_at_once(tmp_path):
    run, out = make_run(tmp_path / "run"), tmp_path / "out" / "report.html"
    with ThreadPoolExecutor(6) as pool:
        texts = set(pool.map(lambda _: write_report([run], out) or out.read_text(encoding="utf-8"), range(6)))
    assert texts == {Page(run).source}
    assert list(out.parent.iterdir()) == [out]


def test_the_report_imports_no_torch():
    code = "import sys, launcher.reporting.page; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, timeout=60).returncode == 0


MEASURE = """<iframe src="report.html" width="1300" height="900"></iframe><script>
onload = () => {
  const page = frames[0].document, box = element => element.getBoundingClientRect();
  const inside = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  const charts = [...page.querySelectorAll("svg")].map(svg => ({
    width: box(svg).width,
    clipped: [...svg.querySelectorAll("text, .series")].filter(part => !inside(box(part), box(svg))).length,
  }));
  const overflow = page.documentElement.scrollWidth > page.documentElement.clientWidth;
  document.body.textContent = "MEASURED" + JSON.stringify({charts, overflow});
};</script>"""


@pytest.mark.parametrize(("make", "charts"), [(make_run, 7), (make_sweep, 10)])
def test_chromium_draws_every_chart_whole(tmp_path, make, charts):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("there is no Chromium on PATH")
    folder = Page(make(tmp_path / "shown")).path.parent
    (folder / "measure.html").write_text(MEASURE)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = [browser, *flags, "--allow-file-access-from-files", "--dump-dom", (folder / "measure.html").as_uri()]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    measured = json.loads(re.search(r"MEASURED(\{.*\})", output)[1])
    assert len(measured["charts"]) == charts and not measured["overflow"]
    assert all(chart["width"] > 300 and chart["clipped"] == 0 for chart in measured["charts"]), measured
