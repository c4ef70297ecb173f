"""What a step asks of a GPU, and in which order: nothing may leave it idle."""

import copy
import functools
import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from launcher import Phase
from launcher.checkpoint.staging import Staging
from launcher.distributed.context import Context
from launcher.engine.metrics import as_vector
from launcher.parallel.norms import norms_by_parameter
from tests.toys import HUGE, Net, Toy, column, rank, same_weights, weight

pytestmark = pytest.mark.simulated

LAYERS = 6
JOB = ("device=simulated", "global_batch_size=4", "max_length.steps=4", "shuffle=false")


def calls():
    from launcher.simulated.calls import device_calls

    return device_calls()


class Deep(Net):
    """Notes how many collectives have started when each layer gets its gradient, here and under torch's DDP."""

    def build_model(self):
        model = nn.Sequential(*(nn.Linear(768, 768) for _ in range(LAYERS)))
        model.unused = nn.Identity()
        model.unused.w = nn.Parameter(torch.zeros(1))
        self.plain = copy.deepcopy(model[:LAYERS])
        return model

    def param_groups(self, model):
        return [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]

    def loss(self, model, batch):
        return model(batch[0].repeat(1, 128)).float().square().mean()

    def watch(self, model):
        self.started = []
        for layer in model[:LAYERS]:
            layer.weight.register_hook(lambda _: self.started.append(calls().collectives))

    def last_pass(self):
        return [count - self.started[-LAYERS] for count in self.started[-LAYERS:]]

    def on_start(self, model):
        self.watch(self.plain.cuda())
        plain = nn.parallel.DistributedDataParallel(self.plain, bucket_cap_mb=1)
        for _ in range(2):
            plain(torch.ones(2, 768, device="cuda")).sum().backward()
        self.under_ddp = self.last_pass()
        self.watch(model)

    def after_step(self, model, result):
        if rank() == 0:
            Path("started.json").write_text(json.dumps([self.last_pass(), self.under_ddp]))


@pytest.mark.parametrize(
    "overrides",
    [
        "amp.level=O1 aggregation_frequency=2",
        "amp.level=O2 amp.dtype=bf16 aggregation_frequency=2",
        "shard_optimizer=true",
        pytest.param("micro_batch_size=auto", marks=pytest.mark.long),
        pytest.param("compile=true", marks=pytest.mark.long),
        pytest.param("compile=true amp.level=O2 amp.dtype=bf16", marks=pytest.mark.long),
    ],
)
def test_buckets_start_as_early_as_under_torchs_ddp(train, overrides):
    train(Deep(), *JOB, "bucket_mb=1", *overrides.split())
    ours, under_ddp = json.loads(Path("started.json").read_text())
    assert ours == under_ddp == list(range(LAYERS))


class Many(Net):
    """`width` layers with BatchNorm. Its second step overflows. `syncs` are those since the start of the last step."""

    def build_model(self):
        blocks = (
            nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6, track_running_stats=self.norm)) for _ in range(self.width)
        )
        return nn.Sequential(*blocks, nn.Linear(6, 1))

    def dataset(self, split):
        return super().dataset(split) if split == "train" else None

    def loss(self, model, batch):
        self.calls += model.training
        before, self.syncs = getattr(self, "syncs", 0), calls().syncs
        loss = nn.functional.mse_loss(model(batch[0]), batch[1])
        return loss * (HUGE if self.calls == 4 and rank() == 1 else 1), {"syncs": self.syncs - before}


def counted(train, recipe, *overrides):
    run = train(recipe, *JOB[:2], "max_length.steps=7", "drop_last=true", "amp.init_scale=4", *overrides)
    return run, run.summary["device_calls"]


@pytest.mark.parametrize("overrides", ["amp.level=O1", "amp.level=O2 shard_optimizer=true"])
def test_a_step_waits_for_the_gpu_once_also_when_it_is_skipped(train, overrides):
    run, _ = counted(train, Many(width=10, norm=True), "amp.dtype=fp16", *overrides.split())
    assert column(run, "skipped") == [False] * 3 + [True] + [False] * 3 and column(run, "syncs")[2:] == [1] * 5
    assert run.metrics()[3]["overflow"]["ranks"] == [1] and "10.bias" in run.metrics()[3]["overflow"]["parameters"]


def test_sharding_and_buffers_add_a_few_calls_whatever_their_number(train):
    settings = ("amp.level=O1", "amp.dtype=fp16")
    whole, plain = counted(train, Many(width=20, norm=True), *settings)
    run, sharded = counted(train, Many(width=20, norm=True), *settings, "shard_optimizer=true")
    assert same_weights(run, whole)
    assert (plain["collectives"], sharded["collectives"]) == (3, 4)  # gradients, decision, buffers; and weights
    _, without = counted(train, Many(width=20), *settings)
    _, wider = counted(train, Many(width=30, norm=True), *settings)
    _, wider_without = counted(train, Many(width=30), *settings)
    # BatchNorm itself counts its batches. Rebuilding the statistics of all layers takes the other 25.
    assert plain["launches"] - without["launches"] - 20 == wider["launches"] - wider_without["launches"] - 30 <= 25


class Traced(Toy):
    """Writes rank 0's reads (r), passes (p), sums on the host (h) and waits for the GPU (w) in their order."""

    def __init__(self, stream=False):
        super().__init__([1.0] * 24)
        self.stream, self.syncs = stream, None

    def note(self, letter):
        if rank() == 0 and self.syncs is not None:
            before, self.syncs = self.syncs, calls().syncs
            with open("trace", "a") as file:
                file.write("w" * (self.syncs - before) + letter)

    def dataset(self, split):
        return Stream(self.data[split]) if self.stream and split == "train" else self.data[split]

    def collate(self, examples):
        self.note("r")
        return super().collate(examples)

    def loss(self, model, batch):
        if self.syncs is None:
            self.syncs, original = calls().syncs, Context.sum
            Context.sum = lambda context, values: self.note("h") or original(context, values)
        self.note("p")
        return super().loss(model, batch)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


class Hooked(Traced):
    def before_step(self, model):
        pass


class UsesTheModel(Traced):
    def build_model(self):
        self.model = super().build_model()
        return self.model

    def collate(self, examples):
        if hasattr(self, "model"):
            self.model(1.0)
        return super().collate(examples)


@pytest.mark.parametrize(
    ("recipe", "overrides", "step"),
    [
        (Traced(), "", "prhwp"),
        (Traced(stream=True), "", "prhwp"),
        (Traced(), "aggregation_frequency=2 global_batch_size=2", "pprhrhwpp"),
        (Hooked(), "", "pwrhp"),
        (UsesTheModel(), "", "pwrhp"),
        pytest.param(Traced(), "loader.read_ahead=false", "pwrhp", marks=pytest.mark.long),
    ],
)
def test_the_next_batch_is_read_before_the_wait_unless_that_could_change_it(toy, recipe, overrides, step):
    run = toy(recipe, *JOB[:2], *overrides.split())
    assert step in Path("trace").read_text() and weight(run) == -6


@pytest.mark.parametrize("length", ["epochs=2", "batches=7"])
@pytest.mark.long
def test_reading_ahead_changes_neither_the_run_nor_its_resume(train, length):
    recipe = Net(size=20, noise=0.1, dropout=0.2)
    job = (*JOB[:2], "aggregation_frequency=2", "checkpoint.every=1", f"max_length.{length}")
    plain = train(recipe, *job, "loader.read_ahead=false")
    recipe.fault, recipe.at_call, recipe.once = "SIGKILL", 6, "once"
    killed = train(recipe, *job, max_restarts=1)
    assert killed.summary["restarts"] == 1 and same_weights(killed, plain) and killed.metrics() == plain.metrics()


def test_a_checkpoint_is_staged_in_pinned_memory_with_one_wait():
    tensors = {str(number): torch.full((3,), number, device="cuda") for number in range(5)}
    staging, before = Staging(), calls().syncs
    copies = staging.copy(tensors)
    assert calls().syncs == before + 1 and all(each.is_pinned() for each in copies.values())
    assert [each.tolist() for each in copies.values()] == [[number] * 3 for number in range(5)]
    assert staging.copy({"larger": torch.ones(2**20, device="cuda")})["larger"].is_pinned()
    assert not copies["0"].is_pinned() and not Staging().copy({"host": torch.ones(1)})["host"].is_pinned()


class Wide(Net):
    def build_model(self):
        return nn.Sequential(nn.Linear(6, 2**17, bias=False), nn.AdaptiveAvgPool1d(1))

    def loss(self, model, batch):
        return super().loss(model, batch), {"copies": torch.cuda.max_memory_allocated() / model[0].weight.nbytes}


@pytest.mark.long
def test_an_ordered_sum_needs_the_same_memory_and_gives_the_same_bits_on_more_slots(train):
    job = ("device=simulated", "reproducible=true", "global_batch_size=7", "micro_batch_size=1", "max_length.steps=3")
    two, seven = (train(Wide(), *job, "optimizer=sgd", "optimizer.lr=0.1", slots=slots) for slots in (2, 7))
    assert same_weights(two, seven) and column(seven, "copies")[-1] < column(two, "copies")[-1] + 0.1 < 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.complex64])
@pytest.mark.gpus(1)
def test_small_gradients_of_one_shape_get_their_norms_together(dtype):
    shapes = [(4,), (1, 2, 1, 2), (), (0,), (10_000,)] * 8 + [(9,)]
    gradients = {2 * n: torch.full(shape, 1000.0 * n, dtype=dtype, device="cuda") for n, shape in enumerate(shapes)}
    gradients[2] = gradients[2].contiguous(memory_format=torch.channels_last)
    gradients[10][3] = math.inf
    device = torch.device("cuda")
    found = norms_by_parameter(gradients, device)
    expected = {2 * n: 1000 * n * math.prod(shape) ** 0.5 for n, shape in enumerate(shapes)} | {10: math.inf}
    assert dict(zip(found.indices, as_vector(found.values, device).tolist(), strict=True)) == pytest.approx(
        expected, 1e-3
    )
    assert [len(each) for each in found.values if each.dim()] == [8, 8]


class Watched(Net):
    """`how` looks at the gradient's norm in the optimizer's step. The norm after the step is noted too."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def phases(self, model):
        def build(groups):
            optimizer = torch.optim.Adam(groups, lr=0.1, eps=1.0, fused=self.how != "not fused")
            if self.how == "hook":
                optimizer.register_step_pre_hook(lambda *_: note("before"))
            if self.how == "wrapper":
                step = optimizer.step
                optimizer.step = functools.wraps(step)(lambda: (note("before"), step()))
            optimizer.register_step_post_hook(
                lambda *_: note("kernel" if hasattr(optimizer, "grad_scale") else "after")
            )
            return optimizer

        def note(when):
            with open(f"{self.how}.txt", "a") as file:
                print(when, nn.utils.get_total_norm([p.grad for p in model.parameters()]).item(), file=file)

        return [Phase("main", model, self.loss, optimizer=build)]


def test_fused_adam_unscales_and_clips_unless_something_else_reads_the_gradients(train):
    job = (*JOB, "slots=1", "amp=fp16", "amp.init_scale=64", "clip_norm=0.01", "aggregation_frequency=3")
    seen = {"not fused": ["after"], "plain": ["kernel"], "hook": ["before", "after"], "wrapper": ["before", "after"]}
    runs = {how: train(Watched(how), *job) for how in seen}
    for how, run in runs.items():
        places, norms = zip(*map(str.split, Path(f"{how}.txt").read_text().splitlines()), strict=True)
        assert [*places] == seen[how] * 4 and [*map(float, norms)] == pytest.approx([0.01] * len(norms), 1e-5)
        torch.testing.assert_close(run.state_dict(), runs["not fused"].state_dict(), rtol=0, atol=1e-6)
