"""The study of the tracks: `python -m evaluation.study`."""
