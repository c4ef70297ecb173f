"""Building the objects that the config names with `_target_`."""
