"""`breakpoint()` in a recipe."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.toys import summary

RECIPE = """
from tests.toys import Net, rank


class Stops(Net):
    def misbehave(self, model):
        answer = 40 + rank()
        breakpoint()
        return answer
"""
JOB = ("-m", "launcher", "recipe=stops.py:Stops", "recipe.fault=true", "recipe.at_rank=all", "global_batch_size=8")
JOB += ("timeout=2", "device=cpu", "report=false", "run_dir=run")
TORCHRUN = ("-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
TORCHRUN += ("--local-addr=127.0.0.1", "--nproc-per-node=2")


def read_until(process, text):
    output = b""
    while text not in output:
        output += (more := os.read(process.stdout.fileno(), 4096))
        assert more, output.decode()
    return output.decode()


@pytest.mark.long
@pytest.mark.parametrize("words", [(*JOB, "slots=2"), (*TORCHRUN, *JOB)], ids=["launcher", "torchrun"])
@pytest.mark.usefixtures("toys_on_path")
def test_each_rank_gets_a_visible_prompt_in_turn_and_no_timeout(cli, words):
    Path("stops.py").write_text(RECIPE)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *words], env=os.environ | {"TEST_MARK": cli.mark}, **pipes) as process:
        cli.started.append(process)
        answers = {}
        # During the second wait, the other rank is in a collective for longer than `timeout` allows.
        for seconds in (0, 9):
            rank = read_until(process, b"(Pdb) ").rpartition("[rank ")[2][0]
            time.sleep(seconds)
            os.write(process.stdin.fileno(), b"p answer\n")
            answers[rank] = read_until(process, b"(Pdb) ").splitlines()[-2]
            os.write(process.stdin.fileno(), b"continue\n")
        output = process.communicate(timeout=180)[0]
    assert answers == {"0": "40", "1": "41"} and summary("run")["status"] == "completed", output
