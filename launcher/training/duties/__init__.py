"""The duties of the built-in loop, as one callback per file. `base.py` has the hooks."""
