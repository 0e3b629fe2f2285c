"""CogVideoX's transformer: one stack of blocks over a prompt with a video's patches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mindspeed_mm.models import Blocks, Denoiser, DenoiserOutput, attention_names, entry_point
from mindspeed_mm.models.common.conditioning import TimestepEmbedding
from mindspeed_mm.models.common.modulation import Modulation, spread
from mindspeed_mm.models.common.normalize import normalize
from mindspeed_mm.models.common.patches import patch_grid, patchify, unpatchify
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.streams import JoinedStreams
from mindspeed_mm.parallel import ParallelContext

from ._block import Block, adaptive_norm
from ._config import CogVideoXConfig
from ._embedding import Embedding


class CogVideoXTransformer3DModel(Denoiser):
    """Predicts the velocity of a noisy latent video from a prompt."""

    config: CogVideoXConfig
    file_names: ClassVar = {
        "modulation1": "norm1",
        "modulation2": "norm2",
        "modulation_out": "norm_out",
        "mlp": "ff",
        **attention_names("attn", "attn1"),
    }

    def __init__(self, config: CogVideoXConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(config, parallel)
        dim, time_dim, parallel = config.dim, config.time_embed_dim, self.parallel
        self.rope = RotaryEmbedding(config.attention_head_dim, interleaved=True)
        self.patch_embed = Embedding(config, parallel)
        self.time_embedding = TimestepEmbedding(dim, time_dim, parallel=parallel)
        if config.ofs_embed_dim:
            self.ofs_embedding = TimestepEmbedding(time_dim, time_dim, parallel=parallel)
        self.transformer_blocks = Blocks(
            Block(config, self.rope, parallel) for _ in range(config.num_layers)
        )
        affine = config.norm_elementwise_affine
        self.norm_final = normalize(dim, 1, config.norm_eps, affine, "layernorm", parallel=parallel)
        self.modulation_out = Modulation(time_dim, dim, 2, parallel=parallel)
        self.norm_out = adaptive_norm(config, parallel)
        values = config.out_channels * math.prod(config.patch)
        self.proj_out = nn.Linear(dim, values, dtype=parallel.params_dtype)

    @entry_point
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        timestep_cond: None = None,
        ofs: Tensor | None = None,
        image_rotary_emb: Sequence[Tensor] | None = None,
        attention_kwargs: Mapping[str, Any] | None = None,
        return_dict: bool = True,
    ) -> DenoiserOutput:
        """Map [b, frames, channels, height, width] to the like. All tensors are replicated.

        Args:
            encoder_hidden_states: [b, t, text_embed_dim], the prompt.
            timestep: [b], from 0 to 1,000.
            timestep_cond: must be None. diffusers has no weights for it either.
            ofs: [b] or [1], if the config has `ofs_embed_dim`.
            image_rotary_emb: the cosines and the sines of the video's tokens, as the pipelines make
                them. Each is [s, attention_head_dim]. Without them, nothing is rotated.
            attention_kwargs: may hold a LoRA's "scale".
        """
        config = self.config
        cos, sin = (None, None) if image_rotary_emb is None else image_rotary_emb
        sizes = self.check_inputs(
            hidden_states=(hidden_states, f"b frames {config.in_channels} height width"),
            encoder_hidden_states=(encoder_hidden_states, f"b t {config.text_embed_dim}"),
            timestep=(timestep, "b | 1"),
            ofs=(ofs, "b | 1"),
            image_rotary_emb_cos=(cos, f"s {config.attention_head_dim}"),
            image_rotary_emb_sin=(sin, f"s {config.attention_head_dim}"),
        )
        if timestep_cond is not None:
            raise ValueError("CogVideoX has no weights for a timestep_cond. Leave it out.")
        if (ofs is not None) != bool(config.ofs_embed_dim):
            raise ValueError(
                f"The config has ofs_embed_dim={config.ofs_embed_dim}, so ofs must be "
                f"{'a tensor' if ofs is None else 'None'}."
            )
        latents = hidden_states.transpose(1, 2)
        grid = patch_grid(latents, config.patch)
        if sizes.get("s", math.prod(grid)) != math.prod(grid):
            raise ValueError(
                f"image_rotary_emb has {sizes['s']} positions, but the video has a grid of {grid} "
                "patches. Pass one for each patch, and none for the prompt."
            )
        inputs = latents, encoder_hidden_states, timestep, ofs, image_rotary_emb
        with self.attention_options("attention_kwargs", attention_kwargs):
            return DenoiserOutput(self._denoise(*inputs, grid).transpose(1, 2).contiguous())

    def _denoise(
        self,
        latents: Tensor,
        prompt: Tensor,
        timestep: Tensor,
        ofs: Tensor | None,
        cos_sin: Sequence[Tensor] | None,
        grid: tuple[int, ...],
    ) -> Tensor:
        parallel, patch = self.parallel, self.config.patch
        videos, texts = parallel.partition(math.prod(grid)), parallel.partition(prompt.shape[1])
        streams = JoinedStreams(texts, videos, parallel=parallel)
        patches = self.split_tokens(patchify(latents, patch))
        text, video = self.patch_embed(self.split_tokens(prompt), patches, grid, texts.total)
        condition = self.time_embedding(timestep)
        if ofs is not None:
            condition = condition + self.ofs_embedding(ofs)
        table = None
        if cos_sin is not None:
            table = streams.join_tables(*self._tables(cos_sin, texts.total, video))

        for block in self.transformer_blocks.calls():
            video, text = block(video, text, condition, table, streams=streams)

        x = self.norm_out(self.norm_final(video), *spread(self.modulation_out(condition)))
        patches = parallel.gather_sequence(self.proj_out(x), 0, partition=videos)
        return unpatchify(patches.transpose(0, 1), grid, patch)

    def _tables(self, cos_sin: Sequence[Tensor], text_tokens: int, like: Tensor) -> list[Tensor]:
        """Return the RoPE tables of this CP rank's text, which is not rotated, and of its video."""
        precision = torch.promote_types(like.dtype, torch.float32)
        video = torch.stack(list(cos_sin), 1)[:, None].to(precision).to(like.device)
        text = self.rope.table(video.new_zeros(text_tokens), precision)
        return [self.parallel.split_sequence(table, 0, over="cp") for table in (text, video)]
