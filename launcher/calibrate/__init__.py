"""Finding AMP settings that work for a model: `python -m launcher calibrate`."""
