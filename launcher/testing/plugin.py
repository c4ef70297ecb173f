"""The pytest plugin: the `launch` fixture and the `slots(n)` marker. It imports nothing more until a test uses them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from launcher.config.schema import Config
    from launcher.launch.monitor import Result


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "fail a test marked slots(n) that cannot have n GPUs, rather than run it on CPU slots"
    parser.getgroup("amp-launcher").addoption("--require-gpus", action="store_true", help=text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slots(n): launch on n GPUs if there are that many, and else on n CPU slots")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if (slots := _marked_slots(item)) is not None:
        item.user_properties.append(("device", _device_for(slots, item.config)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    """A combination that a rule refuses is skipped in the rule's words. A typo or a missing file still fails."""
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
        config = _placed(replace(config, slots=marked or config.slots), marked is not None, request.config)
        return run_basic_test(config, config.run_dir or tmp_path / f"run-{next(numbers)}", recipe=recipe)

    return run


def _placed(config: Config, is_marked: bool, options: pytest.Config) -> Config:
    from dataclasses import replace

    chooses = config.device == "auto" and isinstance(config.slots, int)
    if chooses and (is_marked or options.getoption("require_gpus")):
        return replace(config, device=_device_for(int(config.slots or 1), options))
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
    if _gpus() < slots and options.getoption("require_gpus"):
        pytest.fail(f"--require-gpus: this test needs {slots} GPUs, and {_gpus()} can be seen.", pytrace=False)
    return "cuda" if _gpus() >= slots else "cpu"


@cache
def _gpus() -> int:
    from launcher.launch.forkserver.client import warm_server

    return warm_server().call("launcher.launch.worker:count_gpus")
