"""A loss that couples the examples of a whole step: a recipe's `encode` and `batch_loss`."""
