"""`shard_model`, held against one plain process."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import launcher
from launcher import Callback, Phase
from launcher.compare import ModelComparer
from tests.parallel.fsdp.sharded_toys import Language, Words, largest_difference, plain_loop, plain_loss
from tests.toys import column, free_port, rank, records, until
from tests.training.hooks.test_hooks import MomentumTeacher

pytestmark = pytest.mark.usefixtures("one_thread")
long = pytest.mark.long

ON_GPUS = pytest.param("cuda", marks=[pytest.mark.gpus(3), long])
# Batches of 8, 8 and 5 examples in micro-batches of 2, so some of 3 slots are idle in each.
JOB = ["global_batch_size=8", "micro_batch_size=2", "shuffle=false", "clip_norm=0.5", "max_length.steps=5"]
SGD = [*JOB, "optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.9"]


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, 0.9)


class CpuDropout(Language):
    """A GPU draws other numbers than the CPU, so this one draws its masks on the CPU."""

    def build_model(self):
        model = Words(0.0)
        for block in model.blocks:
            block.dropout.register_forward_hook(lambda m, _, x: x * (torch.rand(x.shape) > 0.2 * m.training).to(x))
        return model


@pytest.mark.parametrize("device", ["cpu", ON_GPUS])
def test_three_shards_equal_one_process(train, device):
    """With dropout, clipping, tied weights, unused layers, aggregation and a short last batch."""
    recipe = Language() if device == "cpu" else CpuDropout()
    words = ("optimizer=adamw", "optimizer.lr=0.01", "aggregation_frequency=2")
    run = train(recipe, *JOB, *words, slots=3, shard_model=True, device=device)
    model, norms = plain_loop(recipe, lambda p: torch.optim.AdamW(p, 0.01), 5, 8, 2, 0.5, batches_per_step=2)
    assert largest_difference(run.state_dict(), model.state_dict()) < 1e-5
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-5) and max(norms) > 0.5
    assert column(run, "loss", "validation") == [pytest.approx(plain_loss(recipe, model), rel=1e-5)]


class Overflowing(CpuDropout):
    """In step 2, one gradient of one micro-batch is infinite. On 3 slots, rank 1 has that micro-batch."""

    def loss(self, model, batch):
        def spoil(module, inputs, output):
            output.register_hook(lambda gradient: gradient * math.inf)

        if model.training and self.progress.step == 2 and torch.equal(batch.cpu(), self.dataset("train")[10:12]):
            with model.blocks[0].norm.register_forward_hook(spoil):
                return super().loss(model, batch)
        return super().loss(model, batch)

    def after_step(self, model, result):
        weights = self.progress.full_weights()
        if result.skipped:
            assert largest_difference(weights, self.before) == 0 and self.progress.step == 2
        self.before = weights


@pytest.mark.parametrize(
    ("device", "level"),
    [("cpu", "O2"), pytest.param("cpu", "O1", marks=long)]
    + [pytest.param("cuda", level, marks=ON_GPUS.marks) for level in ("O1", "O2")],
)
def test_an_overflow_on_one_rank_skips_the_step_on_all(train, device, level):
    job = (Overflowing(), *SGD, f"amp.level={level}", "amp.dtype=fp16", "amp.init_scale=64", f"device={device}")
    run, whole = train(*job, slots=3, shard_model=True), train(*job, slots=1)
    assert column(run, "skipped") == [False, True, False, False, False]
    assert column(run, "loss_scale") == [64, 64, 32, 32, 32]
    overflow = run.metrics()[1]["overflow"]
    assert overflow["ranks"] == [1] and overflow["parameters"] == whole.metrics()[1]["overflow"]["parameters"]
    assert largest_difference(run.state_dict(), whole.state_dict()) < 1e-4


class Everything(Language):
    """Two phases, batches that the model makes, hooks that use the model on one rank, and predictions."""

    def phases(self, model):
        inner = [p for p in model.blocks.parameters() if p.requires_grad]
        outer = [model.embedding.weight, model.head.bias, model.temperature]
        return [Phase("inner", inner, self.loss), Phase("outer", outer, self.loss, 2, lambda g: torch.optim.Adagrad(g))]

    def make_batch(self, model, batch):
        for _ in range(1 + int(batch[0, 0]) % 3):  # The ranks run different numbers of passes.
            batch = torch.cat([batch, model(batch)[:, -1].argmax(1, keepdim=True)], 1)
        return batch

    def before_step(self, model):
        if self.progress.rank == 0:
            with torch.no_grad():
                tokens = self.dataset("validation").to(model.temperature.device)
                self.progress.log("sample", model.eval()(tokens).mean())
                self.progress.log("bias", self.progress.full_weights()["head.bias"].sum())
                model.train()

    def predict(self, model, batch):
        return {"mean": model(batch).mean((1, 2))}

    def export(self, model, folder):
        assert {type(p) for p in model.parameters()} == {nn.Parameter} and model.head.weight is model.embedding.weight
        torch.save({"state": model.state_dict(), "logits": model(self.dataset("validation"))}, folder / "export.pt")


class Decay(Callback):
    def before_step(self, model):
        with torch.no_grad():
            model.head.bias.mul_(0.9)


@long
def test_the_other_features_give_the_run_that_they_give_without_sharding(train):
    words = (*SGD, "ema.decay=0.5", "validate.every=2", "scheduler=cosine", "scheduler.warmup_steps=2")
    job = {"callbacks": {"decay": Decay()}}
    whole = train(Everything(), *words, **job, slots=1)
    run = train(Everything(), *words, **job, slots=3, shard_model=True)
    for name in ("model.safetensors", "best.safetensors"):
        assert largest_difference(load_file(run.run_dir / name), load_file(whole.run_dir / name)) < 1e-5
    assert column(run, "loss", "validation") == pytest.approx(column(whole, "loss", "validation"), rel=1e-5)
    logged = [[record["numbers"] for record in records(each.run_dir, "logged.jsonl")] for each in (run, whole)]
    assert len(logged[0]) == 5 and logged[0] == [pytest.approx(numbers, abs=1e-5) for numbers in logged[1]]
    exported, expected = (torch.load(each.run_dir / "export.pt") for each in (run, whole))
    assert largest_difference(exported["state"], run.state_dict()) == 0
    assert torch.allclose(exported["logits"], expected["logits"], atol=1e-5)

    scores = launcher.evaluate(run, weights="last", slots=2, recipe=Everything())
    assert scores["loss"] == pytest.approx(column(whole, "loss", "validation")[-1], rel=1e-5)
    files = [launcher.predict(each, out=f"{each.run_dir.name}.jsonl", recipe=Everything()) for each in (run, whole)]
    means = [[json.loads(line)["mean"] for line in file.read_text().splitlines()] for file in files]
    assert len(means[0]) == 9 and means[0] == pytest.approx(means[1], abs=1e-5)


@long
def test_a_hook_moves_a_sharded_teacher_by_small_amounts_at_o2(train):
    words = ("global_batch_size=8", "optimizer=sgd", "optimizer.lr=0", "amp.level=O2", "amp.dtype=bf16")
    run = train(MomentumTeacher(), *words, shard_model=True)
    assert run.state_dict()["teacher.weight"].item() == pytest.approx(2 - 0.999**20, abs=1e-5)


@long
def test_each_node_shards_a_copy_of_the_model(run):
    place = {"nodes": 2, "rendezvous": f"127.0.0.1:{free_port()}", "run_dir": "run", "shard_model": "node"}

    class TwoShards(Language):
        def on_start(self, model):
            assert len(model.head.weight.to_local()) == (6, 5)[rank() % 2]

    with ThreadPoolExecutor(2) as pool:
        host = pool.submit(run, TwoShards(), *SGD, "aggregation_frequency=2", **place)
        until(Path("run/config.yaml").exists)
        guest = pool.submit(run, TwoShards(), *SGD, "aggregation_frequency=2", **place)
    assert host.result().status == guest.result().status == "completed", host.result().error
    model, norms = plain_loop(Language(), sgd, 5, 8, 2, 0.5, batches_per_step=2)
    assert largest_difference(host.result().state_dict(), model.state_dict()) < 1e-5
    assert column(host.result(), "grad_norm") == pytest.approx(norms, rel=1e-5)


@long
def test_the_comparer_finds_a_sharded_job_equal():
    job = {"recipe": Language(), "global_batch_size": 8, "max_length.steps": 3, "device": "cpu", "clip_norm": 0.5}
    sharded = job | {"slots": 3, "shard_model": True}
    ModelComparer({"whole": job | {"slots": 1}, "sharded": sharded, "O2": sharded | {"amp.level": "O2"}}).compare()


@long
def test_a_compiled_loss_gives_the_same_weights(train):
    run = train(Language(dropout=0.0), *SGD, "compile=true", shard_model=True)
    assert largest_difference(run.state_dict(), plain_loop(Language(0.0), sgd, 5, 8, 2, 0.5)[0].state_dict()) < 1e-5


LOOP = """
import torch, launcher
from safetensors.torch import save_file
from tests.training.hooks.test_hooks import MomentumTeacher
from tests.parallel.fsdp.sharded_toys import Language

with launcher.join("cpu") as team:
    for steps in (2, 5):
        torch.manual_seed(0)
        recipe = Language()
        model = recipe.build_model()
        optimizer = torch.optim.Adagrad([p for p in model.parameters() if p.requires_grad], initial_accumulator_value=1)
        trainer = launcher.Trainer(model, optimizer, team, clip_norm=0.5, shard_model=True)
        assert len(model.head.weight.to_local()) < 11
        options = dict(global_batch_size=8, micro_batch_size=2, shuffle=False, count=recipe.count, steps=steps)
        loader = launcher.Loader(recipe.dataset("train"), team, **options)
        trainer.load("saved", loader)
        for step in loader:
            trainer.step(step, recipe.loss)
        trainer.save("saved", loader)
    if team.rank == 0:
        save_file({name: tensor.clone() for name, tensor in trainer.state_dict().items()}, "weights.safetensors")
"""


@long
def test_a_hand_written_loop_shards_saves_and_resumes(cli, toys_on_path):
    Path("loop.py").write_text(LOOP)
    status, output = cli("script=loop.py", "slots=3")
    assert status == 0, output
    model, _ = plain_loop(Language(), lambda p: torch.optim.Adagrad(p, initial_accumulator_value=1), 5, 8, 2, 0.5)
    assert largest_difference(load_file("weights.safetensors"), model.state_dict()) < 1e-5


class Llama(Language):
    def __init__(self, device="meta"):
        super().__init__()
        self.device = device

    def build_model(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        with torch.device(self.device):
            return LlamaForCausalLM(LlamaConfig(vocab_size=11, tie_word_embeddings=True, use_cache=False, **sizes))

    def loss(self, model, batch):
        return super().loss(lambda tokens: model(tokens).logits, batch)

    def on_end(self, model):
        if self.progress.rank == 0:
            tokens = model.eval().generate(torch.tensor([[3, 4]]), min_new_tokens=3, max_new_tokens=3, do_sample=False)
            torch.save(tokens, "generated.pt")

    def export(self, model, folder):
        model.save_pretrained(folder / "exported")


@long
def test_a_transformer_on_the_meta_device_gets_pretrained_weights(train):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    Llama("cpu").build_model().save_pretrained("pretrained", max_shard_size="3KB")
    run = train(Llama(), *SGD, "init_from=pretrained", "seed=5", shard_model=True)
    expected = plain_loop(Llama("cpu"), sgd, 5, 8, 2, 0.5)[0].state_dict()
    exported = transformers.AutoModelForCausalLM.from_pretrained(run.run_dir / "exported")
    assert largest_difference(exported.state_dict(), expected) < 1e-5
    tokens = exported.generate(torch.tensor([[3, 4]]), min_new_tokens=3, max_new_tokens=3, do_sample=False)
    assert torch.equal(torch.load("generated.pt"), tokens)


class OnMeta(Language):
    def __init__(self, is_complete=True):
        super().__init__()
        self.is_complete = is_complete

    def build_model(self):
        with torch.device("meta"):
            model = super().build_model()
        if self.is_complete:
            model.temperature = nn.Parameter(torch.tensor(0.5))
        return model


@long
def test_the_first_values_of_a_meta_model_do_not_depend_on_the_slots(train):
    run, whole = train(OnMeta(), *SGD, slots=3, shard_model=True), train(OnMeta(), *SGD, slots=1)
    assert largest_difference(run.state_dict(), whole.state_dict()) < 1e-5
    assert not torch.equal(*(run.state_dict()[f"blocks.3.{name}.weight"] for name in ("linear", "rare")))
    with pytest.raises(launcher.Refusal, match="temperature has no values"):
        train(OnMeta(is_complete=False), *SGD, shard_model=True)


class Unfit(Language):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def loss(self, model, batch):
        states = model.embedding(batch)
        if self.fault == "skips":
            return model.blocks[1 + rank()](states, False).mean()
        if self.fault == "outside":
            return (states @ model.blocks[0].linear.weight).mean()
        if self.fault == "penalty":
            slope = torch.autograd.grad(model.blocks[0](states, False).sum(), states, create_graph=True)[0]
            return slope.square().mean()
        if self.fault == "changes":
            model.embedding.weight.data.mul_(0.5)
        if self.fault == "whole":
            self.progress.full_weights()
        return states.mean()


@long
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("skips", "The ranks ran different blocks"),
        ("outside", "used outside the forward() of its block"),
        ("penalty", "takes a derivative through blocks.0"),
        ("changes", "changes the weight embedding.weight in place"),
        ("whole", "full_weights() cannot be called during a pass"),
    ],
)
def test_a_pass_that_cannot_be_sharded_ends_with_its_cause(run, fault, message):
    assert message in run(Unfit(fault), *SGD, shard_model=True).error


@long
@pytest.mark.parametrize("fault", ["skips", "penalty"])
def test_such_a_pass_works_without_blocks(train, fault):
    class NoBlocks(Unfit):
        def blocks(self, model):
            return []

    run, whole = (train(NoBlocks(fault), *SGD, shard_model=on) for on in (True, False))
    assert largest_difference(run.state_dict(), whole.state_dict()) < 1e-5


class Matrices(Language):
    def phases(self, model):
        def optimizers(groups):
            parameters = [p for group in groups for p in group["params"]]
            matrices, others = ([p for p in parameters if (p.dim() == 2) == kind] for kind in (True, False))
            return [torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(others, 0.01)]

        return [Phase("main", self.param_groups(model), self.loss, optimizer=optimizers)]


@long
def test_an_optimizer_that_needs_whole_matrices_gets_dtensors(train):
    run, whole = train(Matrices(), *JOB, shard_model=True), train(Matrices(), *JOB, slots=1)
    assert largest_difference(run.state_dict(), whole.state_dict()) < 2e-3  # Muon computes in bf16.
    with pytest.raises(launcher.Refusal, match="LBFGS works on one vector"):
        train(Language(), *JOB, "optimizer=torch.optim.LBFGS", shard_model=True)


class Mixed(Language):
    """Layers that stay whole, beside a convolution in `channels_last` and an encoder from torch."""

    def build_model(self):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
        convolution = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        words, rnn = nn.Embedding(11, 8, sparse=True), nn.LSTM(8, 8, batch_first=True)
        return nn.ModuleDict({"words": words, "rnn": rnn, "encoder": encoder, "convolution": convolution})

    def loss(self, model, batch):
        states = model["encoder"](model["rnn"](model["words"](batch))[0])
        return model["convolution"](states.view(-1, 2, 5, 4)).float().square().mean()


@long
@pytest.mark.parametrize(("level", "tolerance"), [("O0", 1e-5), ("O2", 1e-3)])
def test_layers_that_stay_whole_train_beside_sharded_ones(train, level, tolerance):
    job = (Mixed(), *SGD, f"amp.level={level}", "amp.dtype=fp16", "amp.init_scale=64")
    run, whole = train(*job, slots=3, shard_model=True), train(*job, slots=1, exchange="buffers", reproducible=True)
    assert largest_difference(run.state_dict(), whole.state_dict()) < tolerance
    assert column(run, "loss", "validation") == pytest.approx(column(whole, "loss", "validation"), rel=10 * tolerance)


class TooLarge(Language):
    def build_model(self):
        model = super().build_model()
        nn.init.constant_(model.blocks[1].linear.weight[0], 6e4)
        nn.init.constant_(model.blocks[1].norm.bias, 1.0)
        return model

    def loss(self, model, batch):
        return model.blocks[1](model.blocks[0](model.embedding(batch), False), False).float().mean()


@long
def test_the_diagnosis_of_an_overflow_names_the_layer(run):
    failed = run(TooLarge(), *SGD, "amp.level=O2", "amp.dtype=fp16", "amp.max_skips=2", slots=3, shard_model=True)
    assert failed.status == "failed" and "amp.keep_fp32" in failed.error and "blocks.1.linear" in failed.error


class Unshardable(Language):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def build_model(self):
        model = super().build_model()
        self.kept = list(model.parameters())
        if self.fault == "sharded":
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            fully_shard(model.blocks[3], mesh=init_device_mesh("cpu", (2,)))
        return model

    def param_groups(self, model):
        return [{"params": self.kept}]


@long
@pytest.mark.parametrize(("fault", "fix"), [("kept", "Take the parameters from"), ("sharded", "Remove the calls of")])
def test_parameters_that_the_launcher_did_not_shard_are_refused(run, fault, fix):
    with pytest.raises(launcher.Refusal, match=fix):
        run(Unshardable(fault), *SGD, shard_model=True)


class FrozenForAWhile(Language):
    def before_step(self, model):
        model.blocks[0].requires_grad_(self.progress.step != 3)


@long
def test_a_block_that_was_frozen_while_a_slot_was_idle_is_trained_again_at_o2(train):
    """The third batch has 3 micro-batches, and the fourth slot only joins the others' collectives."""
    job = (FrozenForAWhile(), *SGD, "amp.level=O2", "amp.dtype=bf16")
    sharded, whole = train(*job, slots=4, shard_model=True), train(*job, slots=1)
    assert column(sharded, "loss") == pytest.approx(column(whole, "loss"), rel=0.01)
