"""One training step, and the passes that it runs. Nothing here knows a `Config` or a `Recipe`."""
