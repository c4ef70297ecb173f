"""From a `Config` and a `Recipe` to the model, the loaders, the optimizers and the engine."""
