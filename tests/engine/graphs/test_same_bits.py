"""Jobs that graphs suit: nearly all passes are replayed, and the run has the bits of the run without them."""

import functools

import pytest
import torch
from torch import nn

from launcher import Phase
from tests.engine.graphs.recipes import Regression, passes
from tests.toys import column, printed, same_weights

pytestmark = pytest.mark.gpus(1)
long = pytest.mark.long
three = pytest.mark.gpus(3)


class Overflowing(Regression):
    """Example 43, which is in step 6, makes the gradient overflow."""

    def dataset(self, split):
        data = super().dataset(split)
        data.tensors[1][43:44] = 3e4
        return data


@pytest.mark.parametrize(
    "options",
    [
        "slots=1 amp.level=O1 optimizer=adamw clip_norm=0.5 ema.decay=0.9",
        "slots=1 amp.level=O2 optimizer=sgd optimizer.momentum=0.9 micro_batch_size=4 scheduler=cosine",
        pytest.param("slots=3 amp.level=O1 optimizer=adam micro_batch_size=2 bucket_mb=0.0001", marks=three),
        pytest.param("slots=1 amp.level=O1 micro_batch_size=2 optimizer=adadelta validate.every=4", marks=long),
        pytest.param("slots=1 amp.level=O1 reproducible=true micro_batch_size=2 optimizer=adamw", marks=long),
        pytest.param("slots=3 amp.level=O2 micro_batch_size=2 bucket_mb=0.0001", marks=[three, long]),
        pytest.param("slots=3 amp.level=O1 micro_batch_size=2 reproducible=true", marks=[three, long]),
        pytest.param("slots=3 amp.level=O1 micro_batch_size=2 gradient_compression=bf16", marks=[three, long]),
        pytest.param("slots=3 amp.level=O1 micro_batch_size=2 shard_optimizer=true", marks=[three, long]),
    ],
)
def test_with_dropout_batchnorm_a_skipped_step_and_short_batches(both_ways, options):
    run = both_ways(Overflowing(), *options.split(), "amp.init_scale=64", "shuffle=false", "max_length.steps=18")
    assert [step for step, skipped in enumerate(column(run, "skipped"), 1) if skipped] == [6]
    replayed, eager = passes(run)
    assert eager <= 6 and replayed >= 16 and run.summary["cuda_graphs"]["reason"] is None


@pytest.mark.parametrize("slots", [1, pytest.param(3, marks=[three, long])])
def test_with_aggregation_and_a_resume(on_gpus, slots):
    options = (Regression(), "optimizer=adamw", "aggregation_frequency=3", "micro_batch_size=2", "amp=bf16")
    whole = on_gpus(*options, slots=slots)
    first = on_gpus(*options, "max_length.steps=4", "scheduler.total_steps=10", slots=slots, cuda_graphs=True)
    resumed = on_gpus(Regression(), resume=first.run_dir, slots=slots)
    assert same_weights(resumed, whole) and column(resumed, "loss") == column(whole, "loss")
    assert passes(resumed)[0] > 4 * passes(resumed)[1]


class Sequences(Regression):
    """Micro-batches of three lengths. The shortest ones leave a layer unused."""

    def build_model(self):
        return nn.ModuleDict({"rnn": nn.LSTM(1, 4, batch_first=True), "long": nn.Linear(4, 4), "out": nn.Linear(4, 1)})

    def dataset(self, split):
        return [torch.randn(2 + index // 2 % 3, 1) for index in range(200)] if split == "train" else None

    def collate(self, examples):
        return {"x": torch.stack(examples), "unit": "metres"}

    def loss(self, model, batch):
        x = batch.pop("x").mul_(2)
        hidden = model["rnn"](x)[0][:, -1]
        return (model["out"](model["long"](hidden) if x.shape[1] > 2 else hidden) - x.sum(1)).square().mean()


@pytest.mark.parametrize(
    "options",
    [
        "global_batch_size=2",
        "global_batch_size=4",
        pytest.param("global_batch_size=4 slots=3 bucket_mb=0.0001", marks=[three, long]),
        pytest.param("global_batch_size=8 slots=3", marks=[three, long]),
    ],
)
def test_with_varying_shapes(both_ways, options):
    run = both_ways(
        Sequences(), *options.split(), "micro_batch_size=2", "shuffle=false", "optimizer=adamw", "max_length.steps=20"
    )
    assert passes(run)[1] <= 6  # those of the first steps, until each length has been watched


@functools.lru_cache(maxsize=1)
def positions(length):
    return torch.arange(length, device="cuda")[:, None] / length


class WithCache(Sequences):
    """Each length frees the tensor of the one before, where the watch cannot see it."""

    def loss(self, model, batch):
        return super().loss(model, {"x": batch["x"] + positions(batch["x"].shape[1])})


def test_with_a_cache_that_frees_what_a_graph_reads(both_ways):
    assert passes(both_ways(WithCache(), "global_batch_size=2", "shuffle=false")) == (7, 3)


class TwoPhases(Regression):
    def build_model(self):
        return nn.ModuleDict({"maker": super().build_model(), "judge": nn.Linear(1, 1)})

    def phases(self, model):
        def judging(model, batch):
            return model["judge"](model["maker"](batch[0]).detach() + torch.randn_like(batch[1])).square().mean()

        def making(model, batch):
            return (model["judge"](model["maker"](batch[0])) - batch[1]).square().mean()

        return [Phase("judge", model["judge"], judging), Phase("maker", model["maker"], making, every=2)]

    def dataset(self, split):
        return super().dataset(split) if split == "train" else None


@pytest.mark.parametrize("slots", [1, pytest.param(3, marks=[three, long])])
def test_with_two_phases(both_ways, slots):
    run = both_ways(TwoPhases(120), "optimizer=adam", "global_batch_size=6", "max_length.steps=16", slots=slots)
    assert passes(run) == (22, 2)


class Stateful(nn.Linear):
    """Its pass changes a small buffer, a large one, and a frozen parameter, all in place."""

    def __init__(self):
        super().__init__(6, 1)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("queue", torch.zeros(1 << 15))
        self.teacher = nn.Parameter(self.weight.detach().clone(), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.queue.copy_(self.queue.roll(1))[:1] = x.mean().detach()
            self.teacher.data.lerp_(self.weight.detach(), 0.5)
        return super().forward(x) * self.calls.sqrt() + self.queue.sum() + self.teacher.sum()


class WithState(Overflowing):
    def build_model(self):
        self.seen = torch.zeros((), device="cuda")
        return Stateful()

    def factor(self, model, x):
        return 1 + 0.01 * self.seen.add_(1)


def test_state_that_a_pass_changes_in_place_is_changed_once(both_ways):
    run = both_ways(WithState(), "amp.level=O1", "amp.init_scale=64", "shuffle=false", "optimizer.lr=0.01")
    assert run.summary["skipped"] == 1 and run.state_dict()["calls"] == 9 and passes(run)[0] >= 8


class WithTeacher(Regression):
    """Its pass updates a frozen weight with one of CUDA's kernels for lists of tensors."""

    def build_model(self):
        model = super().build_model()
        model[0].teacher = nn.Parameter(torch.zeros(16, 6), requires_grad=False)
        return model

    def count(self, batch):
        return len(batch[0])

    def factor(self, model, x):
        if model.training:
            torch._foreach_lerp_([model[0].teacher.data], [model[0].weight.data], 0.1)
        return 1 + model[0].teacher.square().sum()


@long
def test_a_teacher_is_updated_once_in_a_step(both_ways):
    assert passes(both_ways(WithTeacher())) == (9, 1)


class Annealed(Regression):
    """The way out that the notes name."""

    def build_model(self):
        model = super().build_model()
        model.register_buffer("share", torch.ones(()))
        return model

    def before_step(self, model):
        model.share.fill_(1 / self.progress.step)
        self.progress.optimizers["main"].param_groups[0]["weight_decay"] = 0.1 * (self.progress.step > 7)

    def after_step(self, model, result):
        self.progress.log("gradient", model[0].weight.grad.norm().item())
        model.zero_grad()

    def factor(self, model, x):
        return model.share


def test_hooks_that_change_tensors_in_place_keep_the_graph(both_ways):
    assert passes(both_ways(Annealed(), "optimizer=adamw")) == (9, 1)


class Blocks(Regression):
    def build_model(self):
        blocks = (nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3), nn.LayerNorm(6)) for _ in range(3))
        return nn.Sequential(nn.Sequential(*blocks), nn.Linear(6, 1))


@pytest.mark.parametrize(
    "options",
    [
        "activation_checkpointing=true",
        pytest.param("compile=true amp=bf16", marks=long),
        pytest.param("compile=true slots=3 micro_batch_size=2", marks=[long, three]),
        pytest.param("optimizer._target_=torch.optim.LBFGS +optimizer.max_iter=2", marks=long),
    ],
)
def test_with_other_switches(both_ways, options):
    replayed, eager = passes(both_ways(Blocks(), *options.split()))
    assert replayed >= 7 and eager <= 3


class Padded(Regression):
    def __init__(self, family):
        self.family = family

    def build_model(self):
        import transformers

        sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        if self.family == "bert":
            return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, intermediate_size=32))
        config = transformers.LlamaConfig(**sizes, intermediate_size=32, attention_dropout=0.1)
        return transformers.LlamaForCausalLM(config)

    def dataset(self, split):
        # Some micro-batches have no padding.
        masks = (torch.arange(8) < torch.randint(7, 10, (120, 1))).long()
        tokens = torch.randint(1, 50, masks.shape) * masks
        rows = zip(tokens, masks, tokens.where(masks > 0, -100), strict=True)
        return [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in rows]

    def loss(self, model, batch):
        return model(**batch).loss


@pytest.mark.parametrize("slots", [1, pytest.param(3, marks=three)])
@pytest.mark.parametrize("family", ["bert", "llama"])
@long
def test_unmodified_transformers_with_padding(both_ways, family, slots):
    pytest.importorskip("transformers")
    run = both_ways(Padded(family), "amp.level=O1", "optimizer=adamw", "micro_batch_size=2", slots=slots)
    assert passes(run)[0] >= 2 * passes(run)[1] and "without CUDA graphs" not in printed(run)


def test_on_the_cpu_it_does_nothing(train):
    run = train(Regression(), "max_length.steps=2", slots=1, cuda_graphs=True)
    assert passes(run) == (0, 2) and "graphs" not in printed(run)
