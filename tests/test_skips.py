"""`--check-skips`, on a small suite of its own."""

import pytest

from tests.skips import ALLOWED

SUITE = f"""
import pytest

@pytest.fixture
def tool():
    pytest.skip("in a fixture")

def test_passes(): pass
def test_listed(): pytest.skip({next(iter(ALLOWED))!r})
def test_body(): pytest.skip("in the body")
def test_fixture(tool): pass

@pytest.mark.skipif(True, reason="by a marker")
def test_marker(): pass
"""


@pytest.fixture
def suite(pytester, monkeypatch, toys_on_path):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(test_some=SUITE, test_file="import pytest; pytest.importorskip('no_such_package')")
    return lambda *words: pytester.runpytest_subprocess("-p", "tests.skips", "--continue-on-collection-errors", *words)


@pytest.mark.parametrize("processes", ["-n0", pytest.param("-n2", marks=pytest.mark.long)])
def test_each_kind_of_skip_fails_unless_it_is_listed(suite, processes):
    result = suite("--check-skips", "-p", "xdist", processes)
    result.assert_outcomes(passed=1, skipped=1, failed=1, errors=3)
    assert result.ret == 1
    for reason in ("in the body", "in a fixture", "by a marker", "could not import 'no_such_package'"):
        assert f"This skip is not listed: {reason}" in result.stdout.str()


def test_without_the_flag_any_skip_is_allowed(suite):
    suite().assert_outcomes(passed=1, skipped=5)


def test_this_suite_has_the_check(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("tests.skips")
