"""The config of CogVideoX."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from mindspeed_mm.models import ModelConfig


@dataclass(frozen=True, kw_only=True)
class CogVideoXConfig(ModelConfig):
    """The options of diffusers' `CogVideoXTransformer3DModel`. The defaults are the 2B model's."""

    only: ClassVar = {
        "flip_sin_to_cos": (True,),
        "dropout": (0.0,),  # the order of joined tokens, and so the mask, depends on the layout
        "freq_shift": (0,),
        "activation_fn": ("gelu-approximate",),
        "timestep_activation_fn": ("silu",),
    }

    num_attention_heads: int = 30
    attention_head_dim: int = 64
    in_channels: int = 16
    out_channels: int = 16
    flip_sin_to_cos: bool = True
    freq_shift: int = 0
    time_embed_dim: int = 512
    ofs_embed_dim: int | None = None
    text_embed_dim: int = 4096
    num_layers: int = 30
    dropout: float = 0.0
    attention_bias: bool = True
    sample_width: int = 90
    sample_height: int = 60
    sample_frames: int = 49
    patch_size: int = 2
    patch_size_t: int | None = None
    temporal_compression_ratio: int = 4
    max_text_seq_length: int = 226
    activation_fn: str = "gelu-approximate"
    timestep_activation_fn: str = "silu"
    norm_elementwise_affine: bool = True
    norm_eps: float = 1e-5
    spatial_interpolation_scale: float = 1.875
    temporal_interpolation_scale: float = 1.0
    use_rotary_positional_embeddings: bool = False
    use_learned_positional_embeddings: bool = False
    patch_bias: bool = True

    def __post_init__(self) -> None:
        rotary, learned = (
            self.use_rotary_positional_embeddings,
            self.use_learned_positional_embeddings,
        )
        if learned and not rotary:
            raise ValueError(
                "use_learned_positional_embeddings=True comes only with rotary positions. Set "
                "use_rotary_positional_embeddings=True."
            )
        if self.adds_positions and self.patch_size_t not in (None, 1):
            raise ValueError(
                f"patch_size_t={self.patch_size_t} works with rotary positions alone. Set "
                "use_rotary_positional_embeddings=True and use_learned_positional_embeddings=False."
            )
        if self.adds_positions and self.dim % 16:
            raise ValueError(
                f"num_attention_heads x attention_head_dim = {self.dim} must be a multiple of 16, "
                "for a table of positions."
            )
        if self.ofs_embed_dim and self.ofs_embed_dim != self.time_embed_dim:
            raise ValueError(
                f"ofs_embed_dim={self.ofs_embed_dim} must be None or equal to "
                f"time_embed_dim={self.time_embed_dim}, since the two embeddings are added."
            )

    @property
    def dim(self) -> int:
        """The width of the tokens."""
        return self.num_attention_heads * self.attention_head_dim

    @property
    def patch(self) -> tuple[int, int, int]:
        """The frames, rows and columns of latents in one token."""
        return self.patch_size_t or 1, self.patch_size, self.patch_size

    @property
    def adds_positions(self) -> bool:
        """Whether a table of positions, fixed or learned, is added to the tokens."""
        return self.use_learned_positional_embeddings or not self.use_rotary_positional_embeddings
