"""Launching a job, and checking what must be true of every correct run."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config.rules import check_rules
from launcher.config.schema import Config
from launcher.config.targets import Given
from launcher.errors import Refusal
from launcher.launch.monitor import Result
from launcher.launch.plan import Plan
from launcher.launch.start import pack, run_warm
from launcher.reporting.terminal import Display
from launcher.runs import checkpoints
from launcher.runs.folder import CHECKPOINTS, MODEL
from launcher.runs.validation import items_behind


def run_basic_test(config: Config, run_dir: str | os.PathLike[str] | None = None, *, recipe: Any = None) -> Result:
    """Launches the job and asserts its status, length, finite metrics, equal replicas and a loadable checkpoint.

    The job runs in `run_dir`, or else in the config's `run_dir`, or else in a new temporary folder, which is kept.
    `recipe` is a `Recipe` or its class, and replaces the config's recipe. A config that cannot run raises `Refusal`.
    """
    if problems := check_rules(config):
        raise Refusal(*problems)
    folder = os.path.abspath(run_dir or config.run_dir or tempfile.mkdtemp(prefix="amp-launcher-test-"))
    packed = None if recipe is None else pack(Given(recipe), recipe if isinstance(recipe, type) else type(recipe))
    result = run_warm(Plan(replace(config, run_dir=folder, upload_to=None), packed_recipe=packed), Display())
    check_run(config, result)
    return result


def check_run(config: Config, result: Result) -> None:
    summary = result.summary
    _require(result.status == "completed", f"The run in {result.run_dir} {result.status}.\n{result.error or ''}")
    if config.script:
        return
    steps = result.metrics()
    _require([step["step"] for step in steps] == list(range(1, summary["steps"] + 1)), "A step is missing or repeated.")
    _require(summary["skipped"] < summary["steps"], "Every step was skipped.")
    for record in (*(step for step in steps if not step["skipped"]), *result.metrics("validation")):
        # `lr` is null if the optimizer has no learning rate.
        broken = [name for name in record if record[name] is None and name != "lr" and items_behind(record, name)]
        _require(not broken, f"At step {record['step']}, {record['kind']} {', '.join(broken)} is not finite.")
    # Workers write a checksum only after comparing their weights.
    checksum = checkpoints.describe_file(result.run_dir / MODEL)["sha256"]
    _require(summary.get("checksum") == checksum, "The final weights are not those on which the replicas agreed.")

    position = _check_checkpoint(result.run_dir / CHECKPOINTS / f"step-{summary['steps']}")
    for unit, asked in vars(config.max_length).items():
        done = position["epoch" if unit == "epochs" else unit]
        _require(
            asked in (None, done) or summary.get("ended_by", "max_length") != "max_length",
            f"It ran {done} {unit}, not {asked}.",
        )


def _check_checkpoint(path: Path) -> dict[str, int]:
    """Loads every file of the checkpoint. Returns its position in the data."""
    from safetensors.torch import load_file

    from launcher.checkpoint.serialization import read_state

    damage = checkpoints.find_damage(path)
    _require(damage is None, f"The checkpoint {path} is damaged: {damage}.")
    weights = (tensor for file in checkpoints.weight_files(path) for tensor in load_file(file).values())
    _require(not any(t.isnan().any() for t in weights), "The final weights hold NaN.")
    states = [read_state(file) for file in sorted(path.glob("state-*.safetensors"))]
    return states[0]["loader"]["position"]


def _require(condition: bool, message: str) -> None:
    # Not an assert statement, which `python -O` would drop.
    if not condition:
        raise AssertionError(message)
