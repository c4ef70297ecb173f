"""A generative adversarial network on MNIST: two models, each with its optimizer and its loss scale."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from launcher import Phase, Recipe
from launcher.recipes.arguments import at_least
from launcher.recipes.digits import Digits, check_digits
from launcher.recipes.pictures import save_sheet

Batch = list[torch.Tensor]
LossAndMetrics = tuple[torch.Tensor, dict[str, torch.Tensor]]


class Gan(Recipe):
    """Trains a generator and a discriminator in turn, as two phases of each step."""

    def __init__(self, latent: int = 32, width: int = 256, data_dir: str | None = None) -> None:
        at_least(1, latent=latent, width=width)
        self.latent, self.width, self.data_dir = latent, width, data_dir

    def prepare(self) -> None:
        check_digits(self.data_dir)

    def dataset(self, split: str) -> Digits:
        # From -1 to 1, like the generator's output.
        return Digits(self.data_dir, split, mean=0.5, std=0.5)

    def build_model(self) -> nn.ModuleDict:
        def layers(inputs: int, outputs: int) -> list[nn.Module]:
            hidden = [nn.Linear(inputs, self.width), nn.LeakyReLU(0.2), nn.Linear(self.width, self.width)]
            return [*hidden, nn.LayerNorm(self.width), nn.LeakyReLU(0.2), nn.Linear(self.width, outputs)]

        generator = nn.Sequential(*layers(self.latent, 28 * 28), nn.Tanh(), nn.Unflatten(1, (1, 28, 28)))
        discriminator = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), *layers(28 * 28, 1))
        return nn.ModuleDict({"generator": generator, "discriminator": discriminator})

    def phases(self, model: nn.ModuleDict) -> list[Phase]:
        return [
            Phase("discriminator", model["discriminator"], self.discriminator_loss),
            Phase("generator", model["generator"], self.generator_loss),
        ]

    def discriminator_loss(self, model: nn.ModuleDict, batch: Batch) -> LossAndMetrics:
        images = torch.cat([batch[0], self.fakes(model, batch).detach()])
        real, fake = model["discriminator"](images).float().chunk(2)
        loss = functional.softplus(-real).mean() + functional.softplus(fake).mean()
        return loss, {"fooled": (fake > 0).float().mean()}

    def generator_loss(self, model: nn.ModuleDict, batch: Batch) -> torch.Tensor:
        return functional.softplus(-model["discriminator"](self.fakes(model, batch)).float()).mean()

    def loss(self, model: nn.ModuleDict, batch: Batch) -> LossAndMetrics:
        loss, metrics = self.discriminator_loss(model, batch)
        return loss, {**metrics, "generator_loss": self.generator_loss(model, batch)}

    def fakes(self, model: nn.ModuleDict, batch: Batch) -> torch.Tensor:
        real = batch[0]
        return model["generator"](torch.randn(len(real), self.latent, device=real.device).to(real.dtype))

    def predict(self, model: nn.ModuleDict, batch: Batch) -> dict[str, torch.Tensor]:
        images = {"real": batch[0], "fake": self.fakes(model, batch)}
        return {name: functional.avg_pool2d(each.float(), 4).flatten(1) for name, each in images.items()}

    def summarize(self, means: dict[str, float], predictions: dict[str, torch.Tensor]) -> dict[str, float]:
        """Adversarial losses do not show progress. The Fréchet distance between 7×7 thumbnails does."""
        real, fake = predictions["real"].double(), predictions["fake"].double()
        real_spread, fake_spread = real.T.cov(correction=0), fake.T.cov(correction=0)
        if not fake_spread.isfinite().all():
            return {"distance": float("inf")}
        shared = torch.linalg.eigvals(real_spread @ fake_spread).sqrt().real.sum()
        distance = (real.mean(0) - fake.mean(0)).square().sum() + (real_spread + fake_spread).trace() - 2 * shared
        return {"distance": float(distance)}

    def export(self, model: nn.ModuleDict, folder: Path) -> None:
        noise = torch.randn(64, self.latent, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            samples = model["generator"](noise.to(next(model.parameters())))
        save_sheet((samples + 1) / 2, columns=8, path=folder / "samples.png")
