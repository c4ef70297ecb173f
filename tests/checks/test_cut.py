"""Without `count`, the result still does not depend on how the batch is cut, or the job is refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import launcher
from launcher import Recipe
from launcher.checks.cut import first_step
from launcher.checks.cut.count_rule import best_rule, fitting_rules, weak_fits
from launcher.checks.cut.means import Mean
from launcher.engine.item_count import CountRule
from tests.toys import column, printed, same_weights

long = pytest.mark.long
JOB = ("optimizer=sgd", "optimizer.lr=0.5", "shuffle=false", "global_batch_size=8", "max_length.steps=3")
WEIGHTS = torch.tensor([1.0, 5.0, 0.5, 2.0])


def of_labels(logits, batch):
    return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), label_smoothing=0.1)


def of_next_tokens(logits, batch):
    labels = functional.pad(batch["labels"], (0, 1), value=-100)[:, 1:]
    return functional.cross_entropy(logits.transpose(1, 2), labels)


def of_padded_tokens(logits, batch):
    return functional.nll_loss(
        logits.log_softmax(2)[:, :-1].flatten(0, 1), batch["ids"][:, 1:].flatten(), ignore_index=3
    )


def of_labels_made_from_the_mask(logits, batch):
    return functional.cross_entropy(logits.transpose(1, 2), batch["ids"].masked_fill(batch["mask"] == 0, -100))


def of_masked_sum(logits, batch):
    return 0.5 * (logits.square().sum(2) * batch["mask"]).sum() / batch["mask"].sum().clamp(min=1)


def of_selected(logits, batch):
    return logits.square().sum(2)[batch["mask"].bool()].mean()


def of_weighted_classes(logits, batch):
    return functional.cross_entropy(logits[:, 0], batch["classes"], weight=WEIGHTS.to(logits.device))


def of_weighted_examples(logits, batch):
    return (logits.square().mean((1, 2)) * batch["weights"]).sum() / batch["weights"].sum()


def of_classes_that_are_ignored_later(logits, batch):
    return functional.cross_entropy(logits[:, 0], batch["rarely_ignored"])


def of_each_example(logits, batch):
    return sum(functional.cross_entropy(*pair) for pair in zip(logits, batch["labels"], strict=True)) / len(logits)


def of_stacked_examples(logits, batch):
    return torch.stack([functional.cross_entropy(*pair) for pair in zip(logits, batch["labels"], strict=True)]).mean()


def of_stacked_heads(logits, batch):
    weights = (logits.sum() * 0 + torch.tensor([9.0, 5.0])).sqrt()  # They have gradients, as learned ones do.
    return (torch.stack([of_labels(logits, batch), of_labels(2 * logits, batch)]) / weights).mean()


def of_normalized_mask(logits, batch):
    mask = batch["mask"].float()
    mask /= mask.mean()
    return (logits.square().sum(2) * mask).nan_to_num().mean()


def of_normalized_weights(logits, batch):
    return (logits.square().mean((1, 2)) * (batch["weights"] / batch["weights"].sum())).sum()


def of_time_first(logits, batch):
    return functional.cross_entropy(logits[:-1].flatten(0, 1), batch["ids"][1:].flatten(), ignore_index=3)


class Tokens(Recipe):
    """Examples of 2 to 6 tokens, padded with token 3."""

    function = None

    def __init__(self, function):
        self.function = function

    def build_model(self):
        model = nn.Embedding(4, 4)
        model.weight.data = torch.arange(16.0).view(4, 4).sin()
        return model

    def dataset(self, split):
        rows = []
        for index in range(24 if split == "train" else 7):
            mask = (torch.arange(6) < (6 if index % 5 == 0 else 2 + index % 3)).long()
            ids = ((torch.arange(6) + index) % 3).masked_fill(mask == 0, 3)
            rarely_ignored = -100 if index in (9, 10, 11) or index >= 16 else index % 4
            others = {"classes": index % 4, "weights": 1.0 + index % 7, "rarely_ignored": rarely_ignored}
            rows.append({"ids": ids, "mask": mask, "labels": ids.masked_fill(mask == 0, -100), **others})
        return rows

    def collate(self, examples):
        batch = super().collate(examples)
        return {"ids": batch["ids"].T.contiguous()} if self.function is of_time_first else batch

    def loss(self, model, batch):
        return self.function(model(batch["ids"]), batch)


def plain_loop(recipe):
    """The weight and the validation loss of one process that takes each batch whole."""
    model, rows = recipe.build_model(), recipe.dataset("train")
    for first in (0, 8, 16):
        if (loss := recipe.loss(model, recipe.collate(rows[first : first + 8]))).isfinite():
            model.weight.data -= 0.5 * torch.autograd.grad(loss, model.weight)[0]
    return model.weight.detach(), recipe.loss(model, recipe.collate(recipe.dataset("validation"))).item()


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (of_labels, "slots=4"),
        (of_next_tokens, "slots=1 micro_batch_size=3"),
        (of_classes_that_are_ignored_later, "slots=2 micro_batch_size=2"),
        (of_each_example, "slots=2 micro_batch_size=1"),
        pytest.param(of_labels, "slots=3 micro_batch_size=1 global_batch_size=4 aggregation_frequency=2", marks=long),
        pytest.param(of_labels, "slots=2 shard_model=true", marks=long),
        pytest.param(of_labels, "slots=2 micro_batch_size=auto", marks=long),
        pytest.param(of_next_tokens, "slots=2 device=cuda cuda_graphs=true", marks=[long, pytest.mark.gpus(2)]),
        pytest.param(of_padded_tokens, "slots=3", marks=long),
        pytest.param(of_labels_made_from_the_mask, "slots=3", marks=long),
        pytest.param(of_masked_sum, "slots=3", marks=long),
        pytest.param(of_selected, "slots=3", marks=long),
        pytest.param(of_weighted_classes, "slots=3", marks=long),
        pytest.param(of_weighted_examples, "slots=3", marks=long),
        pytest.param(of_each_example, "slots=2", marks=long),
        (of_stacked_examples, "slots=1 micro_batch_size=1"),
        (of_stacked_heads, "slots=1 micro_batch_size=2"),
        (of_normalized_mask, "slots=1 micro_batch_size=3"),
        (of_normalized_weights, "slots=1 micro_batch_size=3"),
        (of_time_first, "slots=1 micro_batch_size=3"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_mean_over_items_gives_the_result_of_one_process(train, function, options):
    run = train(Tokens(function), *JOB, *options.split())
    weight, validation_loss = plain_loop(Tokens(function))
    torch.testing.assert_close(run.state_dict()["weight"], weight, rtol=1e-5, atol=1e-6)
    assert run.objective == pytest.approx(validation_loss, 1e-5)


class Depths(Tokens):
    """The targets are floats, with `missing` where there is none."""

    def __init__(self, missing):
        self.missing = missing

    def build_model(self):
        model = nn.Linear(6, 6, bias=False)
        model.weight.data = torch.arange(36.0).view(6, 6).sin()
        return model

    def dataset(self, split):
        rows = super().dataset(split)
        return [(row["ids"] / 4 + 0.1, (row["ids"] + 0.5).where(row["mask"] == 1, self.missing)) for row in rows]

    def loss(self, model, batch):
        is_known = batch[1] > 0
        return functional.mse_loss(model(batch[0])[is_known], batch[1][is_known])


@long
@pytest.mark.parametrize("missing", [0.0, -1.0, float("nan")])
def test_a_mean_over_the_known_floats_gives_the_result_of_one_process(train, missing):
    first = train(Depths(missing), *JOB, "max_length.steps=1", slots=3)
    run = train(Depths(missing), "max_length.steps=3", resume=first.run_dir, slots=2)
    weight, validation_loss = plain_loop(Depths(missing))
    torch.testing.assert_close(run.state_dict()["weight"], weight, rtol=1e-5, atol=1e-6)
    assert run.objective == pytest.approx(validation_loss, 1e-5)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_rare_value_in_an_image_is_not_taken_for_an_ignored_one(dtype):
    tensors = {"images": torch.full((4, 32, 32), 9, dtype=dtype)}
    tensors["images"][0, 0, 0] = 0
    assert not fitting_rules([Mean(1.0, 4 * 32 * 32, is_counted=False)], tensors, 4)
    assert CountRule("images", 0) in fitting_rules([Mean(1.0, 4 * 32 * 32 - 1, is_counted=False)], tensors, 4)


def test_the_count_holds_in_a_resume_and_in_evaluate(train):
    job = (f"recipe={__file__}:Labels", *JOB, "micro_batch_size=2", "reproducible=true", "amp=bf16")
    whole, first = train(None, *job, slots=1), train(None, *job, "max_length.steps=1", slots=3)
    resumed = train(None, "max_length.steps=3", resume=first.run_dir, slots=2)
    assert same_weights(resumed, whole) and column(resumed, "count") == [29, 31, 27]
    assert printed(whole).count("batch['labels'] that are not -100") == 1
    assert launcher.evaluate(whole.run_dir, slots=2)["loss"] == pytest.approx(whole.objective, 1e-6)


def test_a_hand_written_loop_gets_the_same_weights_through_a_resume():
    recipe = Tokens(of_labels)
    with launcher.join("cpu") as team:
        for steps in (1, 3):
            model = recipe.build_model()
            trainer = launcher.Trainer(model, torch.optim.SGD(model.parameters(), lr=0.5), team)
            sizes = {"global_batch_size": 8, "micro_batch_size": 3, "shuffle": False}
            loader = launcher.Loader(recipe.dataset("train"), team, steps=steps, **sizes)
            trainer.load("saved", loader)
            for step in loader:
                trainer.step(step, recipe.loss)
            trainer.save("saved", loader)
        result = trainer.validate(launcher.Loader(recipe.dataset("validation"), team, **sizes), recipe.loss)
    weight, validation_loss = plain_loop(recipe)
    torch.testing.assert_close(model.weight.detach(), weight)
    assert result["loss"] == pytest.approx(validation_loss, 1e-5)


class Gathering(Tokens):
    def loss(self, model, batch):
        torch.distributed.all_reduce(torch.ones(()))
        return super().loss(model, batch)

    def dataset(self, split):
        return super().dataset(split) if split == "train" else None


@long
def test_a_loss_with_a_collective_is_tried_on_all_of_many_slots(train):
    run = train(Gathering(of_labels), *JOB, "global_batch_size=9", "max_length.steps=1", slots=9)
    assert column(run, "count") == [33]


class Labels(Tokens):
    def __init__(self):
        super().__init__(of_labels)


@long
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_loss_of_transformers(train, family):
    transformers = pytest.importorskip("transformers")

    class Pretraining(Tokens):
        def build_model(self):
            torch.manual_seed(0)
            sizes = {"vocab_size": 4, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
            if family == "llama":
                return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=8))
            no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
            return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **no_dropout, intermediate_size=8))

        def loss(self, model, batch):
            return model(batch["ids"], attention_mask=batch["mask"], labels=batch["labels"]).loss

    one, three = (train(Pretraining(None), *JOB, slots=slots) for slots in (1, 3))
    torch.testing.assert_close(three.state_dict(), one.state_dict(), rtol=1e-3, atol=1e-5)
    assert column(three, "count")[0] == (29 if family == "bert" else 21)


def make_counter():
    calls = 0

    def count():
        nonlocal calls
        return (calls := calls + 1)

    return count


count_call = make_counter()


class Pairs(Recipe):
    class_calls = 0

    def __init__(self, kind):
        self.kind, self.calls = kind, 0

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 4))

    def dataset(self, split):
        x = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.TensorDataset(x, x.roll(1, 1), torch.arange(24)) if split == "train" else None

    def loss(self, model, batch):
        self.calls += 1
        Pairs.class_calls += 1
        x, y, _ = batch
        if self.kind == "negatives":
            return functional.cross_entropy(0.1 * model(x) @ y.T, torch.arange(len(x)))
        if self.kind == "nearest":
            return torch.cdist(model(x), y).topk(5, largest=False).values.mean()
        if self.kind == "sum":
            return functional.mse_loss(model(x), y, reduction="sum")
        outputs = model(x + torch.randn_like(x))
        router = outputs.softmax(1).mean(0).square().sum()
        calls = max(self.calls, Pairs.class_calls, count_call())
        return functional.mse_loss(outputs, y) * (0.5 + torch.rand(())) + 0.01 * router, {"calls": calls}


@pytest.mark.parametrize("kind", ["negatives", *(pytest.param(kind, marks=long) for kind in ("sum", "nearest"))])
def test_a_loss_that_depends_on_the_cut_is_refused_if_the_slots_decide_it(run, train, kind):
    job = (*JOB, "global_batch_size=24", "optimizer.lr=0.01")
    with pytest.raises(launcher.Refusal, match=r"(?s)how the batch is cut.*count.*batch_loss.*micro_batch_size"):
        run(Pairs(kind), *job, slots=2)
    train(Pairs(kind), *job, slots=2, micro_batch_size=12)


def test_noise_dropout_batchnorm_and_a_router_loss_raise_no_alarm_and_nothing_is_changed(train):
    checked, given = (train(Pairs("noisy"), *JOB, *more) for more in ((), ("micro_batch_size=4",)))
    assert same_weights(checked, given) and column(checked, "calls") == [1, 2, 3]
    assert checked.state_dict()["1.num_batches_tracked"] == given.state_dict()["1.num_batches_tracked"] <= 6


class Counted(Pairs):
    """Its loss would seem to depend on the cut, if a trial's pass saw what an earlier one had changed."""

    def on_start(self, model):
        self.array, self.tensor = np.zeros(1), torch.zeros(())
        self.made, first_step.trial = first_step.trial, self.count_trial

    def count_trial(self, *arguments):
        print("a new trial")
        return self.made(*arguments)

    def loss(self, model, batch):
        self.array += 1
        self.tensor += 1
        return super().loss(model, batch)[0] * self.calls * self.array[0] * self.tensor.item()


@long
def test_the_passes_of_a_trial_share_one_copy_of_the_state_and_each_starts_from_it(train):
    run = train(Counted("noisy"), *JOB, "max_length.steps=1", slots=2)
    assert 3 <= printed(run).count("a new trial") <= 5


def test_a_pass_without_padding_does_not_hide_what_the_others_ignore():
    def fits(tokens):
        seen = [Mean(1.0, int(tokens.count_nonzero()), is_counted=False)], {"tokens": tokens}, len(tokens)
        return weak_fits(*seen) | fitting_rules(*seen)

    padded, whole = fits(torch.tensor([[5, 6, 7], [8, 0, 0]])), fits(torch.tensor([[5, 6, 7, 8, 9]]))
    assert best_rule([whole, padded]) == (CountRule("tokens", 0), None)
    assert best_rule([whole]) == (None, None)


class WithTeacher(Tokens):
    """Its pass changes a frozen weight and a large buffer with a kernel that copy-on-write does not see."""

    def build_model(self):
        model = super().build_model()
        model.teacher = nn.Parameter(torch.zeros(4), requires_grad=False)
        model.register_buffer("large", torch.zeros(1 << 15))
        return model

    def loss(self, model, batch):
        if model.training:
            torch._foreach_add_([model.teacher.data], 1)
            torch._foreach_add_([model.large], int(self.progress.step > 1))
            torch.autograd.graph.increment_version(model.large)  # as that kernel does on a real GPU
        return of_labels(model(batch["ids"]), batch)


@long
@pytest.mark.gpus(2)
def test_writes_of_the_kernels_for_lists_are_seen(train):
    state = train(WithTeacher(None), *JOB, device="cuda", slots=2).state_dict()
    assert (state["teacher"][0], state["large"][0]) == (6, 4)
