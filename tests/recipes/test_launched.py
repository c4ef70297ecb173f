"""Each built-in recipe learns at O1 on 2 slots with frequency 4, and resumes to the same bits."""

import json
from pathlib import Path

import pytest

import launcher
from tests.toys import column, records, same_weights

JOB = ("amp.level=O1", "aggregation_frequency=4")


@pytest.fixture
def learn(train):
    def learn(*overrides, steps, device="cpu"):
        """Trains with a checkpoint one step before the end, and from that a second time."""
        whole = train(*overrides, *JOB, f"max_length.steps={steps}", f"checkpoint.every={steps - 1}", device=device)
        assert same_weights(whole, train(None, resume=whole.run_dir / f"checkpoints/step-{steps - 1}", device=device))
        return whole

    return learn


@pytest.mark.long
def test_mnists_predictions_give_its_accuracy(train):
    run = train(None, "recipe.n_filters1=4", "recipe.n_filters2=4", "max_length.steps=10")
    launcher.predict(run, out="p.jsonl", slots=1)
    right = [line["prediction"] == line["label"] for line in records(".", "p.jsonl")]
    assert len(right) == 1000 and sum(right) / 1000 == pytest.approx(run.validation["accuracy"])


@pytest.mark.long
def test_gpt(learn):
    assert learn("recipe=gpt", "global_batch_size=8", steps=60).validation["perplexity"] < 20  # from 256


@pytest.mark.long
def test_gan(learn):
    run = learn(
        "recipe=gan", "global_batch_size=16", "recipe.width=64", "optimizer.lr=0.002", "validate.every=10", steps=150
    )
    first, *_, last = column(run, "distance", "validation")
    assert last < first / 3 and (run.run_dir / "samples.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(2))])
def test_finetune(learn, device):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilbert/distilgpt2 cannot be downloaded")
    lines = (json.dumps({"text": f"Ticket {number}: the quokka reboots the lighthouse."}) for number in range(60))
    Path("tickets.jsonl").write_text("\n".join(lines))
    small = (
        "recipe.data=tickets.jsonl",
        "recipe.context=16",
        "global_batch_size=2",
        "optimizer=sgd",
        "optimizer.lr=0.05",
    )
    run = learn("recipe=finetune", *small, "amp.init_scale=256", "scheduler=constant", steps=3, device=device)
    losses = column(run, "loss")
    assert run.validation["loss"] < losses[0] - 1
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run.run_dir / "pretrained").state_dict()
    assert all(loaded[name].equal(value) for name, value in run.state_dict().items())
