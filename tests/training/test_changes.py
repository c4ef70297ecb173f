"""Settings that change on a resume, against plain PyTorch and values worked out by hand."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import IterableDataset

from launcher import Phase, Refusal
from launcher.config.compose.composer import Request, compose
from launcher.config.schema import Config
from launcher.reporting.page import write_report
from launcher.runs.changes import standing_changes
from launcher.runs.folder import add_event
from launcher.runs.resume import carry_over, saved_form
from tests.toys import Net, Points, Toy, column, distance, printed, weight

long = pytest.mark.long


def changes(run):
    return [(each["step"], each["key"], each["old"], each["new"]) for each in standing_changes(run.run_dir)]


def test_a_finished_schedule_goes_on_only_with_a_new_length(toy, train):
    folder = toy(Toy, "scheduler=linear", "global_batch_size=4", slots=1).run_dir
    with pytest.raises(Refusal, match=r"(?s)a rate of 0.*Add scheduler\.total_steps=4,"):
        train(None, "max_length.epochs=2", resume=folder, slots=1)
    keys = ("max_length.epochs=2", "scheduler.total_steps=6", "optimizer.lr=3", "global_batch_size=2", "clip_norm=0.5")
    run = train(None, *keys, resume=folder, slots=1)
    assert column(run, "lr") == pytest.approx([1, 0.5, 2, 1.5, 1, 0.5]) and column(run, "count") == [4, 4, 2, 2, 2, 2]
    assert weight(run) == pytest.approx(-1.5 - 0.5 * 5)
    assert changes(run) == [
        (2, "optimizer.lr", 1, 3),
        (2, "clip_norm", None, 0.5),
        (2, "global_batch_size", 4, 2),
        (2, "scheduler.total_steps", 2, 6),
    ]
    assert "After step 2, optimizer.lr changes from 1 to 3. With the schedule, the rate is now 2." in printed(run)
    write_report([folder], Path("report.html"))
    page = Path("report.html").read_text()
    assert "settings changed" in page and "<td>2</td><td>optimizer.lr</td><td>1</td><td>3</td>" in page


@long
def test_the_same_holds_for_a_scheduler_of_torch(toy, train):
    folder = toy(Toy, "scheduler=torch.optim.lr_scheduler.PolynomialLR", "max_length.steps=2", slots=1).run_dir
    with pytest.raises(Refusal, match=r"Add scheduler\.total_steps=4,"):
        train(None, "max_length.steps=4", resume=folder, slots=1)
    run = train(None, "max_length.steps=4", "scheduler.total_steps=4", "optimizer.lr=3", resume=folder, slots=1)
    assert column(run, "lr") == pytest.approx([1, 0.5, 1.5, 0.75])


@long
def test_a_larger_batch_says_that_the_schedule_is_not_finished(toy, train):
    keys = ("scheduler=linear", "global_batch_size=2", "scheduler.total_steps=4", "max_length.steps=2")
    folder = toy(Toy, *keys, slots=1).run_dir
    run = train(None, "global_batch_size=4", "max_length.epochs=1", resume=folder, slots=1)
    assert column(run, "lr") == pytest.approx([1, 0.75, 0.5])
    assert "spans 4 steps, and the run has 3. To end both together, set scheduler.total_steps=3." in printed(run)


@long
def test_a_plateau_keeps_its_reductions(toy, train):
    keys = ("scheduler=plateau", "scheduler.patience=0", "scheduler.factor=0.5", "validate.every=1")
    folder = toy(Toy, "recipe.validation=[-1]", *keys, "max_length.steps=3", slots=1).run_dir
    run = train(None, "max_length.steps=5", "optimizer.lr=3", resume=folder, slots=1)
    assert column(run, "lr") == [1, 1, 0.5, 0.75, 0.375]


class Groups(Net):
    """Two phases. The last bias has a rate of its own."""

    def phases(self, model):
        last = [{"params": [model[3].weight]}, {"params": [model[3].bias], "lr": 0.02}]
        return [Phase("first", model[0], self.loss), Phase("last", last, self.loss)]


@long
@pytest.mark.parametrize(
    "settings",
    [
        {"shard_optimizer": True},
        {"shard_model": True},
        pytest.param({"slots": 1, "device": "simulated", "cuda_graphs": True}, marks=pytest.mark.simulated),
    ],
)
def test_new_numbers_give_what_they_give_in_plain_pytorch(train, settings):
    keys = ("shuffle=false", "recipe.size=128", "global_batch_size=8", "optimizer=adamw", "optimizer.lr=0.01")
    first = train(Groups, *keys, "max_length.steps=3", **settings)
    torch.manual_seed(0)
    model = Groups().build_model()
    optimizers = [
        torch.optim.AdamW(p.parameters() if isinstance(p, torch.nn.Module) else p, lr=0.01)
        for p in (phase.parameters for phase in Groups().phases(model))
    ]
    points, used = Points(128, 0.0), 0
    for step in range(9):
        size = 8 if step < 3 else 12
        x, y = map(torch.stack, zip(*(points[used + each] for each in range(size)), strict=True))
        used += size
        for optimizer in optimizers:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            if step >= 3:
                torch.nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], 0.1)
                optimizer.param_groups[0]["lr"] = 0.05
                for group in optimizer.param_groups:
                    group.update(betas=(0.5, 0.9), weight_decay=0.3)
            optimizer.step()
    new = ("optimizer.lr=0.05", "optimizer.betas=[0.5,0.9]", "optimizer.weight_decay=0.3", "clip_norm=0.1")
    new += ("global_batch_size=4", "aggregation_frequency=3", "max_length.steps=9")
    run = train(None, *new, resume=first.run_dir, **settings)
    assert distance(run.state_dict(), model.state_dict()) < 1e-4
    assert "1 of the 3 parameter groups keep their own value" in printed(run)


class Numbers(IterableDataset):
    def __len__(self):
        return 20

    def __iter__(self):
        return iter(map(float, range(20)))


class Streamed(Toy):
    def dataset(self, split):
        return Numbers() if split == "train" else None


@long
@pytest.mark.parametrize("recipe", [Toy, Streamed])
@pytest.mark.parametrize("drop_last", [False, True])
def test_no_example_is_lost_or_repeated(toy, train, recipe, drop_last):
    keys = (f"recipe.train={list(range(20))}", "global_batch_size=3", "max_length.steps=1")
    folder = toy(recipe, *keys, drop_last=drop_last, slots=1).run_dir
    train(None, "global_batch_size=1", "max_length.steps=3", resume=folder, slots=1)
    run = train(None, "global_batch_size=6", "max_length.epochs=2", resume=folder)
    rest = [[], []] if drop_last else [[18], [18.5]]
    assert column(run, "x") == pytest.approx([1, 3, 4, 7.5, 13.5, *rest[0], 2.5, 8.5, 14.5, *rest[1]])
    assert f'"total_steps": {len(column(run, "x"))},' in (folder / "events.jsonl").read_text()


@long
def test_an_epoch_ends_if_the_new_batch_does_not_fit(toy, train):
    keys = (f"recipe.train={list(range(8))}", "global_batch_size=2", "drop_last=true", "max_length.steps=3")
    folder = toy(Toy, *keys, slots=1).run_dir
    run = train(None, "global_batch_size=5", "max_length.epochs=2", resume=folder, slots=1)
    assert column(run, "x") == [0.5, 2.5, 4.5, 2] and column(run, "epoch") == [0, 0, 0, 1]


@long
def test_a_change_lasts_when_the_run_goes_back_to_the_checkpoint_before_it(toy, train):
    folder = toy(Toy, "max_length.steps=2", slots=1).run_dir
    train(None, "optimizer.lr=0.25", "max_length.steps=3", resume=folder, slots=1)
    shutil.rmtree(folder / "checkpoints" / "step-3")
    run = train(None, "max_length.steps=4", resume=folder, slots=1)
    assert column(run, "lr") == [1, 1, 0.25, 0.25] and changes(run) == [(2, "optimizer.lr", 1, 0.25)]
    with pytest.raises(Refusal, match="no step would be trained with it"):
        train(None, "optimizer.lr=2", resume=folder, slots=1)
    with pytest.raises(Refusal, match="does not get the run's length"):
        train(None, "scheduler.total_steps=9", "max_length.steps=5", resume=folder, slots=1)
    assert weight(train(None, "max_length.steps=5", resume=folder, slots=1)) == -2.75


class OwnOptimizer(Toy):
    def phases(self, model):
        return [Phase("main", model, self.loss, optimizer=lambda groups: torch.optim.SGD(groups, lr=1))]


@long
def test_a_number_that_the_recipe_sets_itself_is_refused(toy, train):
    folder = toy(OwnOptimizer, slots=1).run_dir
    with pytest.raises(Refusal, match="No parameter group gets it"):
        train(None, "optimizer.lr=2", "max_length.epochs=2", resume=folder, slots=1)


def test_only_numbers_of_the_optimizer_may_change():
    def resume(old, new):
        carry_over(Config(optimizer={"x": old}), Config(optimizer={"x": new}), pytest.fail)

    resume(1, 0.5), resume([None, 0.9], [None, 0.5])
    for old, new in [(False, True), ("a", "b"), (None, 1), ([1], [1, 2])]:
        with pytest.raises(Refusal, match="a different run"):
            resume(old, new)


def test_a_repeated_command_neither_undoes_a_change_nor_changes_a_sweeps_job():
    def resume(clip_norm):
        config = Config(clip_norm=clip_norm, resume="auto", run_dir="jobs/0")
        return carry_over(Config(clip_norm=2), config, pytest.fail)

    Path("jobs/0").mkdir(parents=True)
    add_event(Path("jobs/0"), "change", step=5, key="clip_norm", old=1, new=2)
    assert resume(3).clip_norm == 3
    with pytest.raises(Refusal, match="would undo that"):
        resume(1)
    Path("jobs/sweep.json").write_text("{}")
    with pytest.raises(Refusal, match="The sweep's job has clip_norm=2"):
        resume(3)


def stored(folder, seconds, *others, **settings):
    Path(folder, "checkpoints").mkdir(parents=True)
    config = compose(Request([f"{key}={value}" for key, value in settings.items()])).config
    Path(folder, "config.yaml").write_text(saved_form(config))
    os.utime(Path(folder, "config.yaml"), (seconds, seconds))
    for name in others:
        Path(folder, name).touch()


def test_resume_last_takes_the_newest_run():
    with pytest.raises(Refusal, match="There is no run under"):
        compose(Request(["resume=last"]))
    stored("outputs/a/new", 2, seed=2)
    stored("outputs/b/old", 1, seed=1)
    stored("outputs/smoke", 3, ".smoke.json")
    stored("outputs/sweep/0", 4, "../sweep.json")
    config = compose(Request(["resume=last"])).config
    assert (config.resume, config.seed) == (os.path.abspath("outputs/a/new"), 2)


@pytest.mark.parametrize(("micro", "batch", "expected"), [(32, 16, 8), (32, 128, 32), (24, 16, 16), (4, 16, 4)])
def test_the_micro_batch_follows_a_smaller_batch(micro, batch, expected):
    stored("run", 1, slots=2, micro_batch_size=micro, global_batch_size=64)
    assert compose(Request(["resume=run", f"global_batch_size={batch}"])).config.micro_batch_size == expected
