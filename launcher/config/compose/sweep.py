"""Running Hydra's sweepers and launchers. They choose each job's overrides, and `compose` makes its config."""

import copy
import itertools
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from hydra_plugins.amp_launcher_slots import SlotLauncher
from launcher.config.compose.completion import require_local
from launcher.config.compose.composer import (
    Request,
    hydra_errors,
    is_hydra_choice,
    merge_layers,
    open_files,
    parse_overrides,
    reason_of,
)
from launcher.config.compose.own_values import with_own_values
from launcher.config.hydra.files import ConfigFiles, HydraCallbacks
from launcher.config.hydra.job import SweepCallbacks
from launcher.config.hydra.settings import (
    notes_on_unused_settings,
    override_dirname,
    overrides_for_direction,
    read_direction,
)
from launcher.config.schema import flatten, show
from launcher.config.secrets import escape, shown_values
from launcher.config.tree.layers import is_own_key
from launcher.config.tree.references import referred_keys
from launcher.errors import Refusal, TrainingError, refusal

MAX_JOBS = 10_000
# Users' files may also name the class of Hydra's own Optuna plugin, whose place our search takes.
_OPTUNA_TARGETS = ("launcher.sweep.search.Search", "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper")

_POOL = f"{SlotLauncher.__module__}.{SlotLauncher.__name__}"
_NO_LOGGING = {"version": 1, "root": None, "disable_existing_loggers": False}
_EXTRAS = {"submitit": "hydra-submitit-launcher"}


class _SweepJobLoader(ConfigFiles):
    """A loader that only passes a job's overrides on. Hydra's composition would reject many that are valid here."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master_config)
        OmegaConf.copy_cache(master_config, config)
        OmegaConf.set_readonly(config.hydra, None)
        with open_dict(config.hydra):
            config.hydra.overrides.task = [text.replace("${", "\\${") for text in sweep_overrides]
            config.hydra.output_subdir, config.hydra.job_logging = None, _NO_LOGGING
            # The job applies `chdir` and `env_set` itself. Only the values of `env_copy` must come from here.
            config.hydra.job.chdir, config.hydra.sweep.subdir = False, "."
            config.hydra.job.env_set = {name: config.hydra.job.env_set[name] for name in config.hydra.job.env_copy}
        return config


def overrides_of_job() -> list[str]:
    """The current job's overrides, in a job that another Hydra launcher plugin has started."""
    return list(HydraConfig.get().overrides.task)


def first_value(override: Override, files: ConfigFiles) -> str:
    """The override as it is typed, or if it is a sweep, with only its first value."""
    if not override.is_sweep_override():
        return str(override.input_line)
    override.config_loader, value = files, override.value()
    first = value.start if isinstance(value, IntervalSweep) else next(override.sweep_string_iterator(), "null")
    return f"{override.get_key_element()}={first}"


def determined_overrides(request: Request) -> list[str]:
    """The overrides that a sweep still needs to be the search in its `determined=` file, if there is one."""
    overrides = parse_overrides(request.overrides)
    if any(item.key_or_group == "determined" and item.is_sweep_override() for item in overrides):
        return []
    try:
        with hydra_errors():
            files, _ = open_files(request, overrides)
            # The sweeper's keys may not exist before the file has chosen the sweeper.
            own = [item for item in overrides if not item.key_or_group.startswith(("hydra.sweeper", "hydra/sweeper"))]
            search = merge_layers(replace(request, overrides=[first_value(item, files) for item in own]), []).search
    except Refusal:
        return []  # The checks of the jobs report it.
    if search is None:
        return []
    with suppress(Refusal):
        # The user's files may have a sweeper or ranges too.
        sweep = HydraSweep(request)
        return search.overrides([*overrides, *sweep.sweeper_overrides()], sweep.searches)
    return search.overrides(overrides)


class HydraSweep:
    """Hydra's part of one sweep: its settings, its sweeper and its launcher.

    `shared` has the overrides that every job gets besides its own, and `own_overrides` those of Hydra's own settings.
    `folder` is the sweep's folder, if one was given.
    """

    def __init__(self, request: Request) -> None:
        overrides = parse_overrides(request.overrides)
        files, _ = open_files(request, overrides)
        self._loader = _SweepJobLoader.__new__(_SweepJobLoader)
        vars(self._loader).update(vars(files))
        for_hydra = [item for item in overrides if is_hydra_choice(files, item) and not item.is_sweep_override()]
        named = [item for item in overrides if item.key_or_group == "run_dir"]
        self._arguments = [item for item in overrides if item not in for_hydra and item not in named]
        self._typed = [str(item.input_line) for item in for_hydra]
        self.shared = [text for text in self._typed if not text.lstrip("+~").startswith(("hydra.", "hydra/"))]
        self.own_overrides = [text for text in self._typed if text not in self.shared]
        try:
            with hydra_errors():
                self._config = self._loader.hydra_node(self._typed, RunMode.MULTIRUN)
                HydraConfig.instance().set_config(self._config)
                given = OmegaConf.to_container(self._config.hydra.sweep)["dir"]  # type: ignore[index, call-overload]
                if any(is_own_key(key[0]) for key in referred_keys(given)):
                    self._set_folder_from_own_keys(request, given)
                self.folder = None if given.startswith("multirun/${now:") else str(self._config.hydra.sweep.dir)
                self._check_size()
                if self.uses_optuna and (direction := read_direction(self._config)):
                    tree = merge_layers(replace(request, overrides=self.example_overrides()), []).tree
                    self.shared += overrides_for_direction(direction, tree)
                self._other: Any = (
                    None if self._config.hydra.launcher._target_ == _POOL else self._config.hydra.launcher
                )
                self.notes = list(notes_on_unused_settings(self._config))
        except Refusal as error:
            missing = next((extra for extra in _EXTRAS if f"={extra}" in error.problems[0].what), None)
            if missing is None or "no such config" not in error.problems[0].why:
                raise
            fix = f"Run: pip install {_EXTRAS[missing]}"
            raise refusal(error.problems[0].what, "That plugin is not installed, or has no such option.", fix) from None
        if any(item.is_sweep_override() for item in named):
            raise refusal(
                "a sweep over run_dir", "A sweep has one folder, with a subfolder per job.", "Give one run_dir."
            )
        self.folder = str(named[-1].value()) if named else self.folder
        require_local("run_dir" if named else "hydra.sweep.dir", self.folder)

    def _set_folder_from_own_keys(self, request: Request, folder: str) -> None:
        """For a `hydra.sweep.dir` such as `${paths.logs}/sweeps`. A swept group counts with its first option."""
        groups = [item for item in self._arguments if item.is_sweep_override() and is_hydra_choice(self._loader, item)]
        first = [first_value(item, self._loader) for item in groups]
        tree = merge_layers(replace(request, overrides=[*self.fixed_overrides(), *first]), []).tree
        with read_write(self._config.hydra):
            self._config.hydra.sweep.dir = with_own_values(folder, tree)

    @property
    def uses_pool(self) -> bool:
        """Whether the jobs run in our slot pool. Hydra's basic launcher is served by it too, one job at a time."""
        return self._other is None or self._other._target_.endswith(".BasicLauncher")

    @property
    def searches(self) -> bool:
        return not self._config.hydra.sweeper._target_.endswith(".BasicSweeper")

    @property
    def uses_optuna(self) -> bool:
        return self._config.hydra.sweeper._target_ in _OPTUNA_TARGETS

    @property
    def config(self) -> DictConfig:
        return self._config

    def pool_settings(self) -> tuple[Any, Any]:
        """`max_jobs` and `fail_fast`, not yet checked."""
        if self._other is not None:
            return 1 if self.uses_pool else None, False
        with hydra_errors():
            return self._config.hydra.launcher.max_jobs, self._config.hydra.launcher.fail_fast

    def require_all_jobs_at_once(self) -> None:
        """Refuses a sweeper that waits for final results before it gives more jobs. That leaves no room for pruning."""
        sweeper = self._config.hydra.sweeper
        if self.searches and not self.uses_optuna:
            why = "That sweeper needs each job's final result before it chooses more jobs."
            name = sweeper._target_.rpartition(".")[2]
            raise refusal(f"prune=asha with {name}", why, "Use a grid or hydra/sweeper=optuna.")
        if sweeper.get("max_batch_size"):
            why = "All jobs of a grid must reach a rung before any goes on."
            raise refusal("prune=asha with hydra.sweeper.max_batch_size", why, "Use hydra.launcher.max_jobs instead.")

    def subfolder(self, number: int, overrides: list[str]) -> str:
        template = OmegaConf.to_container(self._config.hydra.sweep)["subdir"]  # type: ignore[index, call-overload]
        if template == "${hydra.job.num}":
            return str(number)
        config = copy.deepcopy(self._config)
        with hydra_errors(), read_write(config.hydra):
            config.hydra.job.num = config.hydra.job.id = number
            config.hydra.job.override_dirname = override_dirname(config, overrides)
            HydraConfig.instance().set_config(config)
            return str(config.hydra.sweep.subdir)

    @contextmanager
    def running(self, folder: str) -> Iterator[None]:
        """Surrounds the sweeper's work, with the first and the last hook of `hydra.callbacks`."""
        hydra = self._config.hydra
        with read_write(hydra), open_dict(hydra):
            hydra.sweep.dir = folder.replace("${", "\\${")
        self._own_config = copy.deepcopy(self._config)
        with self._sweeper_errors(), hydra_errors():
            self._context = self._loader.hydra_context(self._config)
            self.callbacks = SweepCallbacks(self._context.callbacks, OmegaConf.to_container(hydra.callbacks), folder)
            self._context.callbacks.on_multirun_start(config=self._config, config_name=None)
        yield
        with self._sweeper_errors(), hydra_errors():
            self._context.callbacks.on_multirun_end(config=self._config, config_name=None)

    def run_sweeper(self, launch: Any, mode: str) -> None:
        """Runs Hydra's sweeper, which passes lists of jobs to `launch.launch`. `mode` is `objective.mode`."""
        hydra = self._config.hydra
        with read_write(hydra), open_dict(hydra):
            if "direction" in hydra.sweeper and not any("sweeper.direction" in text for text in self._typed):
                hydra.sweeper.direction = "maximize" if mode == "max" else "minimize"
            if not self.searches:
                params, hydra.sweeper.params = self._params(), None
                hydra.sweeper.params = {key: escape(value) for key, value in params.items()} or None
            if self._other is not None:
                hydra.launcher = None
                hydra.launcher = {"_target_": _POOL, "max_jobs": 1}
        plugins = Plugins.instance()
        # Hydra's own scan misses a plugin that is installed in editable mode.
        plugins.register(SlotLauncher)
        with self._sweeper_errors(), hydra_errors():
            sweeper = plugins.instantiate_sweeper(
                hydra_context=self._context, task_function=launch, config=self._config
            )
            self._hide_secrets()
            # That would copy Hydra's config for each job, and find nothing: the jobs are checked by `launch`.
            sweeper.validate_batch_is_legal = lambda batch: None  # type: ignore[method-assign]
            sweeper.sweep([str(item.input_line) for item in self._arguments])

    def _hide_secrets(self) -> None:
        """Hides them before the sweeper writes multirun.yaml. It and the callbacks already have their arguments."""
        hydra = self._config.hydra
        given: Any = OmegaConf.to_container(hydra)
        with read_write(hydra), open_dict(hydra):
            for name, shown in shown_values(given).items():
                if shown != given[name]:
                    hydra.merge_with({name: shown})
            # Hydra has put the values of these variables here.
            hydra.job.env_set.update({name: f"${{oc.env:{name}}}" for name in hydra.job.env_copy})

    @contextmanager
    def _sweeper_errors(self) -> Iterator[None]:
        """Turns an error in the sweeper's own code into a message. An error in our code keeps its traceback."""
        try:
            yield
        except (Refusal, TrainingError):
            raise
        except Exception as error:
            modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
            if SlotLauncher.__module__ in modules:
                raise
            name = self._config.hydra.sweeper._target_.rpartition(".")[2]
            raise TrainingError(f"The sweeper {name} failed with {type(error).__name__}: {reason_of(error)}") from None

    def other_launcher(self, task: Any) -> Launcher:
        with hydra_errors():
            # The job calls the callbacks itself, since only it knows its config and its folder.
            context = HydraContext(self._loader, HydraCallbacks())
            return Plugins.instance().instantiate_launcher(context, task, self._own_config)

    def fixed_overrides(self) -> list[str]:
        return [*self.shared, *(str(item.input_line) for item in self._arguments if not item.is_sweep_override())]

    def example_overrides(self) -> list[str]:
        """Those of a job that has the first value of each swept key."""
        with hydra_errors():
            return [*self.shared, *(first_value(item, self._loader) for item in self.sweeper_overrides())]

    def sweeper_overrides(self) -> list[Override]:
        """What the sweeper works on: `hydra.sweeper.params`, and over them the command line."""
        from_params = parse_overrides([f"{key}={value}" for key, value in self._params().items()])
        by_key = {item.get_key_element().lstrip("+"): item for item in [*from_params, *self._arguments]}
        for item in by_key.values():
            item.config_loader = self._loader
        return list(by_key.values())

    def _params(self) -> dict[str, str]:
        with hydra_errors():
            params: Any = self._config.hydra.sweeper.get("params") or OmegaConf.create()
            if not isinstance(params, DictConfig):
                fix = "Give each key its values, as in optimizer.lr: choice(0.1,1)."
                raise refusal("hydra.sweeper.params", "It must be a section.", fix)
            values: Any = OmegaConf.to_container(params, resolve=True)
        return {key: show(value) for key, value in flatten(values).items()}

    def _check_size(self) -> None:
        if self.searches:
            return
        sizes = []
        for item in self.sweeper_overrides():
            if item.is_discrete_sweep():
                sizes.append(sum(1 for _ in itertools.islice(item.sweep_iterator(), MAX_JOBS + 1)))
            elif item.is_sweep_override():
                fix = "Add hydra/sweeper=optuna, or list the values."
                raise refusal(str(item.input_line), "An interval needs a sweeper that searches.", fix)
        if math.prod(sizes) > MAX_JOBS:
            fix = "Sweep fewer values, or search them with hydra/sweeper=optuna."
            raise refusal("the sweep is too large", f"It has more than {MAX_JOBS:,} jobs.", fix)
