"""`checkpoint.frozen=false`."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import launcher
from launcher import Refusal
from launcher.checkpoint.checksums import checksums
from launcher.distributed.context import Context
from tests.checkpoint.test_resume import contents
from tests.toys import Net, printed, same_weights

LIGHT = ("checkpoint.frozen=false", "global_batch_size=6", "micro_batch_size=2")


class Adapted(Net):
    """Only the last layer is trained. With `teacher`, a hook moves the first layer's bias after each step."""

    def __init__(self, teacher=False, **arguments):
        super().__init__(**arguments)
        self.teacher = teacher

    def build_model(self):
        model = super().build_model()
        model[0].requires_grad_(False).weight.data[0, 0] += 1e-6 * os.path.exists("other-base")
        return model

    def after_step(self, model, result):
        if self.teacher:
            model[0].bias += 1e-4


def saved_names(run, step):
    return sorted(load_file(run.run_dir / f"checkpoints/step-{step}/model.safetensors"))


def test_a_checkpoint_holds_what_has_changed_and_checks_the_rest(run, train):
    recipe, job = Adapted(teacher=True), (*LIGHT, "amp.level=O2", "amp.dtype=bf16", "ema.decay=0.5")
    unbroken = train(recipe, *job, "checkpoint.frozen=true", "max_length.steps=4")
    first = train(recipe, *job, "max_length.steps=2")
    assert saved_names(first, 2) == ["0.bias", "3.bias", "3.weight"]
    assert "The run has changed 0.bias. build_model() does not" in printed(first)
    best = load_file(first.run_dir / "best.safetensors")
    assert first.state_dict().keys() == best.keys() == unbroken.state_dict().keys()

    Path("other-base").touch()
    before = contents(first.run_dir / "checkpoints")
    with pytest.raises(Refusal, match=r"(?s)frozen weights are not those of .*step-2.*only a checksum of 0\.weight\. "):
        train(recipe, "max_length.steps=4", slots=1, resume=first.run_dir)
    assert contents(first.run_dir / "checkpoints") == before

    Path("other-base").unlink()
    resumed = train(recipe, "max_length.steps=4", resume=first.run_dir)
    assert same_weights(resumed, unbroken) and saved_names(resumed, 4) == saved_names(first, 2)


@pytest.mark.long
@pytest.mark.parametrize("level", ["O0", "O3"])
def test_init_from_a_light_checkpoint_and_from_other_frozen_weights(train, level):
    job = (*LIGHT, f"amp.level={level}", "optimizer=sgd", "optimizer.lr=0.01", "max_length.steps=1", "slots=1")
    first = train(Adapted(), *job)
    light, whole = (train(Adapted(), *job, init_from=first.run_dir / each) for each in ("checkpoints/step-1", "."))
    assert same_weights(light, whole) and saved_names(first, 1) == saved_names(light, 1) == ["3.bias", "3.weight"]

    built = train(Adapted(), *job, "amp.level=O0").state_dict()
    save_file(built | {"0.bias": torch.ones(8)}, "other.safetensors")
    other = train(Adapted(), *job, init_from="other.safetensors")
    assert saved_names(other, 1) == ["0.bias", "3.bias", "3.weight"]
    assert "init_from has changed 0.bias" in printed(other)
    Path("other.safetensors").unlink()
    resumed = train(Adapted(), "max_length.steps=2", "checkpoint.frozen=true", slots=1, resume=other.run_dir)
    assert resumed.state_dict()["0.bias"].tolist() == [1] * 8 and len(saved_names(resumed, 2)) == 4

    Path("other-base").touch()
    if level == "O0":  # In 16 bits, the two bases are the same.
        with pytest.raises(Refusal, match="frozen weights are not those of"):
            train(Adapted(), *job, init_from=first.run_dir / "checkpoints/step-1")


@pytest.mark.long
def test_evaluate_takes_a_light_checkpoint(train, toys_on_path):
    first = train(None, f"recipe={__file__}:Adapted", *LIGHT, "ema.decay=0.5", "max_length.steps=2")
    evaluate = partial(launcher.evaluate, first.run_dir / "checkpoints/step-2", weights="last")
    assert evaluate()["loss"] == pytest.approx(first.metrics("validation")[-1]["loss"])
    Path("other-base").touch()
    with pytest.raises(Refusal, match="frozen weights are not those of"):
        evaluate()


@pytest.mark.long
def test_with_lora_a_checkpoint_is_the_size_of_the_adapter_and_its_optimizer_state(train):
    peft = pytest.importorskip("peft")

    class Lora(Net):
        def build_model(self):
            model = nn.Sequential(nn.Linear(6, 1024), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 1))
            return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["1"]))

    job = (*LIGHT, "optimizer=adamw", "slots=1")
    first, unbroken = (train(Lora(), *job, f"max_length.steps={steps}") for steps in (2, 3))
    size = sum(map(len, contents(first.run_dir / "checkpoints/step-2").values()))
    assert 0 < size - 3 * 4 * (2 * 8 * 1024) < 16_000  # The weights and AdamW's two averages. The model has 4 MB.
    assert same_weights(train(Lora(), "max_length.steps=3", slots=1, resume=first.run_dir), unbroken)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.complex64])
def test_a_checksum_shows_changes_that_keep_the_sum(dtype):
    weight = torch.arange(1, 17).view(4, 4).to(dtype)
    changed = [weight, -weight, weight.T, weight.flip(0), weight.flip(1), weight.view(2, 8), weight.T.contiguous().T]
    *others, same = checksums(dict(enumerate(changed)), Context(torch.device("cpu"))).values()
    assert len(set(others)) == len(others) and same == others[0]
