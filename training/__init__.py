"""Scripts that train: the launcher for accelerate, the demo and the shipped checkpoints."""
