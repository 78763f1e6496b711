"""One training loop, for TriCore and its baselines, on tracks and on text."""
