"""HunyuanVideo's transformer: a prompt with a video's patches, as two streams, then as one."""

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
    hidden_keys,
    joint_attention_names,
)
from mindspeed_mm.models.common.conditioning import TextEmbedding, TimestepEmbedding
from mindspeed_mm.models.common.diffusion import DualStreamBlock, SingleStreamBlock
from mindspeed_mm.models.common.modulation import AdaptiveLayerNorm, Modulation, spread
from mindspeed_mm.models.common.patches import PatchEmbedding, patch_grid, patchify, unpatchify
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.streams import JoinedStreams
from mindspeed_mm.parallel import ParallelContext

from ._refiner import TIMESTEP_FEATURES, Refiner


@dataclass(frozen=True, kw_only=True)
class HunyuanVideoConfig(ModelConfig):
    """The options of diffusers' `HunyuanVideoTransformer3DModel`, by default the 13B model's."""

    only: ClassVar = {
        "qk_norm": ("rms_norm",),
        "image_condition_type": (None, "latent_concat", "token_replace"),
    }
    authors_keys: ClassVar = ("hidden_size", "heads_num", "mm_double_blocks_depth")
    authors_weights: ClassVar = ("*img_in.proj.weight",)

    in_channels: int = 16
    out_channels: int | None = 16
    num_attention_heads: int = 24
    attention_head_dim: int = 128
    num_layers: int = 20
    num_single_layers: int = 40
    num_refiner_layers: int = 2
    mlp_ratio: float = 4.0
    patch_size: int = 2
    patch_size_t: int = 1
    qk_norm: str | None = "rms_norm"
    guidance_embeds: bool = True
    text_embed_dim: int = 4096
    pooled_projection_dim: int = 768
    rope_theta: float = 256.0
    rope_axes_dim: tuple[int, int, int] = (16, 56, 56)
    image_condition_type: str | None = None

    def __post_init__(self) -> None:
        if sum(self.rope_axes_dim) != self.attention_head_dim:
            raise ValueError(
                f"rope_axes_dim={self.rope_axes_dim} must add up to "
                f"attention_head_dim={self.attention_head_dim}."
            )

    @property
    def patch(self) -> tuple[int, int, int]:
        """The frames, rows and columns of latents in one token."""
        return self.patch_size_t, self.patch_size, self.patch_size


class HunyuanVideoTransformer3DModel(Denoiser):
    """Predicts the flow of a noisy latent video from a prompt."""

    config: HunyuanVideoConfig
    file_names: ClassVar = {
        "x_embedder": "x_embedder.proj",
        "time_embedder": "time_text_embed.timestep_embedder",
        "guidance_embedder": "time_text_embed.guidance_embedder",
        "pooled_embedder": "time_text_embed.text_embedder",
        "modulation_out": "norm_out",
        "modulation": "norm1",
        "text_modulation": "norm1_context",
        "mlp": "ff",
        "text_mlp": "ff_context",
        **joint_attention_names("attn", "attn"),
    }

    def __init__(
        self, config: HunyuanVideoConfig, *, parallel: ParallelContext | None = None
    ) -> None:
        super().__init__(config, parallel)
        heads, parallel = config.num_attention_heads, self.parallel
        dim = heads * config.attention_head_dim
        self.rope = RotaryEmbedding(config.rope_axes_dim, config.rope_theta, interleaved=True)
        self.x_embedder = PatchEmbedding(config.in_channels, dim, config.patch, parallel=parallel)
        self.context_embedder = Refiner(
            config.text_embed_dim, dim, heads, config.num_refiner_layers, parallel
        )
        self.time_embedder = TimestepEmbedding(TIMESTEP_FEATURES, dim, parallel=parallel)
        if config.guidance_embeds:
            self.guidance_embedder = TimestepEmbedding(TIMESTEP_FEATURES, dim, parallel=parallel)
        self.pooled_embedder = TextEmbedding(
            config.pooled_projection_dim, dim, "silu", parallel=parallel
        )
        sizes = dim, heads, int(dim * config.mlp_ratio)
        self.transformer_blocks = Blocks(
            DualStreamBlock(*sizes, rope=self.rope, parallel=parallel)
            for _ in range(config.num_layers)
        )
        self.single_transformer_blocks = _SingleBlocks(
            SingleStreamBlock(*sizes, rope=self.rope, parallel=parallel)
            for _ in range(config.num_single_layers)
        )
        self.modulation_out = Modulation(dim, dim, 2, parallel=parallel)
        self.norm_out = AdaptiveLayerNorm(dim, parallel=parallel)
        values = (config.out_channels or config.in_channels) * math.prod(config.patch)
        self.proj_out = nn.Linear(dim, values, dtype=parallel.params_dtype)

    @entry_point
    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor,
        pooled_projections: Tensor,
        guidance: Tensor | None = None,
        attention_kwargs: Mapping[str, Any] | None = None,
        return_dict: bool = True,
    ) -> DenoiserOutput:
        """Map [b, channels, frames, height, width] to the like. All tensors are replicated.

        Args:
            timestep: [b], from 0 to 1,000.
            encoder_hidden_states: [b, t, text_embed_dim], the prompt.
            encoder_attention_mask: [b, t], 0 on the padding at the prompt's end.
            pooled_projections: [b, pooled_projection_dim], the pooled prompt.
            guidance: [b], the scale times 1,000. It is read only if the config has
                `guidance_embeds`, since the text-to-video pipeline passes it to any model.
            attention_kwargs: may hold a LoRA's "scale".
        """
        config = self.config
        self.check_inputs(
            hidden_states=(hidden_states, f"b {config.in_channels} frames height width"),
            timestep=(timestep, "b | 1"),
            encoder_hidden_states=(encoder_hidden_states, f"b t {config.text_embed_dim}"),
            encoder_attention_mask=(encoder_attention_mask, "b t"),
            pooled_projections=(pooled_projections, f"b {config.pooled_projection_dim}"),
            guidance=(guidance, "b | 1"),
        )
        if encoder_attention_mask is None:
            raise ValueError("encoder_attention_mask is None. Pass ones if nothing is padding.")
        if guidance is None and config.guidance_embeds:
            raise ValueError("The config has guidance_embeds=True, so guidance must be a tensor.")
        prompt = encoder_hidden_states, encoder_attention_mask != 0, pooled_projections
        with self.attention_options("attention_kwargs", attention_kwargs):
            return DenoiserOutput(self._denoise(hidden_states, timestep, guidance, *prompt))

    def _denoise(
        self,
        latents: Tensor,
        timestep: Tensor,
        guidance: Tensor | None,
        prompt: Tensor,
        kept: Tensor,
        pooled: Tensor,
    ) -> Tensor:
        parallel, patch = self.parallel, self.config.patch
        grid = patch_grid(latents, patch)
        videos, texts = parallel.partition(math.prod(grid)), parallel.partition(prompt.shape[1])
        mask = _joint_mask(kept, videos.total)
        video = self.x_embedder(self.split_tokens(patchify(latents, patch)))
        text = self.context_embedder(prompt, timestep, kept, texts)
        condition, clean = self._conditions(timestep, guidance, pooled)
        precision = torch.promote_types(video.dtype, torch.float32)
        table = self.rope.grid_table(grid, precision, video.device)
        table = parallel.split_sequence(table, 0, over="cp")

        streams = JoinedStreams(texts, videos, parallel=parallel)
        dual: dict[str, Any] = {"partition": videos, "text_partition": texts, "mask": mask}
        single: dict[str, Any] = {"partition": streams.partition}
        if mask is not None:
            single["mask"] = streams.reorder_mask(mask)
        if clean is not None:
            index = parallel.split_sequence(torch.arange(videos.total, device=video.device), 0)
            is_image = (index < grid[1] * grid[2])[:, None, None]
            no_text = is_image.new_zeros(len(text), 1, 1)
            dual["second_condition"] = clean, is_image
            single["second_condition"] = clean, streams.join(no_text, is_image)

        for block in self.transformer_blocks.calls():
            video, text = block(video, text, condition, table, **dual)
        # The text is not rotated, which is the same as lying at the origin.
        origins = parallel.split_sequence(table.new_zeros(texts.total, 3), 0, over="cp")
        table = streams.join_tables(self.rope.table(origins, precision), table)
        x = streams.join(text, video)
        for block in self.single_transformer_blocks.calls():
            x = block(x, condition, table, **single)

        scale, shift = spread(self.modulation_out(condition))
        x = self.proj_out(self.norm_out(streams.split(x)[1], shift, scale))
        patches = parallel.gather_sequence(x, 0, partition=videos).transpose(0, 1)
        return unpatchify(patches, grid, patch)

    def _conditions(
        self, timestep: Tensor, guidance: Tensor | None, pooled: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the samples' condition, and that of a first frame which is free of noise."""
        time, pooled = self.time_embedder(timestep), self.pooled_embedder(pooled)
        if self.config.guidance_embeds:
            time = time + self.guidance_embedder(guidance)
        if self.config.image_condition_type != "token_replace":
            return time + pooled, None
        return time + pooled, self.time_embedder(torch.zeros_like(timestep)) + pooled


class _SingleBlocks(Blocks):
    """In files, a single-stream block's modulation is called its norm."""

    file_names: ClassVar = {"modulation": "norm", **attention_names("attn", "attn")}


def _joint_mask(kept: Tensor, video_tokens: int) -> Tensor | None:
    """Return [b, t + s], True on padding. Like diffusers, it takes all padding to be at the end."""
    length = kept.shape[1]
    index = torch.arange(length + video_tokens, device=kept.device)
    return hidden_keys((index < kept.sum(1, keepdim=True)) | (index >= length))
