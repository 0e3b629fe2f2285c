"""Ready blocks of diffusion transformers. Tokens are [s, b, d], or [b, s, d] by `sequence_dim`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer

from ._block_checks import Tokens, block_checks, partitions_of
from .activations import get_activation_layer
from .attention import AttnType, JointAttention, ParallelAttention
from .attention.added_key import AddedKeyAttention
from .attention.argument_types import Rope, Side
from .attention.options import layout_name, projection_options
from .attention.single_stream import SingleStreamAttention
from .ffn import FeedForward
from .linear import ColumnParallelLinear, RowParallelLinear
from .modulation import AdaptiveLayerNorm, Modulation, ModulationTable, gated_residual, spread
from .normalize import FP32LayerNorm

__all__ = ["DiTBlock", "DualStreamBlock", "SingleStreamBlock"]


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
        self.mlp = _feed_forward(dim, inner_dim, activation_fn, bias, dropout, self.layer_options)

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
            modulation: [b, 6, d], or per token and cut like `x`: shift, scale and gate for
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


class DualStreamBlock(ParallelLayer):
    """Joint attention, then a feed-forward layer per stream, as in the first blocks of Flux.

    Args:
        condition_dim: the width of the condition; `dim` if None.
        text_first: whether the mask lists the text before the image.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        inner_dim: int,
        *,
        condition_dim: int | None = None,
        qk_norm: str | None = "rmsnorm",
        norm_eps: float = 1e-6,
        activation_fn: str = "gelu-approximate",
        bias: bool = True,
        rope: Rope | None = None,
        dropout: float = 0.0,
        text_first: bool = True,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        options, mlp = self.layer_options, (dim, inner_dim, activation_fn, bias, dropout)
        self.modulation = Modulation(condition_dim or dim, dim, 6, **options)
        self.text_modulation = Modulation(condition_dim or dim, dim, 6, **options)
        self.norm = AdaptiveLayerNorm(dim, norm_eps, parallel=self.parallel)  # has no parameters
        self.attn = JointAttention(
            dim,
            num_heads,
            bias=bias,
            qk_norm=qk_norm,
            norm_eps=norm_eps,
            rope=rope,
            dropout=dropout,
            text_first=text_first,
            **options,
        )
        self.mlp, self.text_mlp = _feed_forward(*mlp, options), _feed_forward(*mlp, options)

    @raises_on_all_ranks(block_checks)
    def forward(
        self,
        image: Tensor,
        text: Tensor,
        condition: Tensor,
        rotary_pos_emb: Tensor | None = None,
        text_rotary_pos_emb: Tensor | None = None,
        *,
        text_condition: Tensor | None = None,
        mask: Tensor | None = None,
        partition: Partition | None = None,
        text_partition: Partition | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Update this rank's image and text tokens. See `JointAttention` for masks and tables.

        Args:
            condition: [b, c], or per token and cut like `image`.
            text_condition: the same for the text; `condition` if None.
        """
        if text_condition is None and condition.dim() == 3:
            raise ValueError("A condition per image token needs a text_condition for the text.")
        text_condition = condition if text_condition is None else text_condition
        for_text = {} if text_condition is condition else {"text_condition": text_condition}
        images = Tokens("image", image, partition, rotary_pos_emb, {"condition": condition})
        texts = Tokens("text", text, text_partition, text_rotary_pos_emb, for_text)
        cut, text_cut = partitions_of(self, [images, texts], mask=mask)
        dim = self.sequence_dim
        values = spread(self.modulation(condition, partition=cut), dim)
        text_values = spread(self.text_modulation(text_condition, partition=text_cut), dim)
        update, text_update = self.attn(
            self.norm(image, *values[:2]),
            self.norm(text, *text_values[:2]),
            mask,
            rotary_pos_emb,
            text_rotary_pos_emb,
            partition=cut,
            text_partition=text_cut,
        )
        image = self._finish(image, update, values, self.mlp, cut)
        text = self._finish(text, text_update, text_values, self.text_mlp, text_cut)
        return image, _finite(text)

    def _finish(
        self, x: Tensor, update: Tensor, values: tuple[Tensor, ...], mlp: nn.Module, cut: Partition
    ) -> Tensor:
        attention_gate, shift, scale, gate = values[2:]
        x = gated_residual(x, update, attention_gate)
        return gated_residual(x, mlp(self.norm(x, shift, scale), partition=cut), gate)


class SingleStreamBlock(ParallelLayer):
    """Attention and a feed-forward layer side by side on one sequence, as in Flux's later blocks.

    The two share one gather of the tokens, one `proj_out` and so one reduction. `JoinedStreams`
    makes the one sequence from a text and an image.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        inner_dim: int,
        *,
        condition_dim: int | None = None,
        qk_norm: str | None = "rmsnorm",
        norm_eps: float = 1e-6,
        activation_fn: str = "gelu_tanh",
        bias: bool = True,
        rope: Rope | None = None,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        self.layout = layout_name(sequence_dim)
        self.modulation = Modulation(condition_dim or dim, dim, 3, **self.layer_options)
        self.norm = AdaptiveLayerNorm(dim, norm_eps, parallel=self.parallel)
        options: dict[str, Any] = projection_options(bias, qk_norm, norm_eps) | {
            "parallel": self.parallel,
            "sequence_parallel": self.sequence_parallel,
        }
        self.attn = SingleStreamAttention(dim, None, num_heads, dim, rope=rope, **options)
        # It reads the tokens that attention has gathered.
        self.proj_mlp = ColumnParallelLinear(
            dim, inner_dim, bias, parallel=self.parallel, sequence_parallel=False
        )
        self.activation = get_activation_layer(activation_fn)()
        heads = self.attn.head_partition.scaled(self.attn.head_dim)
        parts = [heads, Partition.balanced(inner_dim, self.parallel.tp_size)]
        self.proj_out = RowParallelLinear(
            dim + inner_dim, dim, bias, parts=parts, **self.layer_options
        )

    @raises_on_all_ranks(block_checks)
    def forward(
        self,
        x: Tensor,
        condition: Tensor,
        rotary_pos_emb: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        partition: Partition | None = None,
    ) -> Tensor:
        """Update this rank's tokens. `condition` is [b, c], or per token and cut like `x`."""
        tokens = Tokens("input", x, partition, rotary_pos_emb, {"condition": condition})
        (cut,) = partitions_of(self, [tokens], mask=mask)
        shift, scale, gate = spread(self.modulation(condition, partition=cut), self.sequence_dim)
        normed, mlp = self.norm(x, shift, scale), Side(self.proj_mlp, self.activation)
        update = self.attn(normed, mask, self.layout, rotary_pos_emb, cut, mlp, self.proj_out)
        return _finite(gated_residual(x, update, gate))


def _feed_forward(
    dim: int, inner: int, activation: str, bias: bool, dropout: float, options: dict[str, Any]
) -> FeedForward:
    return FeedForward(
        dim, dropout=dropout, activation_fn=activation, inner_dim=inner, bias=bias, **options
    )


def _finite(x: Tensor) -> Tensor:
    """Flux's residual streams outgrow float16."""
    limit = torch.finfo(torch.float16).max
    return x.clamp(-limit, limit) if x.dtype == torch.float16 else x
