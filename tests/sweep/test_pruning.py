"""`prune=asha`: the decisions by themselves, and sweeps with real workers."""

import csv
import os
import random
import signal
from contextlib import closing
from pathlib import Path

import pytest
from torch.utils.data import IterableDataset

from launcher.config.compose.composer import Request, compose
from launcher.config.schema import Config, Objective, Prune
from launcher.launch.plan import Plan
from launcher.sweep.folder import SweepFolder
from launcher.sweep.pool import RunnableJob
from launcher.sweep.pruning import Pruner
from launcher.sweep.results import JobRecord
from tests.sweep.sweeps import BOWL, Bowl, bowl_loss, jobs, value_of
from tests.toys import Net, records, summary, until

# From the best to the worst. The last two diverge, and the very last gives NaN.
RATES = [*sorted([round(0.003 * 1.25**n, 5) for n in range(24)] + [1.7], key=lambda lr: abs(1 - lr)), 3.0, 1e30]


def grid(rates):
    return f"optimizer.lr={','.join(map(str, rates))}"


def decide(curves, waits=True, mode="min"):
    """Runs one job at a time without workers. A curve has a job's result at steps 1, 3 and 9. Returns the records."""
    with closing(SweepFolder("sweep")) as folder:
        pruner, new, started = Pruner(folder, Prune("asha"), Objective(mode=mode), waits), list(enumerate(curves)), []
        while (job := pruner.promote(more_to_come=bool(new))) or new:
            if job is None:
                number, _ = new.pop(0)
                pruner.add(job := RunnableJob(JobRecord([], folder=str(number)), Plan(Config()), number=number))
                started.append(job.record)
            step = int(9 * (job.plan.arguments[0] or 1))
            value = curves[job.number][(1, 3, 9).index(step)]
            status = "failed" if value == "fails" else "completed" if step == 9 else "pruned"
            job.record.read_summary({"status": status, "steps": step, "objective": None if value == "fails" else value})
            pruner.on_end(job)
        pruner.finish()
    return started


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("seed", range(3))
def test_a_grid_keeps_the_same_thirds_in_any_order(seed, mode):
    places = random.Random(seed).sample(range(27), 27)
    ended = decide([[place if mode == "min" else -place] * 3 for place in places], mode=mode)
    assert [job.steps for _, job in sorted(zip(places, ended, strict=True))] == [9] * 3 + [3] * 6 + [1] * 18


@pytest.mark.parametrize(
    ("curves", "steps"),
    [
        ([[2] * 3, [1] * 3], [1, 9]),  # The best of a few goes on.
        ([[1, 2, 2], [1, 1, 1], [2] * 3], [3, 9, 1]),  # Ties go on.
        ([[None] * 3] * 3, [1, 1, 1]),  # NaN never does.
        ([["fails"], ["fails"], [None], [None], [2, 1, 1], [1, 2, 2]], [1, 1, 1, 1, 9, 3]),  # 2 of 6, not 1 of 2
        ([[1, None], [2] * 3, [3] * 3], [3, 9, 1]),  # The next best takes the place of a job that diverges,
        ([[1, 1, "fails"], [2] * 3, [3] * 3], [9, 9, 1]),  # or fails.
    ],
)
def test_which_jobs_go_on(curves, steps):
    assert [job.steps for job in decide(curves)] == steps


def test_a_search_promotes_as_results_come():
    # The third job is the best of three and goes on at once. A grid would have waited, and kept the last two.
    curves = [[value] * 3 for value in (6, 5, 4, 7, 2, 1)]
    assert [job.steps for job in decide(curves, waits=False)] == [1, 1, 3, 1, 3, 9]
    assert [job.steps for job in decide(curves)] == [1, 1, 1, 1, 3, 9]


@pytest.mark.long
def test_four_rungs_and_a_divisor_of_two_keep_half_at_steps_1_2_and_4(run_sweep):
    words = ("prune=asha", "prune.rungs=4", "prune.divisor=2", "max_length.steps=8", "report=false")
    code, output = run_sweep(*BOWL, *words, grid([0.1, 0.2, 0.3, 0.5]))
    assert code == 0 and jobs("steps") == [1, 1, 2, 8], output
    assert [rung["step"] for rung in jobs("rungs")[3]] == [1, 2, 4]


def test_a_pruned_job_is_shown_and_can_be_resumed(run_sweep, train):
    code, output = run_sweep(*BOWL, "prune=asha", "max_length.steps=9", grid([0.1, 0.5]))
    assert code == 0 and jobs("status") == ["pruned", "completed"] and jobs("steps") == [1, 9], output
    assert jobs("rungs")[1] == [{"step": step, "objective": bowl_loss(0.5, step)} for step in (1, 3)]
    assert jobs("objective")[0] == summary("sweep/0")["objective"] == pytest.approx(bowl_loss(0.1, 1))
    assert ["-", "pruned", "0.1", "1"] in [line.split()[:4] for line in output.splitlines()]
    assert [row["steps"] for row in csv.DictReader(Path("sweep/sweep.csv").read_text().splitlines())] == ["9", "1"]
    assert ">steps<" in Path("sweep/report.html").read_text() and ">pruned<" in Path("sweep/0/report.html").read_text()
    resumed = train(resume="sweep/0", slots=1)
    assert resumed.summary["steps"] == 9 and resumed.objective == pytest.approx(bowl_loss(0.1, 9), rel=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("rates", [RATES[::-1], random.Random(0).sample(RATES, 27)], ids=["worst first", "shuffled"])
def test_27_learning_rates_give_the_full_grids_winner_in_a_quarter_of_the_steps(run_sweep, rates):
    code, output = run_sweep(*BOWL, "prune=asha", "max_length.steps=27", "report=false", grid(rates))
    steps = {value_of(job): len(records(f"sweep/{job['folder']}")) - (job["status"] == "completed") for job in jobs()}
    assert code == 0 and [steps[lr] for lr in RATES] == [27] * 3 + [9] * 6 + [3] * 18, output
    assert sum(jobs("steps")) == 189 < 27 * 27 / 2
    winner = min((job for job in jobs() if job["status"] == "completed"), key=lambda job: job["objective"])
    assert value_of(winner) == RATES[0] and winner["objective"] == pytest.approx(bowl_loss(RATES[0], 27), rel=1e-4)


class CountsValidations(Net):
    """Its training depends on how many validations it has seen, in two ways."""

    seen = 0

    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + self.seen * model.training)

    def summarize(self, metrics, predictions):
        self.seen += 1
        return {}

    def after_validation(self, model, metrics):
        model[0].bias.data += 0.5

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        "device=cpu validate.every=3 amp.level=O1 amp.init_scale=1e6 aggregation_frequency=2 ema.decay=0.5",
        "device=cpu validate.every=4 amp.level=O2 early_stop.patience=2",
        pytest.param("device=cuda validate.every=4 amp.level=O1", marks=pytest.mark.gpus(2)),
    ],
)
def test_a_job_that_was_not_pruned_is_its_single_run(run_sweep, train, settings):
    job = [f"recipe={__file__}:CountsValidations", "recipe.dropout=0.1", "slots=2", "global_batch_size=8"]
    job += [
        *settings.split(),
        "scheduler=plateau",
        "scheduler.patience=0",
        "scheduler.threshold=0.5",
        "max_length.steps=18",
        "optimizer.lr=0.05",
    ]
    code, output = run_sweep(*job, "prune=asha", "hydra.sweep.dir=sweep")
    assert code == 0 and [rung["step"] for rung in jobs("rungs")[0]] == [2, 6], output
    single = train(*job).run_dir
    for name in ("model.safetensors", "best.safetensors", "metrics.jsonl"):
        assert Path("sweep/0", name).read_bytes() == (single / name).read_bytes(), name
    assert len({record["lr"] for record in records(single) if "lr" in record}) > 1


@pytest.mark.long
def test_a_sweep_that_is_killed_keeps_its_decisions(cli, run_sweep):
    words = (*BOWL, "prune=asha", "max_length.steps=27", "recipe.pause=0.05", grid([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]))
    launcher = cli.start("-m", *words, "hydra.launcher.max_jobs=1")
    until(lambda: len(records("sweep/5")) > 4)
    os.killpg(launcher.pid, signal.SIGKILL)
    assert not cli.leftovers() and jobs("status")[:4] == ["paused"] * 4
    code, output = run_sweep(*words)
    assert code == 0 and jobs("steps") == [3, 3, 3, 3, 9, 27] and jobs("status") == ["pruned"] * 5 + ["completed"], (
        output
    )

    def starts():
        return [sum(event["kind"] == "start" for event in records(f"sweep/{n}", "events.jsonl")) for n in range(6)]

    before = starts()
    assert before[:5] == [1, 1, 1, 1, 2] and run_sweep(*words)[0] == 0 and starts() == before
    assert jobs("status") == ["pruned"] * 5 + ["completed"]
    code, output = run_sweep(*words, "prune.divisor=2")
    assert code == 2 and "were compared with prune.divisor=3" in output
    assert run_sweep(*words[:-1], grid([0.5, 0.6]), "prune=none")[0] == 0
    assert jobs("steps") == [27, 27] and jobs("folder") == ["4", "5"]


@pytest.mark.long
def test_a_failed_job_gives_its_place_to_the_next_and_the_training_loss_serves(run_sweep):
    words = ("prune=asha", "prune.rungs=2", "max_length.steps=6", "recipe.validates=false", grid([0.5]))
    code, output = run_sweep(*BOWL, *words, "recipe.fails_at=1,4,null")
    assert code == 1 and jobs("status") == ["failed", "failed", "completed"], output
    assert jobs("rungs")[2] == [{"step": 2, "objective": bowl_loss(0.5, 1)}]


@pytest.mark.long
def test_a_sweep_in_which_every_job_gives_nan_fails(run_sweep):
    code, output = run_sweep(*BOWL, "prune=asha", "max_length.steps=18", grid([1e30, 1e31]))
    assert code == 1 and jobs("status") == ["pruned"] * 2 and "No job was completed" in output


@pytest.mark.long
def test_submitit_prunes_in_rounds(cli):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    words = ("hydra/launcher=submitit_local", "prune=asha", "prune.rungs=2", "max_length.steps=6", grid([0.1, 0.5]))
    code, output = cli("-m", *BOWL, *words)
    assert code == 0 and jobs("status") == ["pruned", "completed"] and jobs("steps") == [2, 6], output


class Examples(IterableDataset):
    def __iter__(self):
        return iter([0.0] * 9)


class Stream(Bowl):
    def dataset(self, split):
        return Examples()


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("prune=hyperband", "prune is one of asha, none"),
        ("prune=asha prune.divisor=1", "a number above 1"),
        ("prune=asha max_time=1h", "only a time limit"),
        ("prune=asha hydra.sweeper.max_batch_size=1", "Use hydra.launcher.max_jobs"),
        ("prune=asha prune.rungs=2,3", "the same prune.* and objective.*"),
        pytest.param(f"prune=asha recipe={__file__}:Stream", "Give the length as max_length", marks=pytest.mark.long),
    ],
)
def test_what_cannot_be_pruned_is_refused(run_sweep, words, reason):
    code, output = run_sweep(*BOWL, "seed=1,2", *words.split())
    assert code != 0 and reason in output + str(Path("sweep/sweep.json").exists() and jobs("error"))


def test_pruning_that_has_no_effect_gets_a_note():
    assert "it needs -m" in compose(Request(["prune=asha"])).notes[0]
    assert "add prune=asha" in compose(Request(["prune.rungs=4"], in_sweep=True)).notes[0]
    composed = compose(Request(["prune.rungs=4", "prune=asha"], in_sweep=True))
    assert (composed.config.prune, composed.notes) == (Prune("asha", 4, 3), [])


SCRIPT = """
import os, sys, torch, torch.distributed as dist
import launcher

dist.init_process_group("gloo")
lr, saved = float(sys.argv[1]), os.path.join(os.environ["LAUNCHER_RUN_DIR"], "state.pt")
done, w = torch.load(saved) if os.path.exists(saved) else (0, 1.0)
for step in range(done + 1, 10):
    dist.barrier()
    w -= lr * w
    if dist.get_rank() == 0:
        print("step", step)
        if sys.argv[2] == "saves":
            torch.save((step, w), saved)
        launcher.report(loss=w * w / 2, step=step, total_steps=9)
dist.destroy_process_group()
"""


@pytest.mark.long
@pytest.mark.parametrize(("kind", "trained"), [("saves", 9), ("forgets", 1 + 3 + 9)])
def test_scripts_are_pruned(run_sweep, kind, trained):
    Path("train.py").write_text(SCRIPT)
    words = ("script=train.py", f"script_args=[${{lr}},{kind}]", "+lr=0.25,0.5", "slots=2", "hydra.sweep.dir=sweep")
    code, output = run_sweep(*words, "prune=asha")
    assert code == 0 and jobs("status") == ["pruned", "completed"] and jobs("steps") == [1, 9], output
    assert jobs("objective") == [bowl_loss(0.25, 1), bowl_loss(0.5, 9)] and "ignoring" not in output
    assert [Path(f"sweep/{n}/logs/rank-0.log").read_text().count("step ") for n in (0, 1)] == [1, trained]
    assert [record["step"] for record in records("sweep/1")] == list(range(1, 10))


@pytest.mark.long
def test_a_pruned_script_must_report_its_length(run_sweep):
    Path("train.py").write_text("import launcher; launcher.report(loss=1)")
    assert run_sweep("script=train.py", "prune=asha", "hydra.sweep.dir=sweep")[0] == 1
    assert "got no total_steps" in jobs("error")[0]
