"""Studies and benchmarks. This folder is not installed: run them from a checkout."""
