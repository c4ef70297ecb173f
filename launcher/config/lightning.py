"""The keys of `recipe=lightning`, whose module and loaders decide some of what the config decides elsewhere."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from launcher.config.schema import Config, Scheduler, flatten, show
from launcher.config.targets import has_target
from launcher.errors import Problem

PACKAGE = "launcher.recipes.from_lightning"
COMMAND = "recipe=lightning recipe.module._target_=FILE.py:CLASS recipe.data._target_=FILE.py:CLASS"
OF_THE_LOADER = 0  # `global_batch_size`, until a worker has built the loader
OF_THE_MODULE = {"_target_": f"{PACKAGE}:configure_optimizers"}  # `optimizer`


def is_lightning(target: Any) -> bool:
    return str(target).startswith(PACKAGE)


def for_rules(config: Config) -> Config:
    """The rules take a batch size that is not known yet as large enough. The workers check them again."""
    is_open = config.global_batch_size == OF_THE_LOADER and is_lightning(config.recipe.get("_target_"))
    return replace(config, global_batch_size=2**26) if is_open else config


def check_lightning_keys(config: Config, typed: dict[str, Any]) -> Iterator[Problem]:
    """Finds the keys that would have no effect. `typed` is the part of the config that the command gave."""
    if not is_lightning(config.recipe.get("_target_")):
        return
    for name in ("module", "data"):
        if (value := config.recipe.get(name)) is not None and not has_target(value):
            yield Problem(f"recipe.{name}", "That names no class.", f"Use recipe.{name}._target_=FILE.py:CLASS.")
    if config.scheduler != Scheduler():
        why = "A LightningModule makes its own schedulers, so those keys would have no effect."
        yield Problem("scheduler with recipe=lightning", why, "Set it in the module's configure_optimizers.")
    if config.micro_batch_tokens:
        why = "A LightningModule does not tell the lengths of its examples."
        yield Problem("micro_batch_tokens with recipe=lightning", why, "Give the loader a batch_sampler.")
    for key, default in (("shuffle", True), ("drop_last", False), ("loader.workers", 0)):
        if flatten(typed).get(key) == default:
            what = f"{key}={show(default)} with recipe=lightning"
            yield Problem(what, "The training loader decides that.", "Set it in the DataLoader.")
