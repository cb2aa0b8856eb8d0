"""Gymnasium spaces as flat lists of named arrays, the form that every other part works with."""

from lightning_rl.spaces.agent import Spaces
from lightning_rl.spaces.layout import MASK, Key, Layout, Leaf, Path, label

__all__ = ["MASK", "Key", "Layout", "Leaf", "Path", "Spaces", "label"]
