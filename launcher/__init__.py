"""Distributed, mixed-precision PyTorch training that is the same run on any number of slots."""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.api.callback import Callback
    from launcher.api.progress import Progress
    from launcher.api.recipe import Phase, Recipe
    from launcher.api.step_result import StepResult
    from launcher.config.amp import AMPConfig
    from launcher.data.loader import Loader, Step
    from launcher.distributed.team import Team, join
    from launcher.errors import Refusal, TrainingError, refusal
    from launcher.inference.commands import evaluate, predict
    from launcher.launch.monitor import Result
    from launcher.launch.script_reports import report
    from launcher.launch.start import train
    from launcher.runs.logged.png import encode_png
    from launcher.training.trainer import Trainer

__version__ = "0.2.0"
__all__ = [
    "AMPConfig",
    "Callback",
    "Loader",
    "Phase",
    "Progress",
    "Recipe",
    "Refusal",
    "Result",
    "Step",
    "StepResult",
    "Team",
    "Trainer",
    "TrainingError",
    "encode_png",
    "evaluate",
    "join",
    "predict",
    "refusal",
    "report",
    "train",
]

# Names load on first use, so that `import launcher` costs neither torch nor Hydra.
_HOMES = {
    "config.amp": ("AMPConfig",),
    "errors": ("Refusal", "TrainingError", "refusal"),
    "runs.logged.png": ("encode_png",),
    "inference.commands": ("evaluate", "predict"),
    "launch.monitor": ("Result",),
    "launch.script_reports": ("report",),
    "launch.start": ("train",),
    "data.loader": ("Loader", "Step"),
    "api.callback": ("Callback",),
    "api.progress": ("Progress",),
    "api.recipe": ("Phase", "Recipe"),
    "api.step_result": ("StepResult",),
    "distributed.team": ("Team", "join"),
    "training.trainer": ("Trainer",),
}

# In a checkout conf/ and recipes/ lie beside this package; a wheel has them inside it.
if not (_Path(__file__).parent / "conf").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(_import_module(f"launcher.{home}"), name)
    raise AttributeError(f"module 'launcher' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
