"""Tasks with a known answer, and mechanisms against their ablations."""
