"""Distributed, mixed-precision PyTorch training that is the same run on any number of slots."""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.config.amp import AMPConfig
    from launcher.errors import Refusal
    from launcher.training.recipe import Phase, Recipe

__version__ = "0.1.0"
__all__ = ["AMPConfig", "Phase", "Recipe", "Refusal"]

# Names load on first use, so that `import launcher` costs neither torch nor Hydra.
_HOMES = {
    "AMPConfig": "config.amp",
    "Phase": "training.recipe",
    "Recipe": "training.recipe",
    "Refusal": "errors",
}

# In a checkout conf/ and recipes/ lie beside this package; a wheel has them inside it.
if not (_Path(__file__).parent / "conf").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    return getattr(_import_module(f"launcher.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
