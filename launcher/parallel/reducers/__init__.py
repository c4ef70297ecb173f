"""Summing the gradients over the micro-batches and the ranks."""
