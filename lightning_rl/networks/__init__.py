"""Encoders, heads and policies."""
