"""Sweeps: many jobs on a pool of slots, and their results."""
