"""Direct preference optimization (DPO): trains a language model to prefer one answer to another.

Run it in a folder with train.jsonl and validation.jsonl, whose lines have the texts `prompt`, `chosen` and `rejected`.
Arguments are overrides, as in: python dpo.py slots=4 amp=bf16 recipe.model=my-model
"""

import json
import sys

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import launcher


class Preferences(launcher.Recipe):
    def __init__(self, model="distilbert/distilgpt2", beta=0.1):
        self.name, self.beta, self.tokenizer = model, beta, AutoTokenizer.from_pretrained(model)

    def build_model(self):
        # Both come in eval mode, and keep_eval_mode=true leaves them so. Dropout would add noise to their difference.
        policy, reference = (AutoModelForCausalLM.from_pretrained(self.name).float() for _ in range(2))
        return torch.nn.ModuleDict({"policy": policy, "reference": reference.requires_grad_(False)})

    def dataset(self, split):
        with open(f"{split}.jsonl", encoding="utf-8-sig") as file:
            return [json.loads(line) for line in file if line.strip()]

    def collate(self, rows):
        """All chosen texts, and then all rejected ones. Only the answers and their end tokens have labels."""
        tokens, labels, encode = [], [], self.tokenizer.encode
        for key in ("chosen", "rejected"):
            for row in rows:
                prompt = encode(row["prompt"])
                answer = [*encode(row[key], add_special_tokens=False), self.tokenizer.eos_token_id]
                tokens.append(torch.tensor(prompt + answer))
                labels.append(torch.tensor([-100] * len(prompt) + answer))
        return pad_sequence(tokens, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=-100)

    def count(self, batch):
        return len(batch[0]) // 2  # The loss is a mean over the pairs, and not over the labels.

    def loss(self, model, batch):
        rewards = self.beta * (log_likelihood(model.policy, *batch) - log_likelihood(model.reference, *batch))
        chosen, rejected = rewards.chunk(2)
        return -functional.logsigmoid(chosen - rejected).mean(), {"accuracy": (chosen > rejected).float().mean()}

    def export(self, model, folder):
        model.policy.save_pretrained(folder / "pretrained")
        self.tokenizer.save_pretrained(folder / "pretrained")


def log_likelihood(model, tokens, labels):
    """Of each answer. The padding comes last, where causal attention hides it from every real token."""
    logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits[:, :-1]
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="none")
    return -losses.view(len(tokens), -1).sum(1)


if __name__ == "__main__":
    job = ["optimizer=adamw", "optimizer.lr=1e-6", "global_batch_size=16", "micro_batch_size=4"]
    job += ["keep_eval_mode=true", "checkpoint.frozen=false", "validate.at_start=true"]
    launcher.train(f"{__file__}:Preferences", *job, *sys.argv[1:])
