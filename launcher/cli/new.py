"""`python -m launcher new NAME`: a recipe and its config to start from."""

import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from launcher.cli.options import Parser
from launcher.config.compose.quoting import shell_override
from launcher.errors import refusal

_RECIPE = '''\
"""A recipe for amp-launcher. Replace the data, the model and the loss with your own."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

import launcher


class CLASS(launcher.Recipe):
    def __init__(self, width: int = 64) -> None:  # set with recipe.width=128
        self.width = width

    def dataset(self, split: str) -> Dataset | None:
        """Points in the plane, labelled by whether they lie near the origin. Return None to skip validation."""
        size, seed = (8192, 0) if split == "train" else (1024, 1)
        points = torch.randn(size, 2, generator=torch.Generator().manual_seed(seed))
        return TensorDataset(points, (points.norm(dim=1) < 1.2).long())

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(2, self.width), nn.ReLU(), nn.Linear(self.width, 2))

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The mean loss, and other means by name. Validation uses it too."""
        points, labels = batch
        logits = model(points)
        return functional.cross_entropy(logits, labels), {"accuracy": (logits.argmax(1) == labels).float().mean()}
'''
_CONFIG = """\
# Defaults for the recipe beside this file. The command line overrides them; `--cfg job` prints every key.
defaults:
  - optimizer: adamw

recipe:
  width: 64
optimizer:
  lr: 0.01
global_batch_size: 64
max_length:
  epochs: 2
validate:
  every: 1epochs
"""


def main(arguments: list[str]) -> int:
    parser = Parser("new", "Writes NAME.py and NAME.yaml: a recipe and its config, which run as they are.")
    parser.add_argument("name", metavar="NAME", help="such as my_net, or models/my_net")
    given = Path(parser.parse_args(arguments).name.removesuffix(".py"))
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,99}", given.name):
        raise refusal(
            f"the name {given.name!r}",
            "A class name cannot be made from it.",
            "Use a letter, then letters, digits, _ or -.",
        )
    recipe, config = given.with_suffix(".py"), given.with_suffix(".yaml")
    for path in (recipe, config):
        if path.exists():
            raise refusal(f"new {given}", f"{path} exists already.", "Choose another name, or move it away.")
    # Python would import the new file in the place of that module.
    if given.name in (*sys.stdlib_module_names, "launcher") or PathFinder.find_spec(given.name, sys.path[1:]):
        raise refusal(
            f"the name {given.name}", "A Python module has that name.", f"Use another, such as my_{given.name}."
        )
    name = "".join(word[:1].upper() + word[1:] for word in re.split("[_-]", given.name))
    name += "Recipe" if name in ("Dataset", "TensorDataset", "None", "True", "False") else ""
    try:
        recipe.parent.mkdir(parents=True, exist_ok=True)
        recipe.write_text(_RECIPE.replace("CLASS", name), encoding="utf-8")
        config.write_text(_CONFIG, encoding="utf-8")
    except OSError as error:
        raise refusal(f"{error.filename} cannot be written", f"{error.strerror}.", "Choose another folder.") from None
    print(f"Wrote {recipe} and {config}. Train it with:")
    print(f"  python -m launcher {shell_override('recipe', f'{recipe}:{name}')} slots=2")
    return 0
