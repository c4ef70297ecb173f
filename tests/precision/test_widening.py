"""A model that comes in 16 bits is trained in fp32."""

from contextlib import closing

import pytest
import torch
from torch import nn

import launcher
from launcher import AMPConfig, TrainingError
from launcher.config.upgrade import upgrade_config
from launcher.precision.widening import widen_model, widen_with_optimizers
from tests.toys import Toy, column, printed

bf16, single = torch.bfloat16, torch.float32
STEP = 2.0**-12  # 1 - STEP is 1 in bf16 and in fp16


class Adapted(nn.Module):
    """A frozen layer with an adapter."""

    def __init__(self, dtype):
        super().__init__()
        self.base = nn.Linear(32, 32, dtype=dtype).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(32, 1, bias=False), nn.Linear(1, 32, bias=False))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


class Model(nn.Module):
    """`used` and `later` start at 1, and their gradient is the mean of `x`."""

    def __init__(self, dtype):
        super().__init__()
        self.embedding = nn.Embedding(4, 32, dtype=dtype).requires_grad_(False)
        self.blocks = nn.Sequential(Adapted(dtype), Adapted(dtype))
        self.norm = nn.BatchNorm1d(32, dtype=dtype).requires_grad_(False)
        self.head = nn.Linear(32, 4, bias=False, dtype=dtype)
        self.head.weight = self.embedding.weight
        self.used = nn.Parameter(torch.ones(2, dtype=dtype))
        self.later = nn.Parameter(torch.ones(2, dtype=dtype), requires_grad=False)

    def forward(self, x):
        rest = self.head(self.norm(self.blocks(self.embedding(torch.arange(4, device=x.device)))))
        return (self.used[0] + self.later[0]) * x + 0 * rest.mean()


class Pretrained(Toy):
    def __init__(self, dtype="bfloat16", meta=False):
        super().__init__([STEP] * 8, [1.0] * 2)
        self.dtype, self.meta = getattr(torch, dtype), meta

    def build_model(self):
        with torch.device("meta" if self.meta else "cpu"):
            return Model(self.dtype)

    def param_groups(self, model):
        return [{"params": [p for name, p in model.named_parameters() if p.requires_grad or name == "later"]}]

    def loss(self, model, batch):
        return model(batch).mean(), {"base_bytes": model.blocks[0].base.weight.element_size()}

    def before_step(self, model):
        model.later.requires_grad_(self.progress.step >= 3)


def moved(run):
    state = run.state_dict()
    return [(1 - state[name][0].item()) / STEP for name in ("used", "later")]


long = pytest.mark.long


@pytest.mark.parametrize(
    ("dtype", "overrides", "base_bytes"),
    [
        ("bfloat16", "amp=none", 4),
        ("bfloat16", "amp=bf16", 2),
        pytest.param("float16", "amp=fp16_static amp.init_scale=1", 2, marks=long),
        pytest.param("bfloat16", "amp=fp16_static amp.init_scale=1", 2, marks=long),
        pytest.param("bfloat16", "amp=bf16 amp.level=O2", 2, marks=long),
        pytest.param("bfloat16", "amp=none shard_model=true", 4, marks=long),
        pytest.param("bfloat16", "amp=bf16 shard_model=true activation_checkpointing=true", 2, marks=long),
        pytest.param("bfloat16", "amp=bf16 amp.level=O2 shard_model=true", 2, marks=long),
        pytest.param("bfloat16", "amp=bf16 device=cuda cuda_graphs=true", 2, marks=[long, pytest.mark.gpus(2)]),
    ],
)
def test_small_updates_last_also_in_a_weight_that_is_unfrozen_later(toy, dtype, overrides, base_bytes):
    run = toy(Pretrained(dtype), *overrides.split(), global_batch_size=2)
    assert moved(run) == [4, 2]
    assert set(column(run, "base_bytes")) == {base_bytes}
    assert ("converted to fp32" in printed(run)) == (base_bytes == 4)


@long
@pytest.mark.parametrize("overrides", ["amp=bf16", "amp=bf16 amp.level=O2 shard_model=true"])
def test_init_from_does_not_round_the_weights_of_a_model_on_the_meta_device(toy, overrides):
    first = toy(Pretrained(), "amp=bf16", global_batch_size=2)
    assert moved(toy(Pretrained(meta=True), *overrides.split(), global_batch_size=2, init_from=first.run_dir)) == [8, 4]


@long
def test_a_run_that_began_in_16_bits_goes_on_so_until_it_is_told_otherwise(toy, train):
    class Plain(Toy):
        def build_model(self):
            return super().build_model().bfloat16()

    recipe = Plain([STEP] * 8, start=1.0)
    first = toy(recipe, "amp.widen_weights=false", "optimizer.momentum=1e-30", global_batch_size=2)
    assert train(recipe, "max_length.epochs=2", resume=first.run_dir).state_dict()["w"] == 1
    widened = train(recipe, "max_length.epochs=3", "amp.widen_weights=true", resume=first.run_dir)
    assert widened.state_dict()["w"] == 1 - 4 * STEP


def test_a_config_of_an_earlier_release_keeps_what_that_release_did():
    earlier = upgrade_config({"amp": {"level": "O2"}})
    assert earlier["keep_eval_mode"] and earlier["amp"]["round_inputs"] and not earlier["amp"]["widen_weights"]
    assert "widen_weights" not in upgrade_config({"amp": {}, "keep_eval_mode": False})["amp"]


def dtypes(model):
    return {name: tensor.dtype for name, tensor in model.state_dict().items() if tensor.is_floating_point()}


def test_only_the_frozen_layers_of_a_mostly_frozen_model_stay():
    model = Model(bf16)
    widen_model(model, AMPConfig(dtype="bf16", keep_fp32=["blocks.1"]), lambda: {id(model.later)})
    stayed = {name for name, dtype in dtypes(model).items() if dtype is bf16}
    assert stayed == {"embedding.weight", "head.weight", "blocks.0.base.weight", "blocks.0.base.bias"}
    assert model.head.weight is model.embedding.weight

    student, teacher = nn.Linear(2, 2, dtype=bf16), nn.Linear(2, 2, dtype=bf16).requires_grad_(False)
    widen_model(both := nn.Sequential(student, teacher), AMPConfig.bf16(), set)
    assert set(dtypes(both).values()) == {single}


def test_the_scales_of_quantized_weights_stay():
    layer = nn.Linear(2, 2, dtype=bf16)
    layer.register_buffer("packed", torch.zeros(2, 2, dtype=torch.int8))
    layer.register_buffer("scales", torch.ones(2, dtype=bf16))
    widen_model(layer, AMPConfig(), set)
    assert dtypes(layer) == {"weight": single, "bias": single, "scales": bf16}


@pytest.mark.parametrize("level", ["O0", "O1"])
@pytest.mark.parametrize("given", [bf16, single])
def test_the_model_still_takes_16_bit_inputs_also_in_a_hook(precise, level, given):
    model, x = nn.Sequential(Adapted(bf16), nn.Linear(32, 1)).bfloat16(), torch.randn(3, 32).bfloat16()
    expected = model(x).float()
    widen_model(model, AMPConfig(level=level, dtype="bf16"), set)
    with precise(model, level=level, dtype="bf16").forward():
        inside = model(x.to(given))
    for output in (inside, model(x.to(given))):
        assert output.dtype is single and torch.allclose(output, expected, atol=0.02)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_hook_can_call_a_model_that_uses_frozen_weights_outside_their_layer(precise, level):
    model, x = nn.TransformerEncoderLayer(16, 2, 16, 0.0, dtype=bf16).requires_grad_(False), torch.randn(3, 2, 16)
    model.norm1.requires_grad_(True)
    expected = model(x.bfloat16()).float()
    widen_model(model, AMPConfig(level=level, dtype="bf16"), set)
    precision = precise(model, level=level, dtype="bf16")
    before_the_first_pass = model(x)
    with precision.forward():
        inside = model(x)
    assert torch.equal(model(x), inside) and model.self_attn.in_proj_weight.dtype is bf16
    assert torch.allclose(before_the_first_pass, expected, atol=0.05)


def test_a_cast_that_no_longer_fits_is_explained(precise):
    model = nn.Linear(2, 2, dtype=bf16)
    widen_model(model, AMPConfig(), set)
    with pytest.raises(TrainingError, match=r"(?s)ones.*Remove your own cast"), precise(model).forward():
        torch.ones(2, 2, dtype=bf16) @ model.weight


def test_init_from_says_whether_it_takes_the_moving_average(toy):
    first = toy(Toy(), "ema.decay=0.5", global_batch_size=8, slots=1)
    checkpoint = next((first.run_dir / "checkpoints").glob("step-*"))
    of_run, of_checkpoint = (toy(Toy(), global_batch_size=8, slots=1, init_from=p) for p in (first.run_dir, checkpoint))
    assert "from the moving average (EMA)" in printed(of_run) and f"init_from={checkpoint}." in printed(of_run)
    assert "from the trained weights" in printed(of_checkpoint)
    assert column(of_checkpoint, "loss") == [-1] != column(of_run, "loss")


@pytest.mark.parametrize("amp", [AMPConfig(), AMPConfig.bf16(), AMPConfig(level="O2", dtype="bf16")])
def test_a_trainer_keeps_small_updates_also_of_a_weight_that_is_added_later(amp, one_thread):
    model = Model(bf16)
    optimizer = torch.optim.SGD([model.used], lr=1)
    with launcher.join("cpu") as team, closing(launcher.Trainer(model, optimizer, team, amp=amp)) as trainer:
        for number, step in enumerate(launcher.Loader(torch.full((8,), STEP), team, global_batch_size=2)):
            if number == 2:
                optimizer.add_param_group({"params": [model.later.requires_grad_()]})
            trainer.step(step, lambda model, batch: model(batch).mean())
        assert moved(trainer) == [4, 2]


def test_the_state_that_an_optimizer_has_already_is_converted_too():
    model = nn.Linear(2, 2, dtype=bf16)
    widen_with_optimizers(model, AMPConfig(), [optimizer := torch.optim.Adagrad(model.parameters())])
    assert optimizer.state[model.weight]["sum"].dtype is single


@long
@pytest.mark.parametrize("level", ["O0", "O1"])
def test_a_converted_model_compiles_as_one_graph(precise, level):
    model, x = Adapted(bf16), torch.randn(3, 32).bfloat16()
    widen_model(model, AMPConfig(level=level, dtype="bf16"), set)
    torch.compiler.reset()
    with precise(model, level=level, dtype="bf16").forward():
        x = x if level == "O1" else x.float()
        assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
