"""The speed benchmark: `python -m evaluation.benchmark`."""
