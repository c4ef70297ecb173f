"""The launcher's side of `evaluate` and `predict`. Their workers run `training/evaluation/tasks.py`."""
