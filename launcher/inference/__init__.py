"""The launcher's side of `evaluate` and `predict`. Their workers run `evaluation/tasks.py`."""
