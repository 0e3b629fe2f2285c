"""Position embeddings, sinusoidal or rotary."""

from ._sincos import (
    PositionEmbedding,
    PositionEmbedding2D,
    get_1d_sincos_pos_embed,
    get_2d_sincos_pos_embed,
    get_3d_sincos_pos_embed,
)
from ._video_rotary import (
    RoPE3DSORA,
    RoPE3DStepVideo,
    Rotary3DPositionEmbedding,
    get_nd_rotary_pos_embed,
)

__all__ = [
    "PositionEmbedding",
    "PositionEmbedding2D",
    "RoPE3DSORA",
    "RoPE3DStepVideo",
    "Rotary3DPositionEmbedding",
    "get_1d_sincos_pos_embed",
    "get_2d_sincos_pos_embed",
    "get_3d_sincos_pos_embed",
    "get_nd_rotary_pos_embed",
]
