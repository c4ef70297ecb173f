"""Recipes, data, the step, the loop and checkpoints. Nothing here knows Hydra or starts workers."""
