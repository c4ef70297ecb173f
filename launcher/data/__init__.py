"""From a dataset to each rank's micro-batches."""
