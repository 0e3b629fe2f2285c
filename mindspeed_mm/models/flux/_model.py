"""Flux's transformer: a prompt with an image's patches, first as two streams, then as one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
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
from mindspeed_mm.models.common.diffusion import DualStreamBlock, SingleStreamBlock
from mindspeed_mm.models.common.modulation import AdaptiveLayerNorm, Modulation, spread
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.streams import JoinedStreams
from mindspeed_mm.parallel import ParallelContext

_TIMESTEP_FEATURES = 256


@dataclass(frozen=True, kw_only=True)
class FluxConfig(ModelConfig):
    """The options of diffusers' FluxTransformer2DModel. The defaults are the 12B model's."""

    authors_keys: ClassVar = ("hidden_size", "num_heads", "depth", "depth_single_blocks")
    authors_weights: ClassVar = ("*img_in.weight",)

    patch_size: int = 1
    in_channels: int = 64
    out_channels: int | None = None
    num_layers: int = 19
    num_single_layers: int = 38
    attention_head_dim: int = 128
    num_attention_heads: int = 24
    joint_attention_dim: int = 4096
    pooled_projection_dim: int = 768
    guidance_embeds: bool = False
    axes_dims_rope: tuple[int, ...] = (16, 56, 56)

    def __post_init__(self) -> None:
        if sum(self.axes_dims_rope) != self.attention_head_dim:
            raise ValueError(
                f"axes_dims_rope={self.axes_dims_rope} must add up to "
                f"attention_head_dim={self.attention_head_dim}."
            )


class FluxTransformer2DModel(Denoiser):
    """Predicts the flow of an image's packed latents from a prompt."""

    config: FluxConfig
    file_names: ClassVar = {
        "time_embedder": "time_text_embed.timestep_embedder",
        "guidance_embedder": "time_text_embed.guidance_embedder",
        "pooled_embedder": "time_text_embed.text_embedder",
        "modulation_out": "norm_out",
        **attention_names("attn.image", "attn"),
        "attn.text.proj_q": "attn.add_q_proj",
        "attn.text.proj_k": "attn.add_k_proj",
        "attn.text.proj_v": "attn.add_v_proj",
        "attn.text.proj_out": "attn.to_add_out",
        "attn.text.q_norm": "attn.norm_added_q",
        "attn.text.k_norm": "attn.norm_added_k",
        "modulation": "norm1",
        "text_modulation": "norm1_context",
        "mlp": "ff",
        "text_mlp": "ff_context",
    }

    def __init__(self, config: FluxConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(config, parallel)
        heads, parallel, dtype = (
            config.num_attention_heads,
            self.parallel,
            self.parallel.params_dtype,
        )
        dim = heads * config.attention_head_dim
        self.rope = RotaryEmbedding(config.axes_dims_rope, interleaved=True, float64_angles=True)
        self.x_embedder = nn.Linear(config.in_channels, dim, dtype=dtype)
        self.context_embedder = nn.Linear(config.joint_attention_dim, dim, dtype=dtype)
        self.time_embedder = TimestepEmbedding(_TIMESTEP_FEATURES, dim, parallel=parallel)
        if config.guidance_embeds:
            self.guidance_embedder = TimestepEmbedding(_TIMESTEP_FEATURES, dim, parallel=parallel)
        self.pooled_embedder = TextEmbedding(
            config.pooled_projection_dim, dim, "silu", parallel=parallel
        )
        self.transformer_blocks = Blocks(
            DualStreamBlock(dim, heads, 4 * dim, rope=self.rope, parallel=parallel)
            for _ in range(config.num_layers)
        )
        self.single_transformer_blocks = _SingleBlocks(
            SingleStreamBlock(dim, heads, 4 * dim, rope=self.rope, parallel=parallel)
            for _ in range(config.num_single_layers)
        )
        self.modulation_out = Modulation(dim, dim, 2, parallel=parallel)
        self.norm_out = AdaptiveLayerNorm(dim, parallel=parallel)
        values = config.patch_size**2 * (config.out_channels or config.in_channels)
        self.proj_out = nn.Linear(dim, values, dtype=dtype)

    @entry_point
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        pooled_projections: Tensor,
        timestep: Tensor,
        img_ids: Tensor,
        txt_ids: Tensor,
        guidance: Tensor | None = None,
        joint_attention_kwargs: Mapping[str, Any] | None = None,
        controlnet_block_samples: Sequence[Tensor] | None = None,
        controlnet_single_block_samples: Sequence[Tensor] | None = None,
        return_dict: bool = True,
        controlnet_blocks_repeat: bool = False,
    ) -> DenoiserOutput:
        """Map [b, s, in_channels] to [b, s, out_channels].

        Args:
            encoder_hidden_states: [b, t, joint_attention_dim], the prompt.
            pooled_projections: [b, pooled_projection_dim], the pooled prompt.
            timestep: [b], in thousands.
            img_ids: [s, 3], the positions of the image's tokens. With a batch axis, the first
                sample's hold for all, as in diffusers.
            txt_ids: [t, 3], those of the prompt's.
            guidance: [b], in thousands, if the config has `guidance_embeds`.
            joint_attention_kwargs: may hold a LoRA's "scale".
            controlnet_block_samples: [b, s, d] each, added to the image after the dual-stream
                blocks, which use each for several blocks in a row.
            controlnet_single_block_samples: the same for the single-stream blocks.
            controlnet_blocks_repeat: whether the dual-stream blocks cycle through theirs instead.
        """
        config = self.config
        dual_samples = controlnet_block_samples or ()
        single_samples = controlnet_single_block_samples or ()
        residual = f"b s {self.proj_out.in_features}"
        self.check_inputs(
            hidden_states=(hidden_states, f"b s {config.in_channels}"),
            encoder_hidden_states=(encoder_hidden_states, f"b t {config.joint_attention_dim}"),
            pooled_projections=(pooled_projections, f"b {config.pooled_projection_dim}"),
            timestep=(timestep, "b | 1"),
            guidance=(guidance, "b | 1"),
            img_ids=(img_ids, f"s {self.rope.num_axes} | images s {self.rope.num_axes}"),
            txt_ids=(txt_ids, f"t {self.rope.num_axes} | texts t {self.rope.num_axes}"),
            **{
                f"controlnet_sample_{i}": (sample, residual)
                for i, sample in enumerate((*dual_samples, *single_samples))
            },
        )
        ids = torch.cat([x[0] if x.dim() == 3 else x for x in (txt_ids, img_ids)])
        conditions = timestep, guidance, pooled_projections
        samples = dual_samples, single_samples, controlnet_blocks_repeat
        with self.attention_options("joint_attention_kwargs", joint_attention_kwargs):
            sample = self._denoise(hidden_states, encoder_hidden_states, ids, conditions, *samples)
        return DenoiserOutput(sample)

    def _denoise(
        self,
        latents: Tensor,
        prompt: Tensor,
        ids: Tensor,
        conditions: tuple[Tensor, Tensor | None, Tensor],
        dual_samples: Sequence[Tensor],
        single_samples: Sequence[Tensor],
        in_turn: bool,
    ) -> Tensor:
        parallel = self.parallel
        images, texts = parallel.partition(latents.shape[1]), parallel.partition(prompt.shape[1])
        image = self.x_embedder(self.split_tokens(latents))
        text = self.context_embedder(self.split_tokens(prompt))
        condition = self._condition(*conditions, image.dtype)
        precision = torch.promote_types(image.dtype, torch.float32)
        table = self.rope.table(ids, precision).to(image.device)

        text_table, image_table = (
            parallel.split_sequence(part, 0, over="cp")
            for part in table.split([texts.total, images.total])
        )
        partitions = {"partition": images, "text_partition": texts}
        for i, block in enumerate(blocks := self.transformer_blocks.calls()):
            image, text = block(image, text, condition, image_table, text_table, **partitions)
            if dual_samples:
                sample = _sample_for(i, len(blocks), dual_samples, in_turn)
                image = image + self.split_tokens(sample)

        streams = JoinedStreams(texts, images, parallel=parallel)
        x, table = streams.join(text, image), streams.join_tables(text_table, image_table)
        for i, block in enumerate(blocks := self.single_transformer_blocks.calls()):
            x = block(x, condition, table, partition=streams.partition)
            if single_samples:
                sample = _sample_for(i, len(blocks), single_samples, in_turn=False)
                text, image = streams.split(x)
                x = streams.join(text, image + self.split_tokens(sample))

        scale, shift = spread(self.modulation_out(condition))
        x = self.proj_out(self.norm_out(streams.split(x)[1], shift, scale))
        sample = parallel.gather_sequence(x, 0, partition=images)
        return sample.transpose(0, 1).contiguous()

    def _condition(
        self, timestep: Tensor, guidance: Tensor | None, pooled: Tensor, dtype: torch.dtype
    ) -> Tensor:
        if (guidance is not None) != self.config.guidance_embeds:
            raise ValueError(
                f"The config has guidance_embeds={self.config.guidance_embeds}, so guidance "
                f"must be {'a tensor' if guidance is None else 'None'}."
            )
        # Rounded to the model's dtype as in diffusers, whose 16-bit results depend on it.
        condition = self.time_embedder(timestep.to(dtype) * 1000)
        if guidance is not None:
            condition = condition + self.guidance_embedder(guidance.to(dtype) * 1000)
        return condition + self.pooled_embedder(pooled)


class _SingleBlocks(Blocks):
    """Files give the parts of these blocks other names than those of the dual-stream blocks."""

    file_names: ClassVar = {"modulation": "norm", **attention_names("attn", "attn")}


def _sample_for(block: int, blocks: int, samples: Sequence[Tensor], in_turn: bool) -> Tensor:
    return samples[block % len(samples) if in_turn else block // math.ceil(blocks / len(samples))]
