"""Hydra config groups, installed as `launcher.conf`."""
