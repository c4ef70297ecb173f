"""`scripts/switches.py` tells a test of a switch's effect from one that only sees its value."""

import pytest

from scripts import switches

TESTS = """
from launcher.cli.main import main
from launcher.config.schema import Config, flatten

def test_value():
    assert Config(aggregation_frequency=2).aggregation_frequency == 2
    assert flatten(Config(aggregation_frequency=2))["aggregation_frequency"] == 2

def test_effect():
    assert Config(aggregation_frequency=2).effective_batch == 128

def test_flag(capsys):
    main(["--cfg", "job", "--package", "seed"])
    assert capsys.readouterr().out == "0\\n"
"""


def test_keys_and_flags_are_found_with_the_tests_that_name_them(tmp_path, monkeypatch):
    known = switches.all_switches()
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_it.py").write_text(TESTS)
    monkeypatch.setattr(switches, "CHECKOUT", tmp_path)

    def found(switch):
        tests = switches.tests_naming(switch, known[switch], {"test_value": 0.1, "test_effect": 0.2})
        return [test.partition("::")[2] for test in tests]

    assert found("aggregation_frequency") == ["test_value", "test_effect"]
    assert found("train:--package") == ["test_flag"] and found("amp.ops.low") == []


@pytest.fixture
def copy(tmp_path):
    switches.copy_checkout(tmp_path)
    (tmp_path / "pyproject.toml").write_text("[tool.pytest.ini_options]")
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--long', action='count')")
    return tmp_path


@pytest.mark.long
@pytest.mark.parametrize(
    ("switch", "failing"),
    [("aggregation_frequency", "test_effect"), ("train:--package", "test_flag"), ("clip_norm", None)],
)
def test_only_the_test_of_the_effect_fails(copy, switch, failing):
    (copy / "test_it.py").write_text(TESTS)
    failure = switches.first_failure(switch, ["test_it.py"], copy)
    assert (failure and failure.split()[0]) == (failing and f"test_it.py::{failing}")


@pytest.mark.long
def test_a_test_that_fails_anyway_does_not_count(copy):
    (copy / "test_it.py").write_text("def test_broken(): assert False")
    with pytest.raises(SystemExit, match="fails also when seed works"):
        switches.first_failure("seed", ["test_it.py"], copy)
