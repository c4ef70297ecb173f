"""Summing gradients over the ranks, and keeping the ranks' models equal."""
