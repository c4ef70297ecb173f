"""The benchmark. docs/project/benchmarks.md has its method and its current figures."""
