"""The text classifier in examples/, on a real pretrained model. The sentences are made from templates."""

import csv
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.toys import records

EXAMPLE = Path(__file__).parents[2] / "examples/classify.py"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"  # a third of DistilBERT's size
# No split has another's words, so only a model that was pretrained can get the test set right.
WORDS = {
    "train": {"animal": "dog cat horse cow sheep wolf bear goat", "vehicle": "car bus truck train van bike boat jeep"},
    "validation": {"animal": "fox deer pig", "vehicle": "taxi ship tram"},
    "test": {"animal": "lion rabbit monkey", "vehicle": "scooter airplane motorcycle"},
}


def rows(split):
    texts = ("A {}.", 'Look, a "{}"!', "We saw the {} today.")
    return [
        (text.format(word), label) for label, words in WORDS[split].items() for word in words.split() for text in texts
    ]


def test_the_example_has_under_50_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 50


@pytest.mark.long
def test_the_example_scores_and_predicts_with_the_best_weights(monkeypatch):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    for split in WORDS:
        with open(f"{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows(split)])
    overrides = [f"recipe.model={MODEL}", "slots=1", "device=cpu", "optimizer.lr=2e-4", "run_dir=run"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *overrides])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    model.load_state_dict(load_file("run/best.safetensors"))
    texts, labels = zip(*rows("test"), strict=True)
    with torch.no_grad():
        scores, indices = model(**tokenizer(list(texts), padding=True, return_tensors="pt")).logits.softmax(-1).max(-1)
    lines = records(".", "predictions.jsonl")
    assert [line["score"] for line in lines] == pytest.approx(scores.tolist(), abs=1e-5)
    names = [("animal", "vehicle")[index] for index in indices]
    assert [(line["text"], line["label"]) for line in lines] == list(zip(texts, names, strict=True))
    accuracy = sum(name == label for name, label in zip(names, labels, strict=True)) / 18
    metrics = json.loads(Path("metrics.json").read_text())
    assert (metrics["count"], metrics["accuracy"]) == (18, pytest.approx(accuracy)) and accuracy > 0.8
