"""Qwen-Image's transformer: dual-stream blocks over a padded prompt with an image's patches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.models import (
    Blocks,
    Denoiser,
    DenoiserOutput,
    ModelConfig,
    entry_point,
    hidden_keys,
    joint_attention_names,
)
from mindspeed_mm.models.common.conditioning import TextEmbedding
from mindspeed_mm.models.common.diffusion import DualStreamBlock
from mindspeed_mm.models.common.modulation import AdaptiveLayerNorm, Modulation, spread
from mindspeed_mm.models.common.normalize import RMSNorm
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.parallel import ParallelContext

from ._positions import Grid, image_positions, read_grids, text_positions

_FREQUENCIES = 128


@dataclass(frozen=True, kw_only=True)
class QwenImageConfig(ModelConfig):
    """The options of diffusers' `QwenImageTransformer2DModel`. The defaults are the 20B model's."""

    only: ClassVar = {"guidance_embeds": (False,)}  # diffusers has no embedder for it either
    unused: ClassVar = ("pooled_projection_dim",)

    patch_size: int = 2
    in_channels: int = 64
    out_channels: int | None = 16
    num_layers: int = 60
    attention_head_dim: int = 128
    num_attention_heads: int = 24
    joint_attention_dim: int = 3584
    guidance_embeds: bool = False
    axes_dims_rope: tuple[int, int, int] = (16, 56, 56)
    zero_cond_t: bool = False
    use_additional_t_cond: bool = False
    use_layer3d_rope: bool = False

    def __post_init__(self) -> None:
        if sum(self.axes_dims_rope) != self.attention_head_dim:
            raise ValueError(
                f"axes_dims_rope={self.axes_dims_rope} must add up to "
                f"attention_head_dim={self.attention_head_dim}."
            )


class QwenImageTransformer2DModel(Denoiser):
    """Predicts the flow of an image's packed latents from a prompt, and from reference images."""

    config: QwenImageConfig
    file_names: ClassVar = {
        "time_embedder": "time_text_embed.timestep_embedder",
        "kind_embedder": "time_text_embed.addition_t_embedding",
        "modulation_out": "norm_out",
        "modulation.linear": "img_mod.1",
        "text_modulation.linear": "txt_mod.1",
        **joint_attention_names("attn", "attn"),
        "mlp": "img_mlp",
        "text_mlp": "txt_mlp",
    }

    def __init__(self, config: QwenImageConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(config, parallel)
        parallel, dtype = self.parallel, self.parallel.params_dtype
        heads = config.num_attention_heads
        dim = heads * config.attention_head_dim
        self.rope = RotaryEmbedding(config.axes_dims_rope, interleaved=True)
        self.img_in = nn.Linear(config.in_channels, dim, dtype=dtype)
        self.txt_norm = RMSNorm(config.joint_attention_dim, parallel=parallel)
        self.txt_in = nn.Linear(config.joint_attention_dim, dim, dtype=dtype)
        self.time_embedder = TextEmbedding(2 * _FREQUENCIES, dim, "silu", parallel=parallel)
        if config.use_additional_t_cond:
            self.kind_embedder = nn.Embedding(2, dim, dtype=dtype)
        self.transformer_blocks = Blocks(
            DualStreamBlock(dim, heads, 4 * dim, rope=self.rope, parallel=parallel)
            for _ in range(config.num_layers)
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
        encoder_hidden_states_mask: Tensor | None = None,
        timestep: Tensor | None = None,
        img_shapes: Sequence[Any] | None = None,
        guidance: None = None,
        attention_kwargs: Mapping[str, Any] | None = None,
        controlnet_block_samples: Sequence[Tensor] | None = None,
        additional_t_cond: Tensor | None = None,
        return_dict: bool = True,
    ) -> DenoiserOutput:
        """Map [b, s, in_channels] to [b, s, patch_size² out_channels]. All tensors are replicated.

        Args:
            hidden_states: the packed latents of the noisy image, then those of any references.
            encoder_hidden_states: [b, t, joint_attention_dim], the prompt.
            encoder_hidden_states_mask: [b, t], 0 where the prompt is padding.
            timestep: [b], in thousands. It is required.
            img_shapes: for each sample the (frames, rows, columns) of its tokens, or a list with
                those of each of its images. It is required, and all samples must agree.
            guidance: must be None, which is what the pipelines pass.
            attention_kwargs: may hold a LoRA's "scale".
            controlnet_block_samples: [b, s, d] each, added to the image after the blocks, which
                use each for several blocks in a row.
            additional_t_cond: [b] of 0 or 1, if the config has `use_additional_t_cond`.
        """
        config, residuals = self.config, controlnet_block_samples or ()
        sizes = self.check_inputs(
            hidden_states=(hidden_states, f"b s {config.in_channels}"),
            encoder_hidden_states=(encoder_hidden_states, f"b t {config.joint_attention_dim}"),
            encoder_hidden_states_mask=(encoder_hidden_states_mask, "b t"),
            timestep=(timestep, "b | 1"),
            additional_t_cond=(additional_t_cond, "b | 1"),
            **{
                f"controlnet_sample_{i}": (residual, f"b s {self.proj_out.in_features}")
                for i, residual in enumerate(residuals)
            },
        )
        if timestep is None or guidance is not None:
            raise ValueError("Qwen-Image needs a timestep, and takes no guidance.")
        if (additional_t_cond is not None) != config.use_additional_t_cond:
            raise ValueError(
                f"The config has use_additional_t_cond={config.use_additional_t_cond}, so "
                f"additional_t_cond must be {'a tensor' if additional_t_cond is None else 'None'}."
            )
        grids, mask = read_grids(img_shapes, sizes["s"]), encoder_hidden_states_mask
        if mask is not None:
            mask = hidden_keys(F.pad(mask != 0, (0, sizes["s"]), value=True))
        inputs = hidden_states, encoder_hidden_states, mask, timestep, additional_t_cond
        with self.attention_options("attention_kwargs", attention_kwargs):
            return DenoiserOutput(self._denoise(*inputs, grids, residuals))

    def _denoise(
        self,
        latents: Tensor,
        prompt: Tensor,
        mask: Tensor | None,
        timestep: Tensor,
        kind: Tensor | None,
        grids: Sequence[Grid],
        residuals: Sequence[Tensor],
    ) -> Tensor:
        parallel = self.parallel
        images, texts = parallel.partition(latents.shape[1]), parallel.partition(prompt.shape[1])
        image = self.img_in(self.split_tokens(latents))
        text = self.txt_in(self.txt_norm(self.split_tokens(prompt)))
        tables = self._tables(grids, texts.total, image)
        condition = self._condition(timestep, kind, image.dtype)
        options: dict[str, Any] = {"mask": mask, "partition": images, "text_partition": texts}
        if self.config.zero_cond_t:
            clean = self._condition(torch.zeros_like(timestep), kind, image.dtype)
            index = parallel.split_sequence(torch.arange(images.total, device=image.device), 0)
            is_reference = index >= math.prod(grids[0])
            options["second_condition"] = clean, is_reference[:, None, None]

        for i, block in enumerate(blocks := self.transformer_blocks.calls()):
            image, text = map(_finite, block(image, text, condition, *tables, **options))
            if residuals:
                residual = residuals[i // math.ceil(len(blocks) / len(residuals))]
                image = image + self.split_tokens(residual)

        scale, shift = spread(self.modulation_out(condition))
        x = self.proj_out(self.norm_out(image, shift, scale))
        return parallel.gather_sequence(x, 0, partition=images).transpose(0, 1).contiguous()

    def _tables(self, grids: Sequence[Grid], text_tokens: int, like: Tensor) -> list[Tensor]:
        """Return the RoPE tables of this CP rank's image tokens and text tokens."""
        layered = self.config.use_layer3d_rope
        precision = torch.promote_types(like.dtype, torch.float32)
        positions = (
            image_positions(grids, layered, like.device),
            text_positions(grids, layered, text_tokens, like.device),
        )
        own = (self.parallel.split_sequence(each, 0, over="cp") for each in positions)
        return [self.rope.table(each, precision) for each in own]

    def _condition(self, timestep: Tensor, kind: Tensor | None, dtype: torch.dtype) -> Tensor:
        # Rounded as in diffusers: first to the model's dtype, and scaled only as an angle.
        times = timestep.to(dtype).to(torch.promote_types(dtype, torch.float32))
        steps = torch.arange(_FREQUENCIES, dtype=times.dtype, device=times.device)
        angles = 1000 * (times[:, None] * torch.exp(-math.log(10000) * steps / _FREQUENCIES))
        condition = self.time_embedder(torch.cat([angles.cos(), angles.sin()], -1).to(dtype))
        return condition if kind is None else condition + self.kind_embedder(kind)


def _finite(x: Tensor) -> Tensor:
    """Both residual streams outgrow float16."""
    limit = torch.finfo(torch.float16).max
    return x.clamp(-limit, limit) if x.dtype == torch.float16 else x
