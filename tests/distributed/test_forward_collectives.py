"""A forward pass with collectives trains if every slot takes part, and otherwise fails at once with the fix."""

import pytest
import torch
import torch.distributed as dist

from tests.toys import Toy, Weight

on_gpus = [pytest.mark.long, pytest.mark.gpus(2)]


class Counting(Toy):
    """Sums a count over the ranks, as quantiser libraries do whenever a process group exists."""

    def build_model(self):
        model = Weight()
        model.register_buffer("seen", torch.zeros(()))
        return model

    def loss(self, model, batch):
        seen = torch.tensor(float(len(batch)), device=batch.device)
        dist.all_reduce(seen)
        model.seen += seen
        return model(batch).mean(), {"together": seen}


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_model_that_combines_its_own_state_trains_without_a_note(toy, reproducible):
    run = toy(Counting([1.0] * 11, [1.0] * 8), global_batch_size=4, micro_batch_size=2, reproducible=reproducible)
    assert run.state_dict()["seen"] == 11 and run.validation["together"] == 4
    assert not any("forward pass changes" in log.read_text() for log in (run.run_dir / "logs").iterdir())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpus)])
@pytest.mark.parametrize(
    ("examples", "validation", "words"),
    [
        (10, None, "Step 3 leaves slot 1 idle"),
        (2, None, "Step 1 leaves slot 1 idle"),
        (4, [1.0] * 6, "The validation leaves slot 1 idle"),
    ],
)
def test_an_idle_slot_is_named_with_the_fix(run, device, examples, validation, words):
    result = run(Counting([1.0] * examples, validation), global_batch_size=4, device=device, max_restarts=2)
    assert words in result.error and "the same number of micro-batches" in result.error
    assert "Traceback" not in result.error and result.summary["restarts"] == 0


@pytest.mark.long
def test_a_collective_that_begins_while_the_slots_take_turns_is_an_error(run):
    class Late(Counting):
        def loss(self, model, batch):
            model.seen += 1
            return super().loss(model, batch) if batch[0] == 2 else model(batch).mean()

    result = run(Late([1.0, 1.0, 2.0, 2.0]), global_batch_size=2, shuffle=False, reproducible=True)
    assert "has begun to call collectives" in result.error and "from the first step on" in result.error
