"""The benchmark. docs/speed.md has its method and its current figures."""
