"""Attention layers."""

from ._flash import FlashAttention
from ._joint import JointAttention
from ._parallel import ParallelAttention
from ._sparse import MultiHeadSparseAttentionSBH
from ._sparse_joint import MultiHeadSparseMMAttentionSBH
from .argument_types import AttnType

__all__ = [
    "AttnType",
    "FlashAttention",
    "JointAttention",
    "MultiHeadSparseAttentionSBH",
    "MultiHeadSparseMMAttentionSBH",
    "ParallelAttention",
]
