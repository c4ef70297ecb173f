"""Tracing a model's ops, and finding the cause of an overflow."""
