"""The result must not depend on how a batch is cut into micro-batches. These parts try a new run's loss for that."""
