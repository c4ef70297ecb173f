"""The fork server, which imports torch once and starts every other process."""
