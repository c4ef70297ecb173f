"""`--check-skips`, which .ci/run passes: a skip that is not on this list fails, since it hides a test."""

import pytest

# The reason that the test gives, and why CI cannot run it.
ALLOWED = {
    "set MNIST_DIR to a folder with the full MNIST files": "The checkout has only a sample, and CI downloads no data.",
}


def pytest_addoption(parser):
    parser.addoption("--check-skips", action="store_true", help="fail on a skip that tests/skips.py does not list")


def checked(report, config):
    if report.skipped and config.getoption("check_skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in ALLOWED:
            report.outcome = "failed"
            report.longrepr = f"This skip is not listed: {reason}\nLet the test run, or list the reason in {__file__}."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return checked((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    """For a whole file that is skipped, as by `importorskip` at its top."""
    return checked((yield), collector.config)
