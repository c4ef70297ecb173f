"""The pytest plugin: the `launch` fixture and the `slots(n)` marker. Slow imports wait until a test uses them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Generator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from launcher.launch.simulation import SHARE_GPUS, needs_simulator

if TYPE_CHECKING:
    from launcher.config.schema import Config
    from launcher.launch.monitor import Result


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("amp-launcher")
    text = "fail a test marked slots(n) that cannot have n real GPUs, rather than run it on CPU slots"
    group.addoption("--require-gpus", action="store_true", help=text)
    text = "use simulated GPUs where real ones are missing: for slots(n), for device=cuda, and in the tests themselves"
    group.addoption("--simulate-gpus", action="store_true", help=text)
    text = "let the workers of a test marked slots(n) share the real GPUs, if there are too few"
    group.addoption("--share-gpus", action="store_true", help=text)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Sets up the simulated GPUs before a conftest.py imports torch."""
    if not early_config.known_args_namespace.simulate_gpus or _why_not_simulated():
        return
    from launcher.errors import Refusal
    from launcher.simulated import install
    from launcher.simulated.build import build_library

    try:
        # Another plugin may have imported torch. Jobs can still have simulated GPUs then, and the header says so.
        if "torch" in sys.modules:
            build_library()
        else:
            install()
    except Refusal as error:
        raise pytest.UsageError(f"--simulate-gpus: {error}") from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slots(n): launch on n GPUs if there are that many, and else on n CPU slots")


def pytest_report_header(config: pytest.Config) -> str | None:
    if not config.getoption("simulate_gpus"):
        return None
    if reason := _why_not_simulated():
        return f"GPUs: not simulated. {reason}"
    if needs_simulator("cuda"):
        return "GPUs: simulated"
    return "GPUs: simulated for jobs, but not in the tests themselves, because another plugin imported torch first"


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.config.getoption("simulate_gpus") and not _why_not_simulated():
        item.user_properties.append(("gpus", "simulated"))
    if (slots := _marked_slots(item)) is not None:
        item.user_properties.append(("device", device := _device_for(slots, item.config)))
        if device == "cuda" and _real_gpus() < slots:
            record_sharing(item)


def record_sharing(item: pytest.Item) -> None:
    if ("gpus", "shared") not in item.user_properties:
        item.user_properties.append(("gpus", "shared"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    """Skips a test whose config breaks a rule, with the rule's message. A typo or a missing file still fails."""
    try:
        return (yield)
    except ValueError as error:
        if "launch" in getattr(item, "fixturenames", ()) or item.get_closest_marker("slots"):
            from launcher.errors import Refusal

            if isinstance(error, Refusal) and all(problem.rule for problem in error.problems):
                raise pytest.skip.Exception(" ".join(str(error).split()), _use_item_location=True) from None
        raise


@pytest.fixture
def launch(request: pytest.FixtureRequest, tmp_path: Path) -> Callable[..., Result]:
    """`launch(config)` or `launch(*overrides, **settings)`: `run_basic_test` in the test's own folder."""
    from dataclasses import replace

    from launcher.config.cluster import Cluster
    from launcher.config.compose.composer import compose
    from launcher.config.schema import Config
    from launcher.launch.start import make_request
    from launcher.reporting.records import read_records
    from launcher.runs.folder import EVENTS
    from launcher.testing.basic_test import run_basic_test

    numbers, marked = itertools.count(1), _marked_slots(request.node)

    def run(job: Any = None, /, *overrides: str, **settings: Any) -> Result:
        recipe = None
        if isinstance(job, Config) and (overrides or settings):
            raise TypeError("Give launch() a config or overrides, not both. load_config takes overrides.")
        if isinstance(job, Config):
            config = job
        else:
            asked, packed = make_request(job, overrides, settings, Cluster())
            config = compose(asked).config
            recipe = None if packed is None else settings.get("recipe") if job is None else job
        config = _with_device(replace(config, slots=marked or config.slots), marked is not None, request.config)
        if config.device == "simulated" and ("device", "simulated") not in request.node.user_properties:
            request.node.user_properties.append(("device", "simulated"))
        # Simulated GPUs are shared without the flag, so that a marked test never has fewer workers than slots.
        with pytest.MonkeyPatch.context() as patch:
            if request.config.getoption("share_gpus") or (marked and config.device == "simulated"):
                patch.setenv(SHARE_GPUS, "1")
            result = run_basic_test(config, config.run_dir or tmp_path / f"run-{next(numbers)}", recipe=recipe)
        starts = [event for event in read_records(result.run_dir / EVENTS) if event.get("kind") == "start"]
        if any(0 < start.get("gpus", 0) < start.get("workers", 0) for start in starts):
            record_sharing(request.node)
        return result

    return run


def _with_device(config: Config, is_marked: bool, options: pytest.Config) -> Config:
    from dataclasses import replace

    asks_for_gpus = config.device == "cuda" and options.getoption("simulate_gpus")
    chooses = config.device == "auto" and (is_marked or options.getoption("require_gpus"))
    if isinstance(config.slots, int) and (asks_for_gpus or chooses):
        return replace(config, device=_device_for(config.slots, options))
    return config


def _marked_slots(item: pytest.Item) -> int | None:
    marker = item.get_closest_marker("slots")
    if marker is None:
        return None
    values = [*marker.args, *marker.kwargs.values()]
    if len(values) != 1 or type(values[0]) is not int or values[0] < 1:
        pytest.fail("The slots marker takes one whole number from 1, as in slots(2).", pytrace=False)
    return values[0]


def _device_for(slots: int, options: pytest.Config) -> str:
    if _real_gpus() >= (1 if options.getoption("share_gpus") else slots):
        return "cuda"
    shortage = f"this test needs {slots} GPUs, and {_real_gpus()} can be seen."
    if options.getoption("require_gpus"):
        pytest.fail(f"--require-gpus: {shortage}", pytrace=False)
    if not options.getoption("simulate_gpus"):
        return "cpu"
    if reason := _why_not_simulated():
        pytest.skip(f"--simulate-gpus: {shortage} {reason}")
    return "simulated"


@cache
def _why_not_simulated() -> str | None:
    from launcher.simulated.build import unsuitable_torch

    error = unsuitable_torch()
    return None if error is None else f"{error.problems[0].why} {error.problems[0].fix}"


@cache
def _real_gpus() -> int:
    from launcher.launch.forkserver.client import warm_servers

    return warm_servers().for_device("auto").call("launcher.launch.worker:count_gpus")
