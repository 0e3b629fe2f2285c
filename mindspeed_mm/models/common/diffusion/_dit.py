"""Ready blocks of diffusion transformers. Tokens are [s, b, d], or [b, s, d] by `sequence_dim`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from mindspeed_mm.models.common.attention import AttnType, ParallelAttention
from mindspeed_mm.models.common.attention.added_key import AddedKeyAttention
from mindspeed_mm.models.common.attention.argument_types import Rope
from mindspeed_mm.models.common.attention.options import layout_name, projection_options
from mindspeed_mm.models.common.block_checks import Tokens, block_checks, partitions_of
from mindspeed_mm.models.common.modulation import (
    AdaptiveLayerNorm,
    ModulationTable,
    gated_residual,
    spread,
)
from mindspeed_mm.models.common.normalize import FP32LayerNorm
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer

from ._feed_forward import feed_forward


class DiTBlock(ParallelLayer):
    """Self-attention, cross-attention to a whole text, and a feed-forward layer, as in Wan.

    The first and the last are modulated and gated in float32.

    Args:
        inner_dim: the width inside the feed-forward layer.
        text_dim: the width of the text; `dim` if None.
        added_key_dim: the width of a second source for cross-attention, such as image features.
        qk_norm: None, "rmsnorm" or "layernorm".
        cross_attention_norm: whether a layer norm comes before cross-attention.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        inner_dim: int,
        *,
        text_dim: int | None = None,
        added_key_dim: int | None = None,
        qk_norm: str | None = None,
        qk_norm_across_heads: bool = False,
        cross_attention_norm: bool = True,
        norm_eps: float = 1e-6,
        activation_fn: str = "gelu-approximate",
        bias: bool = True,
        rope: Rope | None = None,
        dropout: float = 0.0,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        self.layout, self.added_key_dim = layout_name(sequence_dim), added_key_dim
        options: dict[str, Any] = projection_options(bias, qk_norm, norm_eps) | {
            "qk_norm_across_heads": qk_norm_across_heads,
            "dropout": dropout,
            "attention_dropout": 0.0,
            "parallel": self.parallel,
            "sequence_parallel": self.sequence_parallel,
        }
        self.modulation = ModulationTable(dim, 6, parallel=self.parallel)
        self.norm1 = AdaptiveLayerNorm(dim, norm_eps, parallel=self.parallel)
        self.attn = ParallelAttention(dim, None, num_heads, dim, rope=rope, **options)
        self.norm2 = (
            FP32LayerNorm(dim, norm_eps, parallel=self.parallel)
            if cross_attention_norm
            else nn.Identity()
        )
        options |= {"attention_type": AttnType.cross_attn, "whole_key": True}
        sizes = (dim, text_dim, num_heads, dim)
        self.cross_attn = (
            ParallelAttention(*sizes, **options)
            if added_key_dim is None
            else AddedKeyAttention(*sizes, added_key_dim=added_key_dim, **options)
        )
        self.norm3 = AdaptiveLayerNorm(dim, norm_eps, parallel=self.parallel)
        self.mlp = feed_forward(dim, inner_dim, activation_fn, bias, dropout, self.layer_options)

    @raises_on_all_ranks(block_checks)
    def forward(
        self,
        x: Tensor,
        text: Tensor,
        modulation: Tensor,
        rotary_pos_emb: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        text_mask: Tensor | None = None,
        added_key: Tensor | None = None,
        partition: Partition | None = None,
    ) -> Tensor:
        """Update this rank's tokens. `text`, `added_key` and the masks are whole.

        Args:
            modulation: [b, 6, d], or per token and partition like `x`: shift, scale and gate for
                self-attention, then for the feed-forward layer.
        """
        if (added_key is None) != (self.added_key_dim is None):
            raise ValueError(
                f"The block has added_key_dim={self.added_key_dim}, so it takes "
                f"{'no' if self.added_key_dim is None else 'an'} added_key."
            )
        tokens = Tokens("input", x, partition, rotary_pos_emb, {"modulation": modulation}, 2)
        (partition,) = partitions_of(
            self, [tokens], text=text, mask=mask, text_mask=text_mask, added_key=added_key
        )
        shift, scale, gate, *for_mlp = spread(self.modulation(modulation), self.sequence_dim)
        normed = self.norm1(x, shift, scale)
        update = self.attn(normed, None, mask, self.layout, rotary_pos_emb, partition=partition)
        x = gated_residual(x, update, gate)
        added = {} if added_key is None else {"added_key": added_key}
        normed = self.norm2(x)
        x = x + self.cross_attn(normed, text, text_mask, self.layout, partition=partition, **added)
        shift, scale, gate = for_mlp
        return gated_residual(x, self.mlp(self.norm3(x, shift, scale), partition=partition), gate)
