"""`scripts/gpu` goes on after a failure, keeps to its time, and says what happened."""

import time
from pathlib import Path

from scripts.gpu_check import CheckFailed, run_check, table


def test_each_kind_of_failure_becomes_a_row():
    def too_low():
        raise CheckFailed("accuracy 0.5")

    def check(code, judge=lambda: "fine", seconds=60):
        return run_check("check", ["-c", code], time.time() + seconds, Path("log"), judge)

    outcomes = [
        check(""),
        check("exit('a | b')"),
        check("", too_low),
        check("import signal, time; signal.signal(signal.SIGINT, signal.SIG_DFL); time.sleep(99)", seconds=1),
    ]
    rows = [line.strip("| ").split(" | ") for line in table(outcomes, True, 5, 480).splitlines()]
    assert rows[0][0] == "Check on a simulated GPU" and rows[-1][1] == "FAILED"
    assert [(row[1], row[3]) for row in rows[2:-1]] == [
        ("ok", "fine"),
        ("FAILED", "exit status 1: a / b"),
        ("FAILED", "accuracy 0.5"),
        ("FAILED", "out of time: no output"),
    ]


def test_a_check_that_is_out_of_time_can_still_print_its_results():
    code = """
import signal, time
signal.signal(signal.SIGINT, lambda *_: exit("3 passed so far"))
time.sleep(99)
"""
    assert run_check("check", ["-c", code], time.time() + 2, Path("log"), str).detail == "out of time: 3 passed so far"
