"""Wan's transformer: DiT blocks over the patches of a video, which read a whole prompt."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mindspeed_mm.models import (
    Blocks,
    Denoiser,
    DenoiserOutput,
    ModelConfig,
    attention_names,
    entry_point,
)
from mindspeed_mm.models.common.conditioning import TextEmbedding, TimestepEmbedding
from mindspeed_mm.models.common.diffusion import DiTBlock
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.models.common.modulation import (
    AdaptiveLayerNorm,
    Modulation,
    ModulationTable,
    spread,
)
from mindspeed_mm.models.common.normalize import FP32LayerNorm
from mindspeed_mm.models.common.patches import PatchEmbedding, patch_grid, patchify, unpatchify
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.parallel import ParallelContext

PROMPT_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class WanConfig(ModelConfig):
    """The options of diffusers' WanTransformer3DModel. The defaults are the 14B model's."""

    only: ClassVar = {"qk_norm": ("rms_norm_across_heads",)}
    authors_keys: ClassVar = ("dim", "num_heads", "in_dim", "out_dim")
    authors_weights: ClassVar = ("*head.modulation",)

    patch_size: tuple[int, int, int] = (1, 2, 2)
    num_attention_heads: int = 40
    attention_head_dim: int = 128
    in_channels: int = 16
    out_channels: int | None = 16
    text_dim: int = 4096
    freq_dim: int = 256
    ffn_dim: int = 13824
    num_layers: int = 40
    cross_attn_norm: bool = True
    qk_norm: str | None = "rms_norm_across_heads"
    eps: float = 1e-6
    image_dim: int | None = None
    added_kv_proj_dim: int | None = None
    rope_max_seq_len: int = 1024
    pos_embed_seq_len: int | None = None

    def __post_init__(self) -> None:
        if self.added_kv_proj_dim not in (None, self.dim):
            raise ValueError(
                f"added_kv_proj_dim={self.added_kv_proj_dim} must be None or the width of the "
                f"embedded image, num_attention_heads x attention_head_dim = {self.dim}."
            )

    @property
    def dim(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


class _ImageEmbedding(nn.Module):
    """Brings an image encoder's features to the model's width, replicated on all ranks."""

    def __init__(self, width: int, dim: int, positions: int | None, dtype: torch.dtype) -> None:
        super().__init__()
        alone = ParallelContext.single_device(params_dtype=dtype)
        self.norm1 = FP32LayerNorm(width, 1e-5, parallel=alone)
        self.ff = FeedForward(width, dim, mult=1, activation_fn="gelu", parallel=alone)
        self.norm2 = FP32LayerNorm(dim, 1e-5, parallel=alone)
        self.pos_embed = None
        if positions is not None:
            self.pos_embed = nn.Parameter(torch.zeros(1, positions, width, dtype=dtype))

    def reset_parameters(self) -> None:
        if self.pos_embed is not None:
            nn.init.zeros_(self.pos_embed)

    def forward(self, x: Tensor) -> Tensor:
        if self.pos_embed is not None:  # a clip's first and last frame are two rows of the batch
            x = x.reshape(-1, *self.pos_embed.shape[1:]) + self.pos_embed
        return self.norm2(self.ff(self.norm1(x)))


class WanTransformer3DModel(Denoiser):
    """Predicts the flow of a noisy latent video from a prompt and, if so configured, an image."""

    config: WanConfig
    ignored_keys: ClassVar = ("*.norm_added_q.*",)
    keep_in_float32: ClassVar = ("time_embedder.*", "*.table", "*.norm1.*", "*.norm2.*")
    file_names: ClassVar = {
        "time_embedder": "condition_embedder.time_embedder",
        "text_embedder": "condition_embedder.text_embedder",
        "image_embedder": "condition_embedder.image_embedder",
        "time_proj.linear": "condition_embedder.time_proj",
        "modulation.table": "scale_shift_table",
        "cross_attn": "attn2",
        "added_k": "add_k_proj",
        "added_v": "add_v_proj",
        "added_k_norm": "norm_added_k",
        "mlp": "ffn",
        **attention_names("attn", "attn1"),
        **attention_names("cross_attn", "attn2"),
    }

    def __init__(self, config: WanConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(config, parallel)
        dim, parallel, dtype = config.dim, self.parallel, self.parallel.params_dtype
        side = 2 * (config.attention_head_dim // 6)
        axes = (config.attention_head_dim - 2 * side, side, side)
        self.rope = RotaryEmbedding(axes, interleaved=True, float64_angles=True)
        self.patch_embedding = PatchEmbedding(
            config.in_channels, dim, config.patch_size, parallel=parallel
        )
        self.time_embedder = TimestepEmbedding(config.freq_dim, dim, parallel=parallel)
        self.time_proj = Modulation(dim, dim, 6, parallel=parallel)
        self.text_embedder = TextEmbedding(config.text_dim, dim, parallel=parallel)
        self.image_embedder = None
        if config.image_dim is not None:
            positions = config.pos_embed_seq_len
            self.image_embedder = _ImageEmbedding(config.image_dim, dim, positions, dtype)
        self.blocks = Blocks(
            DiTBlock(
                dim,
                config.num_attention_heads,
                config.ffn_dim,
                added_key_dim=config.added_kv_proj_dim,
                qk_norm="rmsnorm",
                qk_norm_across_heads=True,
                cross_attention_norm=config.cross_attn_norm,
                norm_eps=config.eps,
                rope=self.rope,
                parallel=parallel,
            )
            for _ in range(config.num_layers)
        )
        self.modulation = ModulationTable(dim, 2, parallel=parallel)
        self.norm_out = AdaptiveLayerNorm(dim, config.eps, parallel=parallel)
        values = (config.out_channels or config.in_channels) * math.prod(config.patch_size)
        self.proj_out = nn.Linear(dim, values, dtype=dtype)

    @entry_point
    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_image: Tensor | None = None,
        return_dict: bool = True,
        attention_kwargs: Mapping[str, Any] | None = None,
    ) -> DenoiserOutput:
        """Map [b, channels, frames, height, width] to the like.

        Args:
            timestep: [b], or [b, s] with one for each patch. A batch of 1 serves all samples.
            encoder_hidden_states: [b, t, text_dim], the prompt.
            encoder_hidden_states_image: [b, i, image_dim], the image encoder's features.
        """
        inputs = hidden_states, timestep, encoder_hidden_states, encoder_hidden_states_image
        grid = self._check(*inputs)
        with self.attention_options("attention_kwargs", attention_kwargs):
            return DenoiserOutput(self._denoise(*inputs, grid))

    def _denoise(
        self,
        video: Tensor,
        timestep: Tensor,
        prompt: Tensor,
        image_features: Tensor | None,
        grid: tuple[int, ...],
    ) -> Tensor:
        config, parallel = self.config, self.parallel
        partition = parallel.partition(math.prod(grid))
        x = self.patch_embedding(self.split_tokens(patchify(video, config.patch_size)))
        table = self.rope.grid_table(grid, torch.promote_types(x.dtype, torch.float32), x.device)
        table = parallel.split_sequence(table, 0, over="cp")

        time = self.time_embedder(self.split_tokens(timestep) if timestep.dim() == 2 else timestep)
        time = time.to(x.dtype)
        shared = self.time_proj(time, partition=partition)
        text, image = self._context(prompt, image_features)
        for block in self.blocks.calls():
            x = block(x, text, shared, table, added_key=image, partition=partition)

        x = self.proj_out(self.norm_out(x, *spread(self.modulation(time.unsqueeze(-2)))))
        patches = parallel.gather_sequence(x, 0, partition=partition).transpose(0, 1)
        return unpatchify(patches, grid, config.patch_size, channels_last=True)

    def _context(self, prompt: Tensor, image: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the key and the added key of the blocks' cross-attention."""
        context = self.text_embedder(prompt)
        if image is not None and self.image_embedder is not None:
            context = torch.cat([self.image_embedder(image), context], dim=1)
        context = context.transpose(0, 1).contiguous()
        if self.config.added_kv_proj_dim is None:
            return context, None
        # The released models, and diffusers with them, take the last 512 tokens as the prompt.
        border = context.shape[0] - PROMPT_TOKENS
        return context[border:], context[:border]

    def _check(
        self, video: Tensor, timestep: Tensor, prompt: Tensor, image: Tensor | None
    ) -> tuple[int, ...]:
        """Refuse inputs that do not fit, on all ranks, and return the grid of patches."""
        config = self.config
        images = "b" if config.pos_embed_seq_len is None else "images"
        sizes = self.check_inputs(
            hidden_states=(video, f"b {config.in_channels} frames height width"),
            timestep=(timestep, "b | b s | 1 | 1 s"),
            encoder_hidden_states=(prompt, f"b t {config.text_dim}"),
            encoder_hidden_states_image=(image, f"{images} i {config.image_dim or 'd'}"),
        )
        if image is not None and config.image_dim is None:
            raise ValueError(
                "encoder_hidden_states_image was given, but the config has no image_dim. "
                "Leave it out, or load an image-to-video model."
            )
        if "images" in sizes:
            given, wanted = (
                (sizes["images"], 2 * sizes["i"]),
                (2 * sizes["b"], config.pos_embed_seq_len),
            )
            if given != wanted:
                raise ValueError(
                    f"With pos_embed_seq_len={config.pos_embed_seq_len}, {sizes['b']} clips need "
                    f"two images each, of half that many tokens, but there are {sizes['images']} "
                    f"images of {sizes['i']}."
                )
        grid = patch_grid(video, config.patch_size)
        if max(grid) > config.rope_max_seq_len:
            raise ValueError(
                f"The video has a grid of {grid} patches, which exceeds "
                f"rope_max_seq_len={config.rope_max_seq_len}. Shrink the video or raise the limit."
            )
        if timestep.dim() == 2 and timestep.shape[1] != math.prod(grid):
            raise ValueError(
                f"timestep has {timestep.shape[1]} values a sample, but the video has "
                f"{math.prod(grid)} patches. Pass one for each patch, or one for each sample."
            )
        return grid
