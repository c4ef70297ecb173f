"""What a module finds under `self.trainer`: a Trainer on one device. Any other attribute is refused by name."""

from __future__ import annotations

import math
from collections import UserDict
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from launcher.api.progress import current_progress, current_run
from launcher.build.adapter import lightning_base
from launcher.config.amp import lowest_dtype
from launcher.config.schema import Length
from launcher.errors import Problem, Refusal, refusal
from launcher.recipes.from_lightning import loaders, logger_calls
from launcher.recipes.from_lightning.hooks import NOT_SERVED

if TYPE_CHECKING:
    from launcher.recipes.from_lightning.driver import Driver

_PRECISIONS = {"fp32": "32-true", "fp16": "16-mixed"}


class Served:
    """An object with only these attributes. Each is a function that gives its present value."""

    def __init__(self, name: str, getters: Mapping[str, Callable[[], Any]], fix: str = "") -> None:
        vars(self).update(_name=name, _getters=getters, _fix=fix or f"It has {', '.join(sorted(getters))}.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._getters[name]() if name in self._getters else self._refuse(f".{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse(f".{name} = ...")

    def __deepcopy__(self, memo: dict[int, Any]) -> Served:
        return self

    def _refuse(self, use: str) -> NoReturn:
        raise refusal(self._name + use, NOT_SERVED, self._fix)


class _NoAttribute(Refusal, AttributeError):
    pass


class Probed(Served):
    """Loggers differ, so a module may ask with `hasattr` what this one has."""

    def _refuse(self, use: str) -> NoReturn:
        raise _NoAttribute(Problem(self._name + use, NOT_SERVED, self._fix))


class Missing(Served):
    """An argument that a hook may take, and must not use."""

    def __getitem__(self, key: Any) -> Any:
        return self._getters[key]() if isinstance(key, str) and key in self._getters else self._refuse(f"[{key!r}]")

    def __len__(self) -> int:
        self._refuse("")


class AsTensors(UserDict[str, Any]):
    """A view of numbers. To keep them as tensors would slow each step, since the launcher follows every new tensor."""

    def __init__(self, numbers: dict[str, Any]) -> None:
        self.data = numbers

    def __getitem__(self, name: str) -> torch.Tensor:
        return torch.as_tensor(self.data[name])


class Trainer(Served):
    def __init__(self, driver: Driver) -> None:
        super().__init__("self.trainer", _attributes(driver), "Remove it, or use a launcher.Callback for that part.")
        # What training changes in the data module or a sampler is saved, because the model leads to them.
        vars(self).update(datamodule=driver.data)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "should_stop":
            super().__setattr__(name, value)
        elif value:
            current_progress().stop()


def _constant(**values: Any) -> dict[str, Callable[[], Any]]:
    return {name: lambda value=value: value for name, value in values.items()}  # type: ignore[misc]


def _attributes(driver: Driver) -> dict[str, Callable[[], Any]]:
    def steps() -> int:
        config, total = driver.config, driver.progress.total_steps
        if total is None and driver.is_loading:
            total = config.max_length.steps
            if epochs() > 0 and (batches := loaders.batches_per_epoch(loader("train"), config)) < math.inf:
                total = epochs() * math.ceil(batches / config.aggregation_frequency)
        if total is None:
            why = "The number of steps is not known here."
            raise refusal("self.trainer.estimated_stepping_batches", why, "Set max_length.steps.")
        return total

    def epochs() -> int:
        config = driver.config
        return config.max_length.epochs or (1 if config.max_length == Length() and not config.max_time else -1)

    def of_lightning(path: str) -> Any:
        base: Any = lightning_base(type(driver.module))
        return import_module(f"{base.__module__.partition('.core')[0]}.{path}")

    def state() -> Any:
        states = of_lightning("trainer.states")
        function = driver.stage if driver.stage in ("test", "predict") else "fit"
        stage = states.RunningStage("validate" if driver.stage == "validation" else driver.stage)
        return states.TrainerState(states.TrainerStatus.RUNNING, states.TrainerFn(function), stage)

    def wrapped_optimizers() -> list[Any]:
        return list(map(of_lightning("core.optimizer").LightningOptimizer, optimizers()))

    def lengths(split: str) -> Callable[[], list[int]]:
        return lambda: list(map(len, loaders.loaders_in(loader(split), f"the {split} loader")))

    def optimizers() -> list[Any]:
        if not driver.optimizers:
            why = "There is none in setup(), in the pass that gives lazy layers their shapes, and in evaluate."
            raise refusal("the module asks for its optimizer", why, "Give lazy layers their sizes, or ask later.")
        return driver.optimizers

    def alone(name: str) -> Callable[..., Any]:
        def collective(value: Any = None, *_: Any, **__: Any) -> Any:
            if driver.hook == "training_step" and name != "broadcast":
                why = "training_step gets micro-batches, so that would not give the values of the whole batch."
                raise refusal(f"{name} in training_step", why, "Write a launcher.Recipe with encode and batch_loss.")
            return value

        return collective

    def loader(split: str) -> Any:
        return driver.given_loaders(split)

    def in_stage(stage: str) -> Callable[[], bool]:
        return lambda: driver.stage == stage

    folder = dict.fromkeys(("log_dir", "save_dir", "default_root_dir"), lambda: str(driver.progress.run_dir))
    experiment = Probed("self.logger.experiment", _constant(**logger_calls.OF_EXPERIMENT))
    logger = Probed("self.logger", _constant(experiment=experiment, **logger_calls.OF_LOGGER) | folder)
    collectives = _constant(**{name: alone(name) for name in ("all_gather", "reduce", "broadcast")})
    strategy = Served(
        "self.trainer.strategy",
        collectives
        | _constant(barrier=lambda name=None: None)
        | {"root_device": lambda: driver.module.device, "_lightning_optimizers": wrapped_optimizers},
    )
    return {
        **_constant(world_size=1, num_devices=1, num_nodes=1, sanity_checking=False, fast_dev_run=False),
        **_constant(limit_train_batches=1.0, num_sanity_val_steps=0, log_every_n_steps=50),
        **_constant(logger=logger, loggers=[logger], strategy=strategy, progress_bar_callback=None),
        **dict.fromkeys(("model", "lightning_module"), lambda: driver.module),
        **dict.fromkeys(("global_rank", "local_rank"), lambda: 0 if driver.is_loading else driver.progress.rank),
        **dict.fromkeys(("callback_metrics", "logged_metrics"), lambda: AsTensors(driver.latest)),
        **folder,
        "should_stop": lambda: current_run().stop_called,
        "is_global_zero": lambda: driver.progress.rank == 0,
        "current_epoch": lambda: driver.progress.epoch if driver.is_reading else driver.counters.epoch,
        "global_step": lambda: max(0, driver.progress.step - 1) if driver.is_reading else driver.counters.steps,
        "state": state,
        "estimated_stepping_batches": steps,
        "max_epochs": epochs,
        "max_steps": lambda: driver.config.max_length.steps or (-1 if epochs() > 0 else steps()),
        "num_training_batches": lambda: loaders.batches_per_epoch(loader("train"), driver.config),
        "num_val_batches": lengths("validation"),
        "num_test_batches": lengths("test"),
        "accumulate_grad_batches": lambda: driver.config.aggregation_frequency,
        "gradient_clip_val": lambda: driver.config.clip_norm,
        "precision": lambda: _PRECISIONS.get(lowest_dtype(driver.config.amp), "bf16-mixed"),
        "optimizers": optimizers,
        "lr_scheduler_configs": lambda: driver.schedulers,
        "train_dataloader": lambda: loader("train"),
        "val_dataloaders": lambda: loader("validation"),
        "test_dataloaders": lambda: loader("test"),
        "training": in_stage("train"),
        "validating": in_stage("validation"),
        "testing": in_stage("test"),
        "predicting": in_stage("predict"),
    }
