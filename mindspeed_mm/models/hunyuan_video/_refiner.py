"""The small transformer that adapts a language model's features to the timestep."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor, nn

from mindspeed_mm.models import Blocks, attention_names
from mindspeed_mm.models.common.conditioning import TextEmbedding, TimestepEmbedding
from mindspeed_mm.models.common.modulation import Modulation, gated_residual, spread
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.layer import ParallelLayer

TIMESTEP_FEATURES = 256


class _GatedLayer(TransformerLayer):
    """A pre-norm layer whose two updates are gated by a condition."""

    def __init__(self, dim: int, heads: int, parallel: ParallelContext) -> None:
        super().__init__(dim, heads, 4 * dim, activation_fn="silu", parallel=parallel)
        self.gates = Modulation(dim, dim, 2, parallel=parallel)

    def forward(  # type: ignore[override]
        self, x: Tensor, condition: Tensor, mask: Tensor, *, partition: Partition
    ) -> Tensor:
        attention_gate, gate = spread(self.gates(condition))
        update = self.attn(self.norm1(x), mask=mask, partition=partition)
        x = gated_residual(x, update, attention_gate)
        return gated_residual(x, self.mlp(self.norm2(x), partition=partition), gate)


class Refiner(ParallelLayer):
    """Embeds the prompt, under the condition of the timestep and the prompt's mean."""

    file_names: ClassVar = {
        "time_embedder": "time_text_embed.timestep_embedder",
        "mean_embedder": "time_text_embed.text_embedder",
        "blocks": "token_refiner.refiner_blocks",
        "gates": "norm_out",
        "mlp": "ff",
        **attention_names("attn", "attn"),
    }

    def __init__(
        self, text_dim: int, dim: int, heads: int, layers: int, parallel: ParallelContext
    ) -> None:
        super().__init__(parallel)
        self.time_embedder = TimestepEmbedding(TIMESTEP_FEATURES, dim, parallel=parallel)
        self.mean_embedder = TextEmbedding(text_dim, dim, "silu", parallel=parallel)
        self.proj_in = nn.Linear(text_dim, dim, dtype=parallel.params_dtype)
        self.blocks = Blocks(_GatedLayer(dim, heads, parallel) for _ in range(layers))

    def forward(self, prompt: Tensor, timestep: Tensor, kept: Tensor, texts: Partition) -> Tensor:
        """Map a replicated [b, t, text_dim] to [t/(cp tp), b, d]. `kept` is False on padding."""
        weights = kept[..., None].to(torch.promote_types(prompt.dtype, torch.float32))
        mean = ((prompt * weights).sum(1) / weights.sum(1)).to(prompt.dtype)
        condition = self.time_embedder(timestep) + self.mean_embedder(mean)
        # As in diffusers, every query sees the first token, and padding sees nothing else.
        is_first = torch.arange(texts.total, device=kept.device) == 0
        mask = ~((kept[:, :, None] & kept[:, None]) | is_first)
        x = self.proj_in(self.parallel.split_sequence(prompt.transpose(0, 1), 0).contiguous())
        for block in self.blocks.calls():
            x = block(x, condition, mask, partition=texts)
        return x
