"""The jobs that every tool runs: the built-in recipes, with a probe that notes times, losses and the real dtype."""

import atexit
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from launcher import Recipe
from launcher.recipes.gpt import Gpt
from launcher.recipes.mnist import Mnist
from launcher.recipes.texts import manual
from scripts.bench.gpu_jobs import GPU_JOBS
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


@dataclass(frozen=True)
class PeerJob:
    """A job as the other tools run it. They call `end_step(loss)` after each step."""

    recipe: Recipe
    model: torch.nn.Module
    dtype: str
    device: str
    slots: int
    batches: int
    batch_size: int
    lr: float | None  # AdamW's, which comes with clipping. None means Adadelta.
    workers: int = 0
    shuffle: bool = True
    compile_mode: str | None = None
    end_step: Callable[[torch.Tensor], None] = lambda loss: None

    @property
    def clip_norm(self) -> float | None:
        return None if self.lr is None else 1.0

    def optimizer(self) -> torch.optim.Optimizer:
        groups = self.recipe.param_groups(self.model)
        if self.lr is None:
            return torch.optim.Adadelta(groups, lr=1.0)
        return torch.optim.AdamW(groups, lr=self.lr, fused=True)

    def loader(self, sampler: bool) -> DataLoader:
        dataset: Any = self.recipe.dataset("train")
        order: Any = {"sampler": DistributedSampler(dataset)} if sampler else {"shuffle": self.shuffle}
        return DataLoader(dataset, self.batch_size, num_workers=self.workers, pin_memory=self.device == "cuda", **order)

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        result = self.recipe.loss(model, batch)
        return result[0] if isinstance(result, tuple) else result


def peer_job() -> PeerJob:
    """The job that the command line names. `measure.command` and `gpu.command` write those arguments."""
    return _gpu_job(*sys.argv[2:]) if sys.argv[1] == "gpu" else _recipe_job(*sys.argv[1:4], *map(int, sys.argv[4:]))


def _recipe_job(*arguments: Any) -> PeerJob:
    """It has the settings of the recipe's YAML file."""
    name, dtype, device, slots, batches, tuned, examples, tokens = arguments
    recipes = {"mnist": ProbedMnist(channels_last=bool(tuned)), "gpt": ProbedGpt()}
    recipe = recipes.get(name) or ProbedPretrained(tokens)
    torch.manual_seed(0)
    return PeerJob(recipe, recipe.build_model(), dtype, device, slots, batches, examples // slots, RATES.get(name))


def _gpu_job(name: str, size: str, repeats: str, compile_mode: str | None = None) -> PeerJob:
    job = GPU_JOBS[name](size == "tiny", int(repeats))
    clock = job.new_clock()
    settings = job.dtype, "cuda", 1, clock.total_steps, job.batch_size, job.lr, job.workers
    return PeerJob(job, job.build_model(), *settings, shuffle=False, compile_mode=compile_mode, end_step=clock.end_step)
