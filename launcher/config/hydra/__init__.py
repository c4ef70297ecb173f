"""Hydra's own files, settings and job config."""
