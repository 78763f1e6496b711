"""TriCore, Gated DeltaNet and Mamba-2 on recall tasks, with states of the same size."""
