"""Attention layers."""

from ._flash import FlashAttention
from ._joint import JointAttention
from ._sparse import MultiHeadSparseAttentionSBH
from .parallel import AttnType, ParallelAttention

__all__ = [
    "AttnType",
    "FlashAttention",
    "JointAttention",
    "MultiHeadSparseAttentionSBH",
    "ParallelAttention",
]
