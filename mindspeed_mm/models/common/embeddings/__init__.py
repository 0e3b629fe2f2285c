"""The embeddings that MindSpeed-MM's diffusion transformers import. All are replicated."""

from .common_embeddings import CaptionEmbedder, LabelEmbedder, SizeEmbedder, TimestepEmbedder
from .patch_embeddings import PatchEmbed2D, PatchEmbed3D, VideoPatchEmbed2D
from .pos_embeddings import (
    PositionEmbedding2D,
    get_1d_sincos_pos_embed,
    get_2d_sincos_pos_embed,
    get_3d_sincos_pos_embed,
    get_nd_rotary_pos_embed,
)
from .pos_patch_encoding import PatchEmbed2D_3DsincosPE
from .rope import PositionGetter3D, RoPE3D, apply_rotary_emb
from .text_embeddings import SingleTokenRefiner, TextProjection
from .time_embeddings import TimeStepEmbedding
from .time_text_embeddings import CombinedTimestepTextProjEmbeddings

__all__ = [
    "CaptionEmbedder",
    "CombinedTimestepTextProjEmbeddings",
    "LabelEmbedder",
    "PatchEmbed2D",
    "PatchEmbed2D_3DsincosPE",
    "PatchEmbed3D",
    "PositionEmbedding2D",
    "PositionGetter3D",
    "RoPE3D",
    "SingleTokenRefiner",
    "SizeEmbedder",
    "TextProjection",
    "TimeStepEmbedding",
    "TimestepEmbedder",
    "VideoPatchEmbed2D",
    "apply_rotary_emb",
    "get_1d_sincos_pos_embed",
    "get_2d_sincos_pos_embed",
    "get_3d_sincos_pos_embed",
    "get_nd_rotary_pos_embed",
]
