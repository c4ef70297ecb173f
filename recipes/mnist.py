"""A small convolutional network on MNIST, with the settings of Determined's example."""

import torch
from torch import nn
from torch.nn import functional

from launcher import Recipe
from launcher.recipes.arguments import at_least, fraction
from launcher.recipes.digits import Digits, check_digits


class Mnist(Recipe):
    """Trains a convolutional network to classify MNIST digits."""

    def __init__(
        self,
        n_filters1: int = 32,
        n_filters2: int = 64,
        dropout1: float = 0.25,
        dropout2: float = 0.5,
        data_dir: str | None = None,
        channels_last: bool = False,
    ) -> None:
        at_least(1, n_filters1=n_filters1, n_filters2=n_filters2)
        fraction(dropout1=dropout1, dropout2=dropout2)
        self.n_filters1, self.n_filters2 = n_filters1, n_filters2
        self.dropout1, self.dropout2 = dropout1, dropout2
        self.data_dir = data_dir
        self.channels_last = channels_last

    def prepare(self) -> None:
        check_digits(self.data_dir)

    def dataset(self, split: str) -> Digits:
        return Digits(self.data_dir, split, mean=0.1307, std=0.3081)

    def build_model(self) -> nn.Module:
        model = nn.Sequential(
            nn.Conv2d(1, self.n_filters1, 3),
            nn.ReLU(),
            nn.Conv2d(self.n_filters1, self.n_filters2, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Dropout(self.dropout1),
            nn.Flatten(),
            nn.Linear(self.n_filters2 * 12 * 12, 128),
            nn.ReLU(),
            nn.Dropout(self.dropout2),
            nn.Linear(128, 10),
        )
        if self.channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        images, labels = batch
        logits = model(images)
        return functional.cross_entropy(logits, labels), {"accuracy": (logits.argmax(1) == labels).float().mean()}

    def predict(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        probability, digit = model(batch[0]).float().softmax(1).max(1)
        return {"prediction": digit, "probability": probability, "label": batch[1]}
