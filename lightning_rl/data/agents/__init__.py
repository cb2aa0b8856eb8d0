"""Several agents in one run: who learns, who plays against them, and which steps are whose."""
