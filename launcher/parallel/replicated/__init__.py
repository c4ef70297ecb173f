"""The strategy in which every rank holds the whole model."""
