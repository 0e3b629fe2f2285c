"""Transformer blocks that give one device's numbers in any parallel layout."""

__all__: list[str] = []  # each package has its own
__version__ = "0.1.0"
