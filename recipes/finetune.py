"""Fine-tuning a Hugging Face causal language model on text or JSON Lines."""

import importlib.util
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from launcher import Recipe
from launcher.errors import refusal
from launcher.recipes import corpus
from launcher.recipes.arguments import at_least


class Finetune(Recipe):
    """Fine-tunes a causal language model from the Hugging Face Hub or a folder."""

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        data: str | None = None,
        text_field: str = "text",
        context: int = 128,
        validation_tokens: int = 4096,
    ) -> None:
        at_least(1, context=context)
        at_least(0, validation_tokens=validation_tokens)
        if importlib.util.find_spec("transformers") is None:
            why = "It needs the transformers package, which is not installed."
            raise refusal("recipe=finetune", why, "Run: pip install transformers")
        self.model, self.context = model, context
        self.data, self.text_field, self.validation_tokens = data, text_field, validation_tokens

    def prepare(self) -> None:
        print(corpus.describe(self.data, self.tokens))
        # Loading the weights here downloads them once per node, and not once per slot.
        limit = getattr(self.build_model().config, "max_position_embeddings", None)
        if limit and 0 < limit < self.context:
            why = f"{self.model} reads {limit} tokens at most."
            raise refusal(f"recipe.context={self.context}", why, f"Use recipe.context={limit} or less.")

    def dataset(self, split: str) -> corpus.Windows | None:
        return corpus.windows(self.tokens, split, self.context, self.validation_tokens)

    def build_model(self) -> Any:
        # Many models are published in bf16; the launcher sets the precision of training.
        return self.pretrained("AutoModelForCausalLM").float().train()

    def count(self, batch: list[torch.Tensor]) -> int:
        return corpus.count_targets(batch[1])

    def loss(self, model: Any, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        # Padding comes last, where causal attention hides it from every real token.
        logits = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    def summarize(self, means: dict[str, float], predictions: dict[str, torch.Tensor]) -> dict[str, float]:
        return {"perplexity": corpus.perplexity(means["loss"])}

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder / "pretrained")
        self.tokenizer.save_pretrained(folder / "pretrained")

    @cached_property
    def tokenizer(self) -> Any:
        return self.pretrained("AutoTokenizer")

    @cached_property
    def tokens(self) -> np.ndarray:
        tokenizer = self.tokenizer
        encoding = corpus.Encoding(
            name=f"{self.model} {sorted(tokenizer.get_vocab().items())}",
            size=max(tokenizer.get_vocab().values()) + 1,
            encode=lambda text: tokenizer.encode(text, add_special_tokens=False, verbose=False),
            end=tokenizer.eos_token_id,
        )
        return corpus.load_tokens(self.data, self.text_field, encoding)

    def pretrained(self, auto_class: str) -> Any:
        # On a GPU, Transformers would download compiled kernels at the first validation, and fail there when offline.
        os.environ.setdefault("USE_HUB_KERNELS", "0")
        import transformers

        try:
            return getattr(transformers, auto_class).from_pretrained(
                os.path.expanduser(self.model), trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            fix = "Give the name of a causal language model on the Hugging Face Hub, or a folder that holds one."
            raise refusal(f"recipe.model={self.model} cannot be loaded", reason, fix) from None
