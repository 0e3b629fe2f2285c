"""Blocks of diffusion transformers."""

from ._dit import DiTBlock
from ._dual_stream import DualStreamBlock
from ._single_stream import SingleStreamBlock

__all__ = ["DiTBlock", "DualStreamBlock", "SingleStreamBlock"]
