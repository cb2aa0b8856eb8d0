"""Whatever has weights but is not the algorithm."""
