"""Building environments and stepping them in batches."""
