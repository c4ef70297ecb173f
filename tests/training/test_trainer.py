"""The library API: in this process as one slot, and `launcher.train`."""

from pathlib import Path

import pytest
import torch

import launcher
from launcher import AMPConfig, Loader, Refusal, Trainer, TrainingError
from tests.toys import HUGE, INF, Net, Weight


def mean(model, batch):
    return model(batch).mean()


@pytest.fixture
def team():
    with launcher.join("cpu") as team:
        yield team


@pytest.fixture
def trainer(team):
    made = []

    def trainer(**options):
        model = Weight()
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.5)
        made.append(Trainer(model, optimizer, team, scheduler=scheduler, **options))
        return made[-1], model

    yield trainer
    for each in reversed(made):
        each.close()


def loader(team, data, **options):
    return Loader(torch.tensor(data), team, global_batch_size=1, shuffle=False, **options)


def test_plain_python_is_one_slot_and_the_objects_stay_the_callers(team, trainer):
    own, model = trainer(amp=AMPConfig(dtype="fp16", init_scale=8))
    results = [own.step(step, mean) for step in loader(team, [2.0, HUGE, 2.0])]
    assert [(each.skipped, each.loss_scale, each.lr) for each in results] == [
        (False, 8, 1),
        (True, 8, 0.5),
        (False, 4, 0.5),
    ]
    assert (team.rank, team.size, model.w.item(), type(model)) == (0, 1, -3, Weight)
    assert own.validate(loader(team, [1.0, 3.0]), mean) == {"loss": -6, "count": 2}


def test_two_trainers_share_nothing(team, trainer):
    (a, first), (b, second) = trainer(amp=AMPConfig(level="O2", init_scale=4)), trainer(clip_norm=1.0)
    for step in loader(team, [3.0, 3.0]):
        assert (a.step(step, mean).loss_scale, b.step(step, mean).loss_scale) == (4, 1)
    assert (first.w.dtype, a.state_dict()["w"].item(), second.w.item()) == (torch.float16, -4.5, -1.5)


def test_a_checkpoint_holds_the_scheduler_the_place_and_the_extra(team, trainer):
    own, _ = trainer()
    data = loader(team, [1.0, 2.0, 4.0])
    assert own.load("saved", data) is None
    own.step(next(iter(data)), mean)
    own.save("saved", data, extra={"best": 0.5})
    again, model = trainer()
    data = loader(team, [1.0, 2.0, 4.0])
    assert again.load("saved", data) == {"best": 0.5}
    assert [again.step(step, mean).lr for step in data] == [0.5, 0.5] and model.w.item() == -4
    with pytest.raises(TrainingError, match="another run's"):
        trainer()[0].save("saved", loader(team, [1.0]))


def test_the_rules_hold_for_a_hand_written_loop(team, trainer):
    with pytest.raises(Refusal, match=r"amp\.level=O1"):
        trainer(amp=AMPConfig(level="01"))
    with pytest.raises(Refusal, match="aggregation_frequency=2"):
        trainer(amp=AMPConfig(level="O3"))[0].step(next(iter(loader(team, [1.0, 1.0], aggregation_frequency=2))), mean)
    with pytest.raises(TrainingError, match="max_skips=1"):
        trainer(amp=AMPConfig(max_skips=1))[0].step(next(iter(loader(team, [INF]))), mean)


def test_train_returns_the_result_and_raises_what_went_wrong():
    result = launcher.train(Net, "recipe.width=3", slots=2, device="cpu", amp=AMPConfig.bf16(), max_length={"steps": 2})
    assert (result.status, result.summary["dtype"], len(result.metrics())) == ("completed", "bf16", 2)
    assert result.state_dict()["0.weight"].shape == (3, 6) and result.run_dir.is_relative_to(Path("outputs").absolute())
    with pytest.raises(TrainingError, match="planted"):
        launcher.train(Net(fault="raise", at_rank=0, at_call=1), device="cpu")
    with pytest.raises(Refusal, match="Did you mean slots"):
        launcher.train(slot=2)


def test_a_script_can_end_with_its_loader_processes_still_reading(train):
    loop = "with launcher.join('cpu') as team: steps = iter(launcher.Loader(range(999), team, workers=2)); next(steps)"
    Path("loop.py").write_text(f"import launcher\n{loop}")
    assert train("script=loop.py").exit_code == 0


NOTEBOOK = """
import launcher, torch

class Mine(launcher.Recipe):
    build_model = lambda self: torch.nn.Linear(1, 1)
    dataset = lambda self, split: torch.ones(4, 1)
    loss = lambda self, model, batch: model(batch).mean()

print(launcher.train(Mine(), slots=2).status)
"""


@pytest.mark.long
def test_a_recipe_from_a_main_module_needs_no_guard(cli):
    Path("notebook.py").write_text(NOTEBOOK)
    status, output = cli("notebook.py", module=None)
    assert status == 0 and output.count("Training Mine") == 1 and output.endswith("completed\n")
