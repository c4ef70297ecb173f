"""What pruning saves in a search, and what it costs in accuracy."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from scripts.bench.measure import measure, print_table

# The random sampler gives both searches of a seed the same trials, so they differ only by the pruning.
_SEARCH = (
    *("hydra/sweeper=optuna", "hydra/sweeper/sampler=random", "hydra.sweeper.n_trials=18"),
    *("optimizer.lr=tag(log,interval(0.01,10))", "recipe.dropout2=interval(0,0.8)"),
    *("recipe.n_filters1=16", "recipe.n_filters2=32", "max_length.steps=135"),
    *("objective.metric=accuracy", "objective.mode=max", "report=false"),
)
_SEEDS = (0, 1, 2)


def search(flags: argparse.Namespace) -> None:
    """a random search of 18 MNIST trials over the learning rate and dropout, without and with pruning, for 3 seeds"""

    def row(seed: int, prune: str) -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            words = [*_SEARCH, f"seed={seed}", f"hydra.sweeper.sampler.seed={seed}", f"prune={prune}"]
            words += [f"device={flags.device}", f"run_dir={folder}"]
            seconds = measure([sys.executable, "-m", "launcher", "-m", *words], threads=1).whole
            jobs = json.loads(Path(folder, "sweep.json").read_text())["jobs"]
        completed = [job for job in jobs if job["status"] == "completed"]
        best = max(completed, key=lambda job: job["objective"])
        work = [len(completed), f"{sum(job['steps'] for job in jobs):,}", f"{seconds:.1f}"]
        return [seed, f"`{prune}`", *work, jobs.index(best), f"{100 * best['objective']:.1f}"]

    header = ["seed", "prune", "completed", "steps", "whole s", "best trial", "accuracy, %"]
    print_table(header, (row(seed, prune) for seed in _SEEDS for prune in ("none", "asha")))
