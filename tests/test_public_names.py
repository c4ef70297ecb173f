"""What released programs may use. Add to `data/public-names.txt` when a release adds a name; never remove a line."""

import dataclasses
import importlib
import inspect
from pathlib import Path

from launcher.config.schema import Config, flatten

PACKAGES = ("launcher", "launcher.compare", "launcher.testing")
# Saved configs name the loggers and the recipes, and a copy of a built-in recipe imports the rest.
IMPORTED_BY_PATH = {
    "launcher.config.text": ["encoding_of"],
    "launcher.errors": ["refusal"],
    "launcher.recipes.arguments": ["at_least", "fraction"],
    "launcher.recipes.digits": ["Digits", "check_digits"],
    "launcher.recipes.finetune": ["Finetune"],
    "launcher.recipes.contrastive": ["Contrastive"],
    "launcher.recipes.gan": ["Gan"],
    "launcher.recipes.gpt": ["Gpt"],
    "launcher.recipes.lora": ["Lora"],
    "launcher.recipes.mnist": ["Mnist"],
    "launcher.recipes.pairs": ["PairEncoder", "Pairs", "collate_pairs", "load_pairs"],
    "launcher.recipes.pictures": ["save_sheet"],
    "launcher.recipes.texts": ["documents", "find_files", "is_json_lines", "manual", "text_pairs"],
    "launcher.runs.logged.png": ["encode_png"],
    "launcher.runs.loggers.mlflow": ["MLflow"],
    "launcher.runs.loggers.tensorboard": ["TensorBoard"],
    "launcher.runs.loggers.wandb": ["WandB"],
}
# Users get these from the launcher, and never call their constructors.
MADE_BY_THE_LAUNCHER = ("Progress", "Step", "Team")


def parameters(function):
    def show(parameter):
        default = parameter.default
        default = default.__name__ if inspect.isfunction(default) else default
        return str(parameter.replace(annotation=parameter.empty, default=default))

    kinds = {"POSITIONAL_ONLY": "positional ", "KEYWORD_ONLY": "keyword "}
    listed = inspect.signature(function).parameters.values()
    return [
        f"{kinds.get(each.kind.name, '')}{show(each)}" + ("" if each.kind.name == "KEYWORD_ONLY" else f" #{place}")
        for place, each in enumerate(listed)
    ]


def describe(path, value):
    yield path
    is_builtin_error = inspect.isclass(value) and issubclass(value, Exception) and "__init__" not in vars(value)
    if callable(value) and not is_builtin_error and path.rpartition(".")[2] not in MADE_BY_THE_LAUNCHER:
        yield from (f"{path}({parameter})" for parameter in parameters(value))
    if inspect.isclass(value):
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        own = [name for kind in value.__mro__ if kind.__module__.startswith("launcher") for name in vars(kind)]
        for name in dict.fromkeys([*fields, *own]):
            if not name.startswith("_"):
                yield from describe(f"{path}.{name}", None if name in fields else getattr(value, name))


def public_names():
    exported = {name: importlib.import_module(name).__all__ for name in PACKAGES}
    for module, names in (exported | IMPORTED_BY_PATH).items():
        for name in names:
            yield from describe(f"{module}.{name}", getattr(importlib.import_module(module), name))
    yield from (f"config key {key}" for key in flatten(Config()))


def test_every_released_name_and_argument_is_still_there():
    released = (Path(__file__).parent / "data/public-names.txt").read_text().splitlines()
    assert len(released) > 300 and sorted(set(released) - set(public_names())) == []
