"""The five jobs of the part `gpu`, which all tools share. They have random weights, and download nothing.

The labels are drawn from a few of the classes or tokens. So the loss falls, and shows whether a tool trains.
"""

from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from launcher import Recipe
from launcher.recipes import mnist
from scripts.bench.clock import Clock, after_launcher_steps

_USED_TOKENS = 64
_TINY_VOCABULARY = 256
_TINY_LAYERS = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": _TINY_VOCABULARY}


class GpuJob(Recipe):
    """A job for fused AdamW with clipping. `tiny` gives a size that a simulated GPU can rehearse."""

    dtype, lr, batch_size, workers = "fp16", 1e-4, 64, 0
    timed_steps, distinct_batches = 20, 32
    gib: float  # an estimate of one process's GPU memory
    packages: tuple[str, ...] = ("transformers",)

    def __init__(self, tiny: bool = False, repeats: int = 1) -> None:
        self.tiny, self.repeats = tiny, repeats
        if tiny:
            self.batch_size, self.timed_steps, self.lr = 16, 2, 1e-2

    def network(self) -> torch.nn.Module:
        raise NotImplementedError

    def examples(self, count: int) -> list[torch.Tensor]:
        raise NotImplementedError

    def new_clock(self) -> Clock:
        return Clock(self.timed_steps, self.repeats)

    def build_model(self) -> torch.nn.Module:
        torch.backends.cudnn.allow_tf32 = False  # For matrix products, it is off already.
        torch.manual_seed(0)
        return self.network()

    def dataset(self, split: str) -> Any:
        """One epoch for the whole run, so that no tool starts its loader a second time."""
        if split != "train":
            return None
        torch.manual_seed(0)
        data = TensorDataset(*self.examples(self.distinct_batches * self.batch_size))
        return Subset(data, [index % len(data) for index in range(self.new_clock().total_steps * self.batch_size)])

    def on_start(self, model: Any) -> None:
        after_launcher_steps(self.new_clock().end_step)


class Mnist(GpuJob):
    """The built-in recipe's network, on digits of the included sample."""

    lr, timed_steps, gib, packages = 1e-3, 200, 1.5, ()

    def network(self) -> torch.nn.Module:
        return (mnist.Mnist(4, 4) if self.tiny else mnist.Mnist()).build_model()

    def examples(self, count: int) -> list[torch.Tensor]:
        digits = mnist.Mnist().dataset("train")
        return default_collate([digits[index] for index in torch.randperm(len(digits))[:count].tolist()])

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


class Bert(GpuJob):
    """BERT-base classifies 16 texts, which are padded to 128 tokens."""

    lr, batch_size, gib = 2e-5, 16, 5

    def network(self) -> torch.nn.Module:
        from transformers import BertConfig, BertForSequenceClassification

        sizes: dict[str, Any] = _TINY_LAYERS | {"intermediate_size": 64} if self.tiny else {}
        sizes["num_labels"] = 16
        return BertForSequenceClassification(BertConfig(**sizes))

    def examples(self, count: int) -> list[torch.Tensor]:
        width = 16 if self.tiny else 128
        mask = (torch.arange(width) < torch.randint(width // 4, width, (count, 1))).long()
        return [torch.randint(1, _USED_TOKENS, (count, width)) * mask, mask, torch.randint(4, (count,))]

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss


class Gpt2(GpuJob):
    """GPT-2 with 124 million parameters, on 4 texts of 1,024 tokens."""

    dtype, batch_size, tokens, gib = "bf16", 4, 1024, 13

    def network(self) -> torch.nn.Module:
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes: dict[str, Any] = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": _TINY_VOCABULARY}
        model: Any = GPT2LMHeadModel(GPT2Config(**sizes) if self.tiny else GPT2Config())
        model.loss_type = "ForCausalLM"  # Otherwise it logs a warning, at which the compiler breaks its graph.
        return model

    def examples(self, count: int) -> list[torch.Tensor]:
        return [torch.randint(_USED_TOKENS, (count, 16 if self.tiny else self.tokens))]

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(input_ids=batch[0], labels=batch[0]).loss


class Lora(Gpt2):
    """LoRA of rank 16 on all linear layers of a Llama with 135 million parameters, on 4 texts of 256 tokens."""

    tokens, gib, packages = 256, 6, ("transformers", "peft")

    def network(self) -> torch.nn.Module:
        from peft import LoraConfig, get_peft_model
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes: dict[str, Any] = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536}
        sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
        if self.tiny:
            sizes = _TINY_LAYERS | {"intermediate_size": 64, "num_key_value_heads": 1, "initializer_range": 0.2}
        llama = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, **sizes))
        return get_peft_model(llama, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


class Resnet(GpuJob):
    """ResNet-50 in `channels_last`, on 64 images of 224 × 224 that three loader workers collate."""

    workers, distinct_batches, gib = 3, 8, 6

    def network(self) -> torch.nn.Module:
        from transformers import ResNetConfig, ResNetForImageClassification

        sizes: dict[str, Any] = {"embedding_size": 8, "hidden_sizes": [32], "depths": [1]} if self.tiny else {}
        sizes["num_labels"] = 1000
        model: Any = ResNetForImageClassification(ResNetConfig(**sizes))
        return model.to(memory_format=torch.channels_last)

    def examples(self, count: int) -> list[torch.Tensor]:
        side = 16 if self.tiny else 224
        return [torch.randn(count, 3, side, side), torch.randint(10, (count,))]

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(pixel_values=batch[0].contiguous(memory_format=torch.channels_last), labels=batch[1]).loss


GPU_JOBS: dict[str, type[GpuJob]] = {"mnist": Mnist, "bert": Bert, "lora": Lora, "resnet": Resnet, "gpt2": Gpt2}
