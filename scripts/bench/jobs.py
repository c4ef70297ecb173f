"""The jobs that every tool runs: the built-in recipes, with a probe that notes times, losses and the real dtype."""

import argparse
import atexit
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from launcher import Recipe
from launcher.recipes.gpt import Gpt
from launcher.recipes.mnist import Mnist
from launcher.recipes.texts import manual
from scripts.bench.measure import RATES

PRETRAINED = "distilbert/distilgpt2"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Probed(Recipe):
    def build_model(self) -> torch.nn.Module:
        model = super().build_model()
        self.times: list[float] = []
        self.losses: list[torch.Tensor] = []
        layer = next(module for module in model.modules() if isinstance(module, torch.nn.Linear))

        def note_dtype(_: Any, __: Any, output: torch.Tensor) -> None:
            self.dtype = next(name for name, dtype in DTYPES.items() if dtype == output.dtype)
            hook.remove()

        hook = layer.register_forward_hook(note_dtype)
        atexit.register(self.write)
        return model

    def loss(self, model: Any, batch: Any) -> Any:
        started = time.time()
        result = super().loss(model, batch)
        if model.training:
            self.times.append(started)
            self.losses.append((result[0] if isinstance(result, tuple) else result).detach())
        return result

    def write(self) -> None:
        facts = {"times": self.times, "loss": float(torch.stack(self.losses[-10:]).float().mean()), "dtype": self.dtype}
        facts["gpu_memory"] = torch.accelerator.max_memory_allocated() / 2**30 if self.losses[-1].is_cuda else 0
        Path(os.environ["BENCHMARK_FOLDER"], f"probe-{os.getpid()}.json").write_text(json.dumps(facts))


class ProbedMnist(Probed, Mnist):
    pass


class UnvalidatedMnist(ProbedMnist):
    def dataset(self, split: str) -> Any:
        return super().dataset(split) if split == "train" else None


class ProbedGpt(Probed, Gpt):
    pass


class Pretrained(Recipe):
    """Fine-tunes all 82 million parameters of DistilGPT2 on Python's manual."""

    def __init__(self, context: int = 64) -> None:
        self.context = context

    def build_model(self) -> torch.nn.Module:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(PRETRAINED).train()

    def dataset(self, split: str) -> Any:
        from transformers import AutoTokenizer

        if split != "train":
            return None
        text = "\n".join(piece for document in manual() for piece in document)
        tokens = torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids)
        return TensorDataset(tokens.unfold(0, self.context, min(64, self.context)))

    def loss(self, model: Any, batch: Any) -> Any:
        return model(input_ids=batch[0], labels=batch[0], use_cache=False).loss


class ProbedPretrained(Probed, Pretrained):
    pass


class PeerJob:
    """For the other tools: the settings of the recipes' YAML files."""

    def __init__(self) -> None:
        parser = argparse.ArgumentParser()
        for name in ("recipe", "dtype", "device"):
            parser.add_argument(name)
        for name in ("slots", "batches", "tuned", "examples", "tokens"):
            parser.add_argument(name, type=int)
        self.flags = flags = parser.parse_args()
        self.is_mnist = flags.recipe == "mnist"
        self.recipe: Recipe = ProbedMnist(channels_last=bool(flags.tuned)) if self.is_mnist else ProbedGpt()
        if flags.recipe == "pretrained":
            self.recipe = ProbedPretrained(flags.tokens)
        self.batch_size = flags.examples // flags.slots
        self.clip_norm = None if self.is_mnist else 1.0
        torch.manual_seed(0)
        self.model = self.recipe.build_model()

    def optimizer(self) -> torch.optim.Optimizer:
        groups = self.recipe.param_groups(self.model)
        if self.is_mnist:
            return torch.optim.Adadelta(groups, lr=1.0)
        return torch.optim.AdamW(groups, lr=RATES[self.flags.recipe], fused=True)

    def loader(self, sampler: bool) -> DataLoader:
        dataset: Any = self.recipe.dataset("train")
        pin = self.flags.device == "cuda"
        if sampler:
            return DataLoader(dataset, self.batch_size, sampler=DistributedSampler(dataset), pin_memory=pin)
        return DataLoader(dataset, self.batch_size, shuffle=True, pin_memory=pin)

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        result = self.recipe.loss(model, batch)
        return result[0] if isinstance(result, tuple) else result
