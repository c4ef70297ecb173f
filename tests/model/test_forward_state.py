"""Whatever a forward pass changes is state: it is saved, restored on a skip, and equal on all ranks."""

import pytest
import torch
from torch import nn

from launcher import Recipe
from launcher.api.progress import current_run
from launcher.model.state.search import ModelPlaces, Search
from tests.toys import INF, Toy, Weight, column, distance, printed, same_weights

long = pytest.mark.long
on_gpus = pytest.mark.gpus(2)


class Memory(Weight):
    """Keeps a ring of its inputs, counts, all inputs, its first input, and more outside the `state_dict`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(8))
        self.register_buffer("pointer", torch.tensor(0))
        self.register_buffer("usage", torch.zeros(4))
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("first", None)
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.calls = 0

    def forward(self, x):
        at = int(self.pointer)
        self.queue[at : at + len(x)] = x
        self.pointer.fill_((at + len(x)) % 8)
        self.usage += (x[:, None] % 4 == torch.arange(4, device=x.device)).sum(0)
        self.history = torch.cat([self.history, x])
        self.first = x[0].clone() if self.first is None else self.first
        self.total.data += x.sum()
        self.calls += 1
        return self.w * (x + self.total + self.calls)


class Remembering(Toy):
    def build_model(self):
        return Memory()

    def loss(self, model, batch):
        return model(batch).mean(), {"total": model.total.clone(), "calls": model.calls}


ONE_TO_EIGHT = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]
WITH_A_SKIP = [*ONE_TO_EIGHT[:4], 9.0, 9.0, 9.0, INF, *ONE_TO_EIGHT[4:]]
SIZES = ("global_batch_size=4", "micro_batch_size=2")


def values(run):
    return {name: value.tolist() for name, value in run.state_dict().items()}


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("slots=1", "slots=1"),
        ("slots=2", "slots=2"),
        pytest.param("slots=2 reproducible=true", "slots=2 reproducible=true", marks=long),
        pytest.param("exchange=ddp", "slots=3 shard_model=true", marks=long),
        pytest.param("device=cuda", "device=cuda cuda_graphs=true", marks=[long, on_gpus]),
        pytest.param("slots=1 reproducible=true", "slots=3 reproducible=true", marks=long),
        pytest.param("device=cuda reproducible=true", "device=cuda reproducible=true", marks=[long, on_gpus]),
    ],
)
def test_state_is_a_plain_loops_through_a_skip_a_validation_and_a_resume(toy, first, then):
    job = (Remembering(WITH_A_SKIP, [50.0, 60.0]), *SIZES, "validate.every=1", "run_dir=run")
    toy(*job, *first.split(), "max_length.steps=1")
    run = toy(*job, *then.split(), "max_length.steps=3", resume="auto")
    assert column(run, "skipped") == [False, True, False]
    assert values(run) == {
        "queue": ONE_TO_EIGHT,
        "pointer": 0,
        "usage": [2, 2, 2, 2],
        "history": ONE_TO_EIGHT,
        "first": 1,
        "w": -(1.5 + 3 + 1 + 3.5 + 10 + 2) / 2 - (5.5 + 21 + 3 + 7.5 + 36 + 4) / 2,
    }
    assert ("take turns" in printed(run)) == ("slots=1" not in then)


@long
def test_a_stored_run_that_began_with_the_state_of_rank_0_keeps_it(toy):
    class Stored(Remembering):
        def on_start(self, model):
            state = current_run().engine().strategy.state
            state.load_state_dict({key: v for key, v in state.state_dict().items() if key != "follows_one_process"})

    first = toy(Stored(WITH_A_SKIP), *SIZES, "max_length.steps=1")
    run = toy(Stored(WITH_A_SKIP), "max_length.steps=3", resume=first.run_dir)
    assert values(run)["queue"] == [1, 2, 5, 6, 0, 0, 0, 0] and values(run)["history"] == [1, 2, 5, 6]
    again = toy(Remembering([1.0, 2.0]), *SIZES, slots=1, init_from=run.run_dir)
    assert values(again)["history"] == [1, 2, 5, 6, 1, 2]


@long
def test_state_that_differs_beside_a_collective_is_refused(run):
    class Summing(Remembering):
        def loss(self, model, batch):
            torch.distributed.all_reduce(torch.ones(1))
            return super().loss(model, batch)

    error = str(run(Summing(ONE_TO_EIGHT), *SIZES, shuffle=False).error)
    assert "changes first, history, queue, usage, in another way on each slot" in error


@long
def test_a_rank_that_runs_out_of_memory_ends_its_turn(toy):
    class Short(Remembering):
        def loss(self, model, batch):
            if len(batch) > 1 and 7 in batch:
                raise torch.OutOfMemoryError("out of memory")
            return super().loss(model, batch)

    run = toy(Short(ONE_TO_EIGHT), global_batch_size=4, micro_batch_size="auto")
    assert values(run)["history"] == ONE_TO_EIGHT


@pytest.mark.parametrize(
    "options",
    ["slots=2", pytest.param("reproducible=true", marks=long), pytest.param("device=cuda", marks=[long, on_gpus])],
)
def test_a_buffer_that_changes_late_is_found_in_time(toy, options):
    class Late(Toy):
        def build_model(self):
            model = Weight()
            model.register_buffer("large", torch.zeros(()))
            return model

        def loss(self, model, batch):
            model.large += batch[batch > 4].sum()
            return model(batch).mean()

    assert values(toy(Late(ONE_TO_EIGHT), *SIZES, options))["large"] == 5 + 6 + 7 + 8


class Cache(Weight):
    """As a rotary embedding: a table that grows on the rank that needs it, with its length beside it."""

    def __init__(self):
        super().__init__()
        self.length, self.table, self.output = 0, None, 0.0

    def forward(self, x):
        if x.max() >= self.length:
            self.length = int(x.max()) + 1
            self.table = torch.arange(float(self.length))
        self.output = self.w * self.table[x.long()]
        return self.output


def test_a_cache_stays_whole_and_gets_no_note(toy):
    class Caching(Toy):
        def build_model(self):
            return Cache()

    run = toy(Caching([1.0, 5.0, 1.0, 1.0, 3.0, 9.0, 1.0, 8.0]), global_batch_size=2)
    assert values(run)["w"] == -14.5 and "forward pass changes" not in printed(run)


def changes(model, change):
    search = Search(ModelPlaces(model), {}, ())
    change(model)
    return search.changed()


def test_a_search_finds_state_and_nothing_else():
    def run(model):
        with torch.no_grad():
            model(torch.ones(2, 4))

    large = nn.Linear(300, 300)
    large.register_buffer("mask", torch.full((3,), torch.nan), persistent=False)
    large.register_buffer("graph", torch.eye(3).to_sparse())
    assert changes(large, lambda model: model.weight.data[7, 7].add_(1e-7)) == {"weight"}
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        assert changes(Weight([0.0] * 2**17).to(dtype), lambda model: model.w.data.fill_(2)) == {"w"}
    assert changes(nn.Sequential(Cache()), lambda model: model(torch.ones(1))) == {"0.length", "0.table"}
    assert changes(nn.utils.spectral_norm(nn.Linear(4, 4)), run) == {"weight_u", "weight_v"}
    assert changes(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.LSTM(4, 2)), run) == set()
    # A length whose cache cannot be sent to other ranks must stay with that cache.
    assert changes(Cache(), lambda model: vars(model).update(length=3, table=[torch.ones(3)])) == set()


TOKENS = torch.tensor([0, 1, 2, 3, 4, 0, 1, 5, 2, 2, 6, 3, 0, 4, 5, 1, 6, 6])


class Limited(Recipe):
    """Row 7 is used only by the validation, and row 8 only by a step that overflows."""

    def __init__(self, kind="module", skip=False):
        self.kind, self.skip = kind, skip

    def build_model(self):
        embedding = nn.Embedding(9, 4, max_norm=1.0 if self.kind == "module" else None)
        return nn.ModuleDict({"embedding": embedding, "head": nn.Linear(4, 1)})

    def dataset(self, split):
        return torch.cat([torch.full((6 * self.skip,), 8), TOKENS]) if split == "train" else torch.tensor([7])

    def loss(self, model, batch):
        if self.kind == "function":
            rows = nn.functional.embedding(batch, model["embedding"].weight, max_norm=1.0)
        else:
            rows = model["embedding"](batch)
        return (model["head"](rows) - 3).square().mean() * (INF if batch[0] == 8 else 1)


def plain_limited():
    torch.manual_seed(0)
    model = Limited().build_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in TOKENS.split(6):
        optimizer.zero_grad()
        Limited().loss(model, batch).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("kind", "overrides", "tolerance"),
    [
        ("module", "slots=2", 1e-5),
        ("function", "slots=2 amp.level=O2 shard_optimizer=true", 1e-2),
        pytest.param("module", "slots=1 amp.level=O2", 1e-2, marks=long),
        pytest.param("module", "slots=3 amp.level=O1 exchange=ddp", 1e-2, marks=long),
        pytest.param("module", "slots=2 amp.level=O3 amp.dynamic_loss_scaling=false", 2e-2, marks=long),
        pytest.param("module", "device=cuda amp.level=O2", 1e-2, marks=[long, on_gpus]),
    ],
)
def test_an_embedding_with_max_norm_trains_as_in_a_plain_loop(toy, kind, overrides, tolerance):
    job = ("optimizer.lr=0.1", "amp.init_scale=8", "global_batch_size=6", "micro_batch_size=2", "validate.every=1")
    run = toy(Limited(kind, skip=True), *job, *overrides.split())
    expected = plain_limited()
    assert (
        column(run, "skipped") == [True, False, False, False]
        and expected["embedding.weight"][7:].norm(dim=1).min() > 1.1
    )
    assert distance(run.state_dict(), expected) < tolerance
    assert ("take turns" in printed(run)) == (kind == "function")


@long
def test_an_embedding_with_max_norm_gives_the_same_bits_on_any_slots(toy):
    job = (Limited(), "optimizer.lr=0.1", "amp.level=O2", "amp.init_scale=8", "global_batch_size=6")
    one, three = (toy(*job, micro_batch_size=1, reproducible=True, slots=slots) for slots in (1, 3))
    assert same_weights(one, three)


@long
@pytest.mark.parametrize("reproducible", [False, True])
def test_a_large_frozen_weight_that_the_forward_pass_moves_is_restored_on_a_skip(toy, reproducible):
    class Teaching(Toy):
        def build_model(self):
            return nn.ModuleList([Weight(), Weight([0.0] * 70000).requires_grad_(False)])

        def loss(self, model, batch):
            model[1].w.data = model[1].w.data + batch.sum()
            return model[0](batch).mean()

    run = toy(Teaching([1.0, 1.0, 2.0, INF, 2.0, 4.0]), global_batch_size=2, reproducible=reproducible)
    assert run.state_dict()["1.w"].unique().tolist() == [2 + 6]
