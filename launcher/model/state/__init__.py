"""The state that a forward pass changes: finding it, and keeping it equal on all ranks."""
