import os
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.data import DataLoader

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def token_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "amp-launcher"


@pytest.fixture(autouse=True)
def always_one_thread(one_thread):
    """Every test in this folder uses `one_thread`."""


@pytest.fixture
def full_mnist():
    if "MNIST_DIR" not in os.environ:
        pytest.skip("set MNIST_DIR to a folder with the full MNIST files")
    return Path(os.environ["MNIST_DIR"])


class PlainLoop:
    """A built-in recipe on its YAML's settings, trained without the launcher."""

    def __init__(self, name, **arguments):
        self.config = yaml.safe_load((CHECKOUT / "conf" / "recipe" / f"{name}.yaml").read_text())
        self.arguments = dict(self.config["recipe"])
        module, _, attribute = self.arguments.pop("_target_").partition(":")
        self.recipe = getattr(import_module(module), attribute)(**self.arguments | arguments)
        torch.manual_seed(0)

    def start(self):
        self.recipe.prepare()
        self.model = self.recipe.build_model()
        return self

    def train(self, batches, **optimizer):
        settings = self.config["optimizer"] | optimizer
        build = getattr(torch.optim, settings.pop("_target_").removeprefix("torch.optim."))
        phases = [
            (phase, build(each.parameters() if isinstance(each, torch.nn.Module) else each, **settings))
            for phase in self.recipe.phases(self.model)
            for each in [phase.parameters]
        ]
        size, collate = self.config["global_batch_size"], self.recipe.collate
        loader = DataLoader(self.recipe.dataset("train"), size, shuffle=True, collate_fn=collate)
        stream = (batch for _ in range(batches) for batch in loader)
        self.model.train()
        for _, batch in zip(range(batches), stream, strict=False):
            for phase, optimizer in phases:
                optimizer.zero_grad()
                result = phase.loss(self.model, batch)
                (result[0] if isinstance(result, tuple) else result).backward()
                optimizer.step()
        return self

    @torch.no_grad()
    def validate(self):
        dataset = self.recipe.dataset("validation")
        batch = next(iter(DataLoader(dataset, len(dataset), collate_fn=self.recipe.collate)))
        result = self.recipe.loss(self.model.eval(), batch)
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        means = {name: float(value) for name, value in {"loss": loss, **metrics}.items()}
        return means | self.recipe.summarize(means, self.recipe.predict(self.model, batch))


@pytest.fixture
def plain_loop():
    return PlainLoop
