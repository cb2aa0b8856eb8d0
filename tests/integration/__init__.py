"""Parts together, with real processes, stores and command lines."""
