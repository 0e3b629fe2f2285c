"""Attention layers."""

from ._flash import FlashAttention
from ._joint import JointAttention
from ._parallel import AttnType, ParallelAttention
from ._sparse import MultiHeadSparseAttentionSBH

__all__ = [
    "AttnType",
    "FlashAttention",
    "JointAttention",
    "MultiHeadSparseAttentionSBH",
    "ParallelAttention",
]
