"""`shard_model`: each rank holds a part of the weights, the gradients and the optimizer state, through FSDP2."""
