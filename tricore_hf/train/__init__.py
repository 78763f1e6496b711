"""One training loop, for TriCore and its baselines, on tracks, text and examples."""
