"""`recipe=lightning`. The package has another name, so that it never hides Lightning's own."""

from launcher.recipes.from_lightning.optimization import configure_optimizers
from launcher.recipes.from_lightning.recipe import Lightning

__all__ = ["Lightning", "configure_optimizers"]
