"""Building a job in this process, for the tools that look at its model and do not train."""

from dataclasses import replace

from launcher.api.recipe import Recipe
from launcher.build.engine import build_engine
from launcher.config.schema import Config
from launcher.data.recipe_data import RecipeData
from launcher.distributed.context import open_context
from launcher.engine.engine import Engine
from launcher.launch.placement import place
from launcher.launch.plan import Plan
from launcher.launch.worker import check_recipe
from launcher.training.hooks.caller import HookCaller


def placed_for_one_process(config: Config) -> Config:
    """The config keeps its slots, so that the micro-batches have the job's size."""
    placed = place(replace(config, slots=1))
    return replace(placed, slots=config.slots if config.slots != "auto" else 1, compile=False)


def build_in_process(config: Config, scratch: str) -> tuple[Recipe, Engine, RecipeData]:
    """The job as it is before its first forward pass. `scratch` stands for the run folder."""
    recipe = check_recipe(Plan(config))
    recipe.prepare()
    engine, data = build_engine(recipe, config, open_context(config.device, None))
    # The loss may use what these hooks prepare.
    hooks = HookCaller(recipe, engine)
    hooks.run.folder = scratch
    hooks.start(data)
    hooks.run.step = 1
    hooks.call("before_step")
    return recipe, engine, data
