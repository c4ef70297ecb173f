"""`launcher.evaluate` and `launcher.predict`."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.config.cluster import read_cluster
from launcher.config.compose.completion import require_local
from launcher.config.compose.composer import Request
from launcher.errors import TrainingError, refusal
from launcher.inference.config import class_from_this_process, inference_config, read_saved_config
from launcher.inference.job import run_task
from launcher.launch.exit_status import signal_name
from launcher.launch.monitor import Result
from launcher.launch.plan import Plan
from launcher.launch.start import make_request
from launcher.reporting.terminal import Display, count, printable
from launcher.runs.folder import finite_or_none, writing
from launcher.runs.output import check_output, refusing_to_read, replacing_output
from launcher.runs.weights import HeldFiles, choose_weights

PathLike = str | os.PathLike[str]
_TASKS = "launcher.evaluation.tasks"


def evaluate(
    run: Result | PathLike,
    /,
    *overrides: str,
    split: str = "validation",
    weights: str = "best",
    out: PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Scores a run's "best" or "last" weights on `dataset(split)`. Returns `loss`, `count` and the metrics.

    `run` is the run's folder, or what `train` returned. `overrides` and `settings` change the run's config as they do
    for `train`, and `recipe` may be an object or a class. `out` gets the result as JSON.

    Raises `Refusal` if the job cannot start, and `TrainingError` if it fails.
    """
    return TrainedRun(run, split, weights, out, *_request(overrides, settings)).evaluate()


def predict(
    run: Result | PathLike,
    /,
    *overrides: str,
    out: PathLike,
    split: str = "validation",
    weights: str = "best",
    **settings: Any,
) -> Path:
    """Writes what `Recipe.predict` gives for `dataset(split)` to `out`, as one JSON line per example, in data order.

    Returns the file's path. All else is as for `evaluate`.
    """
    return TrainedRun(run, split, weights, out, *_request(overrides, settings)).predict()


def _request(overrides: tuple[str, ...], settings: dict[str, Any]) -> tuple[Request, bytes | None]:
    return make_request(None, overrides, settings, read_cluster(os.environ))


class TrainedRun:
    """A run's weights, with the config and the split to run them on. The constructor refuses what cannot work."""

    def __init__(
        self,
        run: Result | PathLike,
        split: str,
        weights: str,
        out: PathLike | None,
        request: Request,
        packed_recipe: bytes | None = None,
    ) -> None:
        if weights not in ("best", "last"):
            raise refusal(f"--weights {weights}", "The weights are best or last.", "Use one of those.")
        require_local("RUN", run)
        self._folder = Path(run.run_dir if isinstance(run, Result) else run).expanduser().absolute()
        # The progress goes to stderr, so that a program can read the result from stdout.
        self._display = display = Display(sys.stderr)
        saved, self._held = read_saved_config(self._folder), HeldFiles()
        self._split, self._weights = split, choose_weights(self._folder, weights, display.warn, self._held)
        with refusing_to_read(out):
            self._config = inference_config(self._folder, request, display.warn)
        self._out = None if out is None else check_output(out, saved, asdict(self._config))
        target, folders = self._config.recipe["_target_"], self._config.python_path
        self._packed_recipe = packed_recipe or class_from_this_process(target, folders)
        self._is_given = packed_recipe is not None
        step = "" if self._weights.step is None else f" (step {self._weights.step:,})"
        self._subject = f"the {printable(split)} split with the {weights} weights{step} of {self._folder}"

    def evaluate(self) -> dict[str, Any]:
        self._display.line(f"Evaluating {self._subject}.")
        with _raising_stop_signals():
            metrics = finite_or_none(self._run("evaluate", "Evaluation")["metrics"])
        if path := self._out:
            with replacing_output(path) as partial, writing(path):
                partial.write_text(json.dumps(metrics, indent=2) + "\n")
        return metrics

    def predict(self) -> Path:
        path = self._out
        assert path is not None
        self._display.line(f"Predicting {self._subject}.")
        with _raising_stop_signals(), replacing_output(path) as partial:
            summary = self._run("predict", "Prediction", partial, path)
        self._display.line(f"Wrote {count(summary['lines'], 'line')} to {path} in {summary['seconds']:.1f} s.")
        return path

    def _run(self, task: str, name: str, *arguments: Any) -> dict[str, Any]:
        arguments = (self._weights, self._split, self._is_given, *arguments)
        plan = Plan(self._config, f"{_TASKS}:{task}", arguments, self._packed_recipe, out=self._out)
        with closing(self._held):
            result, caught_signals = run_task(plan, name, self._display)
        if caught_signals or result.status == "stopped":
            raise _Stopped(name, caught_signals, result.exit_code - 128)
        return result.summary


class _Stopped(TrainingError):
    """A signal has stopped the job. `caught` has the signals that reached this process, and not only a worker."""

    def __init__(self, name: str, caught: list[int], number: int) -> None:
        super().__init__(f"{name} was stopped by {signal_name(caught[0] if caught else number)}.")
        self.caught = caught


@contextmanager
def _raising_stop_signals() -> Iterator[None]:
    """Passes a stop signal on to this process's own handler, once the temporary files are gone."""
    try:
        yield
    except _Stopped as stopped:
        for number in dict.fromkeys(stopped.caught):
            signal.raise_signal(number)
        raise
