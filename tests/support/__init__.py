"""Environments and helpers that tests share."""
