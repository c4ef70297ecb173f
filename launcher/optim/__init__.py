"""Optimizers with their learning rate schedules and the EMA of their weights."""
