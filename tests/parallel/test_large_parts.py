"""Large buffers and sparse tables, of which a step touches only what it must."""

import pytest
import torch
from torch import nn

from launcher.distributed.context import Context
from launcher.model.places import Place
from launcher.model.state.buffers import BufferCopies
from launcher.parallel.replicated import shard_gather
from launcher.torch_private import TorchDispatchMode, tree_leaves
from tests.toys import INF, Net, Toy, column, distance, rank, same_weights

ROWS = 50_000


class LargeOps(TorchDispatchMode):
    """Counts the ops that give a dense tensor with at least `ROWS` elements, other than views and updates of rows."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and "index_copy" not in str(op):
            tensors = [each for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)]
            outputs = tree_leaves(args[0] if result is None else result)
            is_large = any(isinstance(each, torch.Tensor) and each.numel() >= ROWS for each in outputs)
            self.count += is_large and not any(each.is_sparse for each in tensors)
        return result


class Counting:
    """Gives each step a metric with the large ops of the step before it."""

    mode = None

    def large_ops(self):
        self.mode = self.mode or LargeOps().__enter__()
        count, self.mode.count = self.mode.count, 0
        return {"large_ops": count}


class Table(Counting, Toy):
    """Its buffer is constant, except that rank `writer` adds 1 through `.data` for an example of 7."""

    def __init__(self, train, writer=0):
        super().__init__(train)
        self.writer = writer

    def build_model(self):
        model = super().build_model()
        model.register_buffer("table", torch.zeros(ROWS))
        return model

    def loss(self, model, batch):
        metrics = self.large_ops() | {"seen": model.table[0].item()}
        if batch[0] == 7 and rank() == self.writer:
            model.table.data += 1
        return model(batch).mean(), metrics


@pytest.mark.parametrize("overrides", ["slots=2", "slots=2 reproducible=true"])
def test_a_constant_buffer_is_not_copied(toy, overrides):
    run = toy(Table([1.0] * 14), *overrides.split(), global_batch_size=2)
    assert column(run, "large_ops")[2:] == [0] * 5


@pytest.mark.parametrize(
    ("writer", "other", "seen"), [(0, 7.0, [0.5, 1, 1]), (1, 7.0, [0, 1, 1]), (0, INF, [0.5, 0, 0])]
)
def test_a_rare_write_reaches_all_later_micro_batches_and_is_undone_by_a_skip(toy, writer, other, seen):
    run = toy(Table([1.0] * 6 + [7.0, other] + [1.0] * 4, writer), global_batch_size=2)
    assert column(run, "seen") == [0, 0, 0, *seen] and column(run, "skipped")[3] == (other == INF)


@pytest.mark.parametrize("from_numpy", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.table.data.mul_(2),
        lambda model: model.table[3:5].zero_(),
        lambda model: model.table.numpy().fill(3),
        lambda model: setattr(model, "table", torch.zeros(ROWS)),
        lambda model: setattr(model.table, "data", torch.zeros(ROWS)),
        lambda model: setattr(model, "table", model.table[:-1]),
        lambda model: setattr(model, "table", None),
    ],
)
def test_each_kind_of_write_is_seen(change, from_numpy):
    model, table = nn.Module(), torch.ones(ROWS)
    model.register_buffer("table", torch.from_numpy(table.numpy()) if from_numpy else table)
    copies = BufferCopies({"table": Place(model, "table")}, (), Context(torch.device("cpu")))
    copies.save(())
    copies.end_step()
    start = copies.save(())
    assert copies.perhaps_changed(values=True) == (["table"] if from_numpy else [])
    change(model)
    assert copies.perhaps_changed(values=True) == ["table"] and start["table"].tolist() == [1] * ROWS


class Lookup(Counting, Toy):
    """Rows repeat within and between micro-batches. The example 0 makes the step overflow."""

    def __init__(self, counts=False, overflows=False):
        super().__init__([0 if overflows and number == 12 else 1 + number * 7 % 11 for number in range(35)])
        self.counts = counts

    def build_model(self):
        torch.manual_seed(0)
        return nn.ModuleDict(
            {
                "table": nn.Embedding(ROWS, 3, sparse=True),
                "head": nn.Linear(3, 1),
                "unused": nn.Embedding(3, 3, sparse=True),
            }
        )

    def loss(self, model, batch):
        loss = (model.head(model.table(batch.long() * 1000))[:, 0].float().square() / batch).mean()
        return loss, self.large_ops() if self.counts else {}


def plain_weights(recipe, make_optimizer, batch_size):
    model = recipe.build_model()
    optimizer = make_optimizer(model.parameters())
    for batch in torch.tensor(recipe.data["train"]).split(batch_size):
        optimizer.zero_grad()
        if batch.all():
            recipe.loss(model, batch)[0].backward()
            norm = torch.cat([p.grad.to_dense().flatten() for p in model.parameters() if p.grad is not None]).norm()
            for parameter in (p for p in model.parameters() if p.grad is not None):
                parameter.grad *= min(1, 0.5 / norm)
            optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("optimizer", "overrides", "tolerance"),
    [
        ("SGD", "slots=1", 1e-5),
        ("SGD", "slots=3", 1e-5),
        ("Adagrad", "slots=2 amp.level=O2 amp.dtype=fp16 amp.init_scale=16", 5e-3),
        pytest.param(
            "SGD", "device=cuda amp.level=O1 amp.dtype=fp16 amp.init_scale=16", 5e-3, marks=pytest.mark.gpus(2)
        ),
    ],
)
def test_a_sparse_table_trains_as_in_plain_pytorch(toy, optimizer, overrides, tolerance):
    settings = (f"optimizer=torch.optim.{optimizer}", "optimizer.lr=0.1", "clip_norm=0.5", "aggregation_frequency=2")
    run = toy(Lookup(overflows=True), *settings, *overrides.split(), global_batch_size=4, micro_batch_size=2)
    plain = plain_weights(Lookup(overflows=True), lambda p: getattr(torch.optim, optimizer)(p, lr=0.1), 8)
    assert distance(run.state_dict(), plain) < tolerance and column(run, "skipped") == [False, True] + [False] * 3
    assert "table.weight" in run.metrics()[1]["overflow"]["parameters"]


@pytest.mark.parametrize("overrides", ["slots=1", "slots=2 amp.level=O2 amp.dtype=bf16"])
def test_a_step_does_not_touch_the_whole_table(toy, overrides):
    run = toy(Lookup(counts=True), "optimizer.lr=0.1", *overrides.split(), global_batch_size=6)
    assert column(run, "large_ops")[2:] == [0] * 4


@pytest.mark.long
def test_a_sparse_table_is_reproducible_through_a_resume_on_other_slots(toy, train):
    job = ("optimizer.lr=0.1", "reproducible=true", "global_batch_size=8", "micro_batch_size=2")
    first = toy(Lookup(), *job, "max_length.steps=2", slots=3)
    resumed = train(None, "max_length.steps=4", resume=first.run_dir, slots=2)
    assert same_weights(resumed, toy(Lookup(), *job, "max_length.steps=4", slots=1))


class SmallRounds(Net):
    def build_model(self):
        vars(shard_gather)["_BUFFER_BYTES"] = 3 * 208
        model = super().build_model()
        model.wide = nn.Identity()
        model.wide.w = nn.Parameter(torch.ones(77, dtype=torch.float64))
        return model

    def loss(self, model, batch):
        return super().loss(model, batch) * model.wide.w.mean()


@pytest.mark.long
def test_shards_of_several_dtypes_are_gathered_in_rounds(train):
    job = ("exchange=ddp", "slots=3", "global_batch_size=12")
    assert same_weights(*(train(SmallRounds(width=37), *job, shard_optimizer=each) for each in (True, False)))
