"""Checks that one job trains with one version of its code and data: on all nodes, and after a restart."""
