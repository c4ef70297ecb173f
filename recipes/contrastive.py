"""Two encoders that learn which upper half of an MNIST digit belongs to which lower half, with CLIP's loss."""

import math

import torch
from torch import nn
from torch.nn import functional

from launcher import Recipe
from launcher.recipes.arguments import at_least, fraction
from launcher.recipes.digits import Digits, check_digits

Rows = dict[str, torch.Tensor]


class TwoEncoders(nn.Module):
    """One encoder for each half, and the factor that turns their cosine similarities into logits."""

    def __init__(self, width: int, embedding: int, dropout: float) -> None:
        super().__init__()

        def encoder() -> nn.Sequential:
            return nn.Sequential(
                nn.Conv2d(1, width, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(width, width, 3, stride=2, padding=1),
                nn.ReLU(),
                nn.Flatten(),
                nn.Dropout(dropout),
                nn.Linear(width * 7 * 14, embedding),
            )

        self.upper, self.lower = encoder(), encoder()
        self.log_factor = nn.Parameter(torch.tensor(math.log(10.0)))


class Contrastive(Recipe):
    """Each half must find its other half among all the digits of a step, however they are spread over the slots."""

    def __init__(self, width: int = 16, embedding: int = 64, dropout: float = 0.1, data_dir: str | None = None) -> None:
        at_least(1, width=width, embedding=embedding)
        fraction(dropout=dropout)
        self.width, self.embedding, self.dropout, self.data_dir = width, embedding, dropout, data_dir

    def prepare(self) -> None:
        check_digits(self.data_dir)

    def dataset(self, split: str) -> Digits:
        return Digits(self.data_dir, split, mean=0.1307, std=0.3081)

    def build_model(self) -> TwoEncoders:
        return TwoEncoders(self.width, self.embedding, self.dropout)

    def encode(self, model: TwoEncoders, batch: list[torch.Tensor]) -> Rows:
        upper, lower = batch[0].chunk(2, dim=2)
        halves = {"upper": model.upper(upper), "lower": model.lower(lower)}
        return {name: functional.normalize(each.float(), dim=1) for name, each in halves.items()}

    def batch_loss(self, model: TwoEncoders, encoded: Rows) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        factor = model.log_factor.exp().clamp(max=100)
        logits = factor * (encoded["upper"] @ encoded["lower"].T)
        right = torch.arange(len(logits), device=logits.device)
        loss = (functional.cross_entropy(logits, right) + functional.cross_entropy(logits.T, right)) / 2
        return loss, {"accuracy": (logits.argmax(1) == right).float().mean(), "temperature": 1 / factor}

    def predict(self, model: TwoEncoders, batch: list[torch.Tensor]) -> Rows:
        return self.encode(model, batch)
