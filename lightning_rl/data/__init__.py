"""Collecting, storing and replaying experience."""
