"""The jobs that every tool runs: the built-in recipes, with a probe that notes times, losses and the real dtype."""

import argparse
import atexit
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from launcher import Recipe
from launcher.recipes.gpt import Gpt
from launcher.recipes.mnist import Mnist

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
        Path(os.environ["BENCHMARK_FOLDER"], f"probe-{os.getpid()}.json").write_text(json.dumps(facts))


class ProbedMnist(Probed, Mnist):
    pass


class UnvalidatedMnist(ProbedMnist):
    def dataset(self, split: str) -> Any:
        return super().dataset(split) if split == "train" else None


class ProbedGpt(Probed, Gpt):
    pass


class PeerJob:
    """For the other tools: the settings of the recipes' YAML files."""

    def __init__(self) -> None:
        parser = argparse.ArgumentParser()
        for name in ("recipe", "dtype", "device"):
            parser.add_argument(name)
        for name in ("slots", "batches", "tuned"):
            parser.add_argument(name, type=int)
        self.flags = flags = parser.parse_args()
        self.is_mnist = flags.recipe == "mnist"
        self.recipe: Recipe = ProbedMnist(channels_last=bool(flags.tuned)) if self.is_mnist else ProbedGpt()
        self.batch_size = (64 if self.is_mnist else 32) // flags.slots
        self.clip_norm = None if self.is_mnist else 1.0
        torch.manual_seed(0)
        self.model = self.recipe.build_model()

    def optimizer(self) -> torch.optim.Optimizer:
        groups = self.recipe.param_groups(self.model)
        if self.is_mnist:
            return torch.optim.Adadelta(groups, lr=1.0)
        return torch.optim.AdamW(groups, lr=0.005, fused=bool(self.flags.tuned or self.flags.device == "cuda") or None)

    def loader(self, sampler: bool) -> DataLoader:
        dataset: Any = self.recipe.dataset("train")
        pin = self.flags.device == "cuda"
        if sampler:
            return DataLoader(dataset, self.batch_size, sampler=DistributedSampler(dataset), pin_memory=pin)
        return DataLoader(dataset, self.batch_size, shuffle=True, pin_memory=pin)

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        result = self.recipe.loss(model, batch)
        return result[0] if isinstance(result, tuple) else result
