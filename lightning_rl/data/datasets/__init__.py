"""Data sets: recording them, reading them into mapped tables, and drawing batches from those."""
