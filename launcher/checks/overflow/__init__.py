"""Skipped steps: where values stopped being finite, why, and when that fails the run."""
