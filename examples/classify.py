"""Fine-tunes a pretrained text classifier, scores a test set with the best weights, and writes its predictions.

Run it in a folder with train.csv, validation.csv and test.csv, whose columns are `text` and `label`.
Arguments are overrides, as in: python classify.py slots=4 amp=bf16
"""

import csv
import sys

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import launcher


class Classifier(launcher.Recipe):
    def __init__(self, model="distilbert/distilbert-base-uncased"):
        self.name, self.tokenizer = model, AutoTokenizer.from_pretrained(model)
        self.labels = sorted({row["label"] for row in self.dataset("train")})

    def build_model(self):
        return AutoModelForSequenceClassification.from_pretrained(self.name, num_labels=len(self.labels))

    def dataset(self, split):
        with open(f"{split}.csv", encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def collate(self, rows):
        tokens = self.tokenizer([row["text"] for row in rows], padding=True, truncation=True, return_tensors="pt")
        return {"tokens": dict(tokens), "rows": rows}

    def loss(self, model, batch):
        labels = batch["tokens"]["input_ids"].new_tensor([self.labels.index(row["label"]) for row in batch["rows"]])
        output = model(**batch["tokens"], labels=labels)
        return output.loss, {"accuracy": (output.logits.argmax(-1) == labels).float().mean()}

    def predict(self, model, batch):
        score, index = model(**batch["tokens"]).logits.float().softmax(-1).max(-1)
        texts = [row["text"] for row in batch["rows"]]
        return {"text": texts, "label": [self.labels[each] for each in index.tolist()], "score": score}


if __name__ == "__main__":
    job = ["optimizer=adamw", "optimizer.lr=5e-5", "global_batch_size=16", "max_length.epochs=3"]
    best = ["validate.every=1epochs", "objective.metric=accuracy", "objective.mode=max"]
    run = launcher.train(f"{__file__}:Classifier", *job, *best, *sys.argv[1:])
    print(launcher.evaluate(run, split="test", out="metrics.json"))
    launcher.predict(run, split="test", out="predictions.jsonl")
