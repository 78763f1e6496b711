"""Users' files and datasets, from their rows to their tokens."""
