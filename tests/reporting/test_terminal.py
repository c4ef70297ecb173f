import pytest
import torch

import launcher
from launcher.config.schema import Config
from launcher.reporting.terminal import describe_job
from tests.toys import Net, Weight, same_weights


@pytest.mark.parametrize("job", [{"script": "train.py"}, {"recipe": {"_target_": "net.py:Net"}}])
def test_the_banner_names_simulated_gpus(job):
    assert "on 8 slots, simulated GPUs" in describe_job(Config(slots=8, nodes=1, device="simulated", **job))
    assert "simulated" not in describe_job(Config(slots=8, nodes=1, device="cuda", **job))


@pytest.mark.parametrize(
    "settings, size",
    [
        ({"slots": 3}, 22),
        ({"slots": 2, "nodes": "1..4"}, 8),
        ({"micro_batch_size": 5}, 5),
        ({"micro_batch_size": "auto"}, "auto"),
    ],
)
def test_the_banner_shows_the_micro_batch_size(settings, size):
    assert describe_job(Config(recipe={"_target_": "net.py:Net"}, **settings)).endswith(f", micro-batch {size}.")


def test_a_reproducible_run_names_the_size_that_gives_its_bits_on_other_slots(train, capsys):
    job = {"reproducible": True, "global_batch_size": 10}
    first = train(Net(dropout=0.3), slots=2, **job)
    assert "Add micro_batch_size=5 to get this run on any slots." in capsys.readouterr().err
    assert same_weights(first, train(Net(dropout=0.3), slots=1, micro_batch_size=5, **job))
    assert "micro_batch_size" not in capsys.readouterr().err


@pytest.mark.parametrize("size, notes", [(None, 1), (2, 0)])
def test_a_reproducible_trainer_names_it_once(capsys, size, notes):
    with launcher.join("cpu") as team:
        model = Weight()
        trainer = launcher.Trainer(model, torch.optim.SGD(model.parameters()), team, reproducible=True)
        for step in launcher.Loader(torch.ones(8), team, global_batch_size=4, micro_batch_size=size):
            trainer.step(step, lambda model, batch: model(batch).mean())
    assert capsys.readouterr().err.count("Add micro_batch_size=4 ") == notes
