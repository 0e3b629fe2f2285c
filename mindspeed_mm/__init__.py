"""Transformer blocks that give one device's numbers in any parallel layout."""

__version__ = "0.1.0"
