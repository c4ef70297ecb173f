"""A GPU that hangs: its rank is named, and NCCL's own dump stays in the logs."""

import os
import time

import pytest
import torch

from launcher.reporting.follow import last_lines
from tests.toys import Net, Toy, rank

DUMP = """\
[rank0]:[W102 12:00:00.100 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=9): Failed to recv, got 0 bytes.
Exception raised from recvBytes at /pytorch/torch/csrc/distributed/c10d/Utils.hpp:682 (most recent call first):
frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x96 (0x7f5a9616c1b6 in /lib/libc10.so)

[rank0]:[E102 12:00:00.200 ProcessGroupNCCL.cpp:2057] [PG ID 0 Rank 0] Process group watchdog thread terminated
ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.
Last error:
socketProgress: Connection closed by remote peer
Exception raised from checkForNCCLErrorsInternal at /pytorch/ProcessGroupNCCL.cpp:2274 (most recent call first):
frame #0: <unknown function> + 0xdfc74 (0x15554f329c74 in /lib64/libstdc++.so.6)

terminate called after throwing an instance of 'c10::DistBackendError'
  what():  [PG ID 0 Rank 0] Process group watchdog thread terminated with exception: NCCL error
"""
KEPT = "frame #3: a line of the user's\n[rank0]:[W102 12:00:01.000 ProcessGroupNCCL.cpp:1524] Warning: a hint\n"


class Dumps(Toy):
    def on_start(self, model):
        os.write(2, (DUMP + KEPT).encode())


def test_nccls_dump_goes_to_the_log_and_not_to_the_terminal(toy, capsys):
    log = toy(Dumps(), slots=1).run_dir / "logs/rank-0.log"
    shown = capsys.readouterr().out
    assert DUMP in log.read_text() and KEPT in shown
    assert [line for line in DUMP.splitlines() if line and line in shown] == []
    # If the rank dies of it, the error has NCCL's words, but no frames.
    assert "Connection closed by remote peer" in last_lines(log) and "0x" not in last_lines(log)


class Hangs(Toy):
    """After step 2, rank 1's GPU or its Python hangs. With `reads`, the next pass begins with an `.item()`."""

    def __init__(self, what, reads=False):
        super().__init__([1.0] * 16)
        self.what, self.reads = what, reads

    def after_step(self, model, result):
        if rank() == 1 and self.progress.step == 2:
            torch.cuda._sleep(10**13) if self.what == "gpu" else time.sleep(1000)  # noqa: SLF001

    def loss(self, model, batch):
        if self.reads:
            batch.sum().item()
        return super().loss(model, batch)


class HangsInAPass(Net):
    """Rank 1 waits in `.item()` after a collective of the same step, so its driver cannot say whether that is over."""

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if rank() == 1 and self.progress.step == 3:
            torch.cuda._sleep(10**13)  # noqa: SLF001
            loss.item()
        return loss


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        (Hangs("gpu"), ""),
        pytest.param(Hangs("gpu", reads=True), "", marks=pytest.mark.long),
        pytest.param(Hangs("gpu", reads=True), "shard_optimizer=true", marks=pytest.mark.long),
        pytest.param(Hangs("python", reads=True), "shard_optimizer=true", marks=pytest.mark.long),
        pytest.param(HangsInAPass(), "shard_model=true", marks=pytest.mark.long),
    ],
)
def test_the_rank_that_hangs_is_named_alone(run, recipe, overrides):
    failed = run(recipe, *overrides.split(), device="simulated", global_batch_size=2, timeout=3)
    assert failed.error.startswith("Rank 1 is behind: no progress") and failed.summary["steps"] == 2
