"""Attention layers."""

from ._flash import FlashAttention
from ._joint import JointAttention
from ._parallel import ParallelAttention
from ._sparse import MultiHeadSparseAttentionSBH
from ._sparse_joint import MultiHeadSparseMMAttentionSBH
from ._vae import CausalConv3dAttnBlock, Conv2dAttnBlock
from .argument_types import AttnType

__all__ = [
    "AttnType",
    "CausalConv3dAttnBlock",
    "Conv2dAttnBlock",
    "FlashAttention",
    "JointAttention",
    "MultiHeadSparseAttentionSBH",
    "MultiHeadSparseMMAttentionSBH",
    "ParallelAttention",
]
