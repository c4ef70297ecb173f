import pickle
import re

import pytest
import torch

from launcher import Refusal
from launcher.launch.exit_status import ExitStatus
from tests.toys import Toy, printed


def test_a_refusal_with_a_plain_message_passes_between_processes_and_nodes():
    error = pickle.loads(pickle.dumps(Refusal("Two classes are needed.")))
    received = ExitStatus.from_json(ExitStatus.of(error, "Rank 1").to_json())
    assert str(error) == str(Refusal(*received.problems)) == "Two classes are needed."
    assert [problem.rule for problem in received.problems] == [""]


class BadBackward(Toy):
    def loss(self, model, batch):
        loss = model(batch).mean()
        loss.grad_fn.register_prehook(torch.linalg.inv)  # It fails in the backward pass, with no frame of this file.
        return loss


def test_an_error_outside_the_users_code_comes_first_and_its_traceback_is_in_the_log(run):
    failed = run(BadBackward(), slots=1, global_batch_size=8)
    title, cause, place, rest = failed.error.splitlines()
    assert title == "Rank 0 failed:" and cause.startswith("TypeError: linalg_inv()") and "rank's log" in rest
    assert re.fullmatch(r"  That was outside your code, at .*launcher/.*backward.*", place)
    assert "launcher/training/run.py" in printed(failed)


class Unreadable(Toy):
    def collate(self, examples):
        raise KeyError("planted")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_traceback_starts_in_the_users_code_also_below_frames_of_torch(run, workers):
    failed = run(Unreadable(), f"loader.workers={workers}", slots=1, global_batch_size=8)
    assert re.findall(r'File "(.*)"', failed.error) == [__file__] and failed.error.endswith("KeyError: 'planted'")


@pytest.mark.parametrize("who", ["Rank 0", "Preparing the recipe"])
def test_running_out_of_memory_names_the_users_line_and_the_traceback_is_never_lost(who):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        raise torch.OutOfMemoryError("No room.")
    status = ExitStatus.of(caught.value, who)
    assert status.headline == f"{who} failed: torch.OutOfMemoryError: No room."
    assert re.match(rf".*\n.*No room.\n  That was at {re.escape(__file__)}:\d+: raise torch", status.error)
    assert ("Traceback" in status.error) == (who != "Rank 0")
