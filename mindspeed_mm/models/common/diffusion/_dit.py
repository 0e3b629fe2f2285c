"""The block with cross-attention to a text, as in Wan."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from mindspeed_mm.models.common.attention import AttnType, ParallelAttention
from mindspeed_mm.models.common.attention.added_key import AddedKeyAttention
from mindspeed_mm.models.common.attention.argument_types import Mask, Rope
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
    """Self-attention, cross-attention to a text, and a feed-forward layer, as in Wan.

    Self-attention and the feed-forward layer each compute
    `x + gate * f(norm(x) * (1 + scale) + shift)`, with the modulation in float32. Cross-attention
    computes `x + cross_attn(norm2(x), text)`. The heads and the inner width are sharded over the TP
    ranks.

    The state dict has these keys:

    - `modulation.table`: `[1, 6, dim]`, which is added to the `modulation` argument.
    - `attn.*` and `cross_attn.*`: `proj_q`, `proj_k`, `proj_v`, `proj_out`, and with a QK norm
      `q_norm` and `k_norm`, as in `ParallelAttention`.
    - `cross_attn.added_k`, `cross_attn.added_v` and with a QK norm `cross_attn.added_k_norm`, if
      there is an `added_key_dim`.
    - `norm2.weight`, `norm2.bias`: `[dim]`, if `cross_attention_norm` is set.
    - `mlp.net.0.proj`, `mlp.net.2`: as in `FeedForward`.

    Args:
        dim: the width of the tokens, `d`.
        num_heads: the number of attention heads, `h`. The head size `e` is `dim / num_heads`.
        inner_dim: the width inside the feed-forward layer.
        text_dim: the width of the text. None means `dim`.
        added_key_dim: the width of a second source for cross-attention, such as image features. It
            has a softmax of its own, and the two results are added.
        qk_norm: None, "rmsnorm" or "layernorm", in both attention layers.
        qk_norm_across_heads: whether one RMS norm spans all heads, rather than each head alone.
        cross_attention_norm: whether a layer norm comes before cross-attention.
        norm_eps: the epsilon of all norms.
        activation_fn: as for `FeedForward`.
        bias: whether the linear layers have biases.
        rope: a `RotaryEmbedding`, or any object with `apply_rotary_pos_emb(tokens, freqs)`. It
            rotates the queries and keys of calls that pass a table.
        dropout: the dropout rate on the outputs of attention, and inside the feed-forward layer.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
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
        mask: Mask | None = None,
        text_mask: Mask | None = None,
        added_key: Tensor | None = None,
        partition: Partition | None = None,
    ) -> Tensor:
        """Update this rank's tokens. All ranks of the replica must call it.

        Args:
            x: `[s/(cp tp), b, dim]`, this rank's tokens.
            text: `[t, b, text_dim]`, replicated.
            modulation: `[b, 6, dim]` and replicated, or `[s/(cp tp), b, 6, dim]` and sharded like
                `x`. It holds the shift, scale and gate of self-attention, then those of the
                feed-forward layer.
            rotary_pos_emb: `[s/cp, b or 1, 2, e]`, the RoPE table of this rank's CP chunk, as from
                `parallel.split_sequence(table, 0, over="cp")`. Only self-attention uses it.
            mask: for self-attention, `[b, s]`, `[b, s, s]` or `[b, h, s, s]`, for the full sequence
                and replicated. True hides a key. Floats are added to the scores. Or torch's
                `BlockMask`.
            text_mask: `[b, t]` or `[b, s, t]`, replicated. True hides a text token.
            added_key: `[n, b, added_key_dim]`, replicated. Pass it exactly if the block has an
                `added_key_dim`.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. Without it, the
                ranks first gather their lengths, which `torch.compile` cannot trace.

        Returns:
            `[s/(cp tp), b, dim]`, sharded like `x`.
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
