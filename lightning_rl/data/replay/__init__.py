"""Keeping collected steps, and drawing batches from them."""
