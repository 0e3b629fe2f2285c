"""Attention layers."""

from ._flash import FlashAttention
from ._parallel import AttnType, ParallelAttention

__all__ = ["AttnType", "FlashAttention", "ParallelAttention"]
