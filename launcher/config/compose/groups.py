"""Replacing choices such as `optimizer=sgd` by their layers, and finding the recipe's default settings."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from launcher.config.arguments import is_built_in
from launcher.config.hydra.files import GROUPS, ConfigFiles
from launcher.config.lightning import is_lightning
from launcher.config.schema import show
from launcher.config.targets import absolute_target, has_target, source_file, split_target
from launcher.config.tree.layers import TARGETED, Layer, Tree, as_built_in_schedule, merge, stack
from launcher.config.yaml_file import read_yaml
from launcher.errors import nearest, refusal

_DEFAULT_OPTIMIZER = "adamw"
_DEFAULT_RECIPE = "mnist"
_AMP_SPELLINGS = {"on": "default", "true": "default", "fp16": "default", "float16": "default", "bfloat16": "bf16"}


def file_layers(files: ConfigFiles, choices: Sequence[str]) -> list[Layer]:
    """The layers of the files that Hydra would merge."""
    found = files.layers(choices)
    recipe = _defer_recipe(files, [tree for path, tree in found if path.startswith("recipe/")])
    others = [_option(path.partition("/")[0], tree) for path, tree in found if not path.startswith("recipe/")]
    return [*recipe, *expand_choices(files, others)]


def _defer_recipe(files: ConfigFiles, trees: Sequence[Tree]) -> list[Layer]:
    """A recipe option as one layer that only chooses the class. Its other settings are defaults."""
    layers = expand_choices(files, [_option("recipe", tree) for tree in trees])
    target = recipe_target(layers)
    return [Layer({"recipe": {"_target_": target}}, recipe_yaml=layers)] if target else layers


def recipe_target(layers: Sequence[Layer]) -> Any:
    return stack(layers).get("recipe", {}).get("_target_")


def without_other_recipes(layers: Sequence[Layer], target: Any) -> list[Layer]:
    """The layers without the recipes that a later choice replaced. `stack` would drop the chosen one's defaults."""

    def kept(values: Tree) -> Tree:
        return {key: item for key, item in values.items() if key != "recipe" or item.get("_target_", target) == target}

    return [replace(layer, values=kept(layer.values)) for layer in layers]


def _option(group: str, tree: Tree) -> Layer:
    """The layer of a file in the folder of `group`."""
    section = tree[group] if isinstance(tree.get(group), dict) else {}
    if group == "logger" and section and all(map(has_target, section.values())):
        return Layer(tree, group, loggers=())
    if "_target_" in section:
        return Layer(tree, group)
    return Layer(as_built_in_schedule(tree) if group == "scheduler" else tree)


def expand_choices(files: ConfigFiles, layers: Iterable[Layer]) -> list[Layer]:
    """Replaces each `group: name` by the option's own layers, or by a `_target_`."""
    expanded = []
    for layer in layers:
        # Choices are taken out first: a dotted key beside one, such as `optimizer.lr`, would take its place.
        choices = {group: layer.values[group] for group in GROUPS if not isinstance(layer.values.get(group, {}), dict)}
        values = merge({}, {key: value for key, value in layer.values.items() if key not in choices})
        for group, choice in choices.items():
            expanded += _choose(files, group, choice)
        for group in TARGETED:
            if isinstance(values.get(group, {}).get("_target_"), str):
                values[group]["_target_"] = absolute_target(values[group]["_target_"])
        if values.get("callbacks") is not None:
            values["callbacks"] = _callback_sections(values["callbacks"])
        expanded.append(replace(layer, values=values))
    return expanded


def _callback_sections(callbacks: Any) -> Tree:
    """With absolute targets. `callbacks.teacher=my.py:Teacher` is short for the section with that `_target_`."""
    if not isinstance(callbacks, dict):
        fix = "Give each a name, as in +callbacks.teacher._target_=my.py:Teacher."
        raise refusal("callbacks", "callbacks is a section, with one entry per callback.", fix)
    sections = {str(name): {"_target_": each} if isinstance(each, str) else each for name, each in callbacks.items()}
    for section in sections.values():
        if isinstance(section, dict) and isinstance(section.get("_target_"), str):
            section["_target_"] = absolute_target(section["_target_"])
    return sections


def _choose(files: ConfigFiles, group: str, choice: Any) -> list[Layer]:
    if group == "logger" and isinstance(choice, list):
        return _choose_loggers(files, choice)
    name = show(choice)
    if group in ("amp", "logger", "prune") and name.lower() in ("off", "false", "null", "none"):
        if group == "logger":
            return [Layer({"logger": {"_target_": None}})]
        name = "none"
    elif choice is None:
        return []
    options = files.options(group)
    if group == "amp" and name not in options:
        name = _AMP_SPELLINGS.get(name.lower(), name)
    option = next((option for option in options if option in (name, name.lower())), None)
    if option is not None and group == "recipe":
        return _defer_recipe(files, files.option(group, option))
    if option is not None:
        return expand_choices(files, [_option(group, tree) for tree in files.option(group, option)])
    if group in TARGETED and re.search(r"[.:]|\$\{", name):
        return [Layer({group: {"_target_": absolute_target(name)}})]
    guess = nearest(name, options)
    other = ", or FILE.py:CLASS or MODULE:CLASS" if group in TARGETED else ""
    fix = f"Did you mean {group}={guess}?" if guess else "Use one of those."
    if group == "amp" and re.fullmatch(r"[Oo0][0-3]", name):
        fix = f"Did you mean amp.level=O{name[1]}?"
    if group == "amp" and name.lower() in ("fp32", "float32"):
        fix = "For fp32 use amp=none."
    raise refusal(f"{group}={name}", f"{group} is one of {', '.join(options)}{other}.", fix)


def _choose_loggers(files: ConfigFiles, choices: list[Any]) -> list[Layer]:
    """`logger=[a,b]` as one layer, which has each logger under the name of its option or of its class."""
    named: Tree = {}
    for choice in choices:
        chosen = stack(expand_choices(files, [Layer({"logger": choice})])).get("logger", {})
        if has_target(chosen):
            is_option = isinstance(choice, str) and not re.search(r"[.:]", choice)
            chosen = {(choice if is_option else split_target(str(chosen["_target_"]))[1]).lower(): chosen}
        for name, spec in chosen.items():
            if name in named:
                fix = "List it once. For two of a kind, give each a name: logger.NAME._target_=CLASS."
                raise refusal("the list of loggers", f"It has {name} twice.", fix)
            if has_target(spec):
                named[name] = spec
    return [Layer({"logger": named}, "logger", tuple(named))]


def default_layers(files: ConfigFiles, chosen: Sequence[Layer]) -> list[Layer]:
    """The layers that go below the `chosen` ones: the default optimizer, and the recipe's YAML."""
    given = stack(chosen)
    if given.get("script"):
        return []
    layers = _choose(files, "optimizer", _DEFAULT_OPTIMIZER)
    target = given.get("recipe", {}).get("_target_")
    if not target:
        return layers + _recipe_yaml(_choose(files, "recipe", _DEFAULT_RECIPE))
    if not isinstance(target, str):
        raise refusal(
            f"recipe._target_={show(target)}", "That is not a class name.", "Use FILE.py:CLASS or MODULE:CLASS."
        )
    option = _recipe_yaml(chosen)
    return [*layers, *_class_defaults(files, target), *(option if recipe_target(option) == target else [])]


def _recipe_yaml(layers: Sequence[Layer]) -> list[Layer]:
    """The layers of the last option of `recipe` that these choose."""
    return next((list(layer.recipe_yaml) for layer in reversed(layers) if layer.recipe_yaml), [])


def _class_defaults(files: ConfigFiles, target: str) -> list[Layer]:
    """A built-in recipe's option, or the YAML beside the source of any other."""
    if is_built_in(target):
        name = "lightning" if is_lightning(target) else split_target(target)[0].rpartition(".")[2]
        return _recipe_yaml(_choose(files, "recipe", name)) if name in files.options("recipe") else []
    source = source_file(target)
    for beside in (source.with_suffix(".yaml"), source.with_suffix(".yml")) if source else ():
        if beside.is_file():
            own = [read_yaml(beside)]
            if "defaults" in own[0]:
                nearby = ConfigFiles([beside.parent], [beside.name])
                own = [tree for _, tree in nearby.layers([])]
                files.packages |= nearby.packages
            for tree in own:
                if isinstance(tree.get("recipe"), dict):
                    tree["recipe"]["_target_"] = target
            return expand_choices(files, map(Layer, own))
    return []
