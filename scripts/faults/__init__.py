"""The random-fault script: `python -m scripts.faults --help`."""
