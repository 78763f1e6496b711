"""Scripts that train: the launcher for accelerate, the demo, pretraining on books, and BABILong's data."""
