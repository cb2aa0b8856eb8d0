"""Layers: MLPs, encoders, critics and normalisers."""
