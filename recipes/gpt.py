"""A small transformer language model over the bytes of a text."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from launcher import Recipe, refusal
from launcher.recipes import corpus
from launcher.recipes.arguments import at_least, fraction
from launcher.recipes.sources import Source, Sources


class Block(nn.Module):
    """A pre-norm transformer block: causal self-attention, then an MLP."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        query, key, value = self.query_key_value(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.dropout(self.project(attended.transpose(1, 2).flatten(2)))
        return states + self.dropout(self.mlp(states))


class Transformer(nn.Module):
    """A decoder-only transformer that gives the logits of the next byte."""

    def __init__(self, layers: int, width: int, heads: int, context: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(corpus.BYTES.size, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, corpus.BYTES.size))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))


class Gpt(Recipe):
    """Trains a `Transformer` from scratch to predict the next byte of a text."""

    def __init__(
        self,
        data: str | None = None,
        text_field: str = "text",
        layers: int = 2,
        width: int = 64,
        heads: int = 4,
        context: int = 64,
        dropout: float = 0.0,
        validation_tokens: int = 32768,
        version: int = 2,
    ) -> None:
        at_least(1, layers=layers, width=width, heads=heads, context=context)
        at_least(0, validation_tokens=validation_tokens)
        fraction(dropout=dropout)
        if width % heads:
            raise refusal(
                f"recipe.width={width} with recipe.heads={heads}",
                "The heads share the width equally.",
                f"Use a multiple of {heads}, such as recipe.width={width + -width % heads}.",
            )
        self.data, self.text_field, self.validation_tokens = data, text_field, validation_tokens
        self.layers, self.width, self.heads, self.context, self.dropout = layers, width, heads, context, dropout
        self.version, self._sources = version, Sources(data, validation_tokens, version)

    def prepare(self) -> None:
        for source in [self._sources.find("train"), *self._sources.others()]:
            print(corpus.describe(source, self._tokens(source)))

    def dataset(self, split: str) -> corpus.Windows | None:
        return corpus.text_dataset(self._sources, split, self._tokens, self.context)

    def _tokens(self, source: Source | None) -> np.ndarray:
        return corpus.load_tokens(source, self.text_field, corpus.BYTES)

    def build_model(self) -> nn.Module:
        return Transformer(self.layers, self.width, self.heads, self.context, self.dropout)

    def param_groups(self, model: nn.Module) -> list[dict]:
        matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        gains_and_biases = [parameter for parameter in model.parameters() if parameter.ndim == 1]
        return [{"params": matrices}, {"params": gains_and_biases, "weight_decay": 0.0}]

    def count(self, batch: list[torch.Tensor]) -> int:
        return corpus.count_targets(batch[1])

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        # Summed over many tokens, an fp16 loss would overflow.
        return functional.cross_entropy(model(inputs).flatten(0, 1).float(), targets.flatten())

    def summarize(self, means: dict[str, float], predictions: dict[str, torch.Tensor]) -> dict[str, float]:
        return {"perplexity": corpus.perplexity(means["loss"])}
