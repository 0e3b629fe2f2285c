"""The block with separate weights for each of two streams, as in MMDiT."""

from __future__ import annotations

from torch import Tensor, nn

from mindspeed_mm.models.common.attention import JointAttention
from mindspeed_mm.models.common.attention.argument_types import Rope
from mindspeed_mm.models.common.block_checks import Tokens, block_checks, partitions_of
from mindspeed_mm.models.common.modulation import (
    AdaptiveLayerNorm,
    Modulation,
    gated_residual,
    spread,
)
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer

from ._feed_forward import feed_forward
from ._float16 import clamp_float16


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
        self.mlp, self.text_mlp = feed_forward(*mlp, options), feed_forward(*mlp, options)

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
            condition: [b, c], or per token and partition like `image`.
            text_condition: the same for the text; `condition` if None.
        """
        if text_condition is None and condition.dim() == 3:
            raise ValueError("A condition per image token needs a text_condition for the text.")
        text_condition = condition if text_condition is None else text_condition
        for_text = {} if text_condition is condition else {"text_condition": text_condition}
        images = Tokens("image", image, partition, rotary_pos_emb, {"condition": condition})
        texts = Tokens("text", text, text_partition, text_rotary_pos_emb, for_text)
        partition, text_partition = partitions_of(self, [images, texts], mask=mask)
        dim = self.sequence_dim
        values = spread(self.modulation(condition, partition=partition), dim)
        text_values = spread(self.text_modulation(text_condition, partition=text_partition), dim)
        update, text_update = self.attn(
            self.norm(image, *values[:2]),
            self.norm(text, *text_values[:2]),
            mask,
            rotary_pos_emb,
            text_rotary_pos_emb,
            partition=partition,
            text_partition=text_partition,
        )
        image = self._finish(image, update, values, self.mlp, partition)
        text = self._finish(text, text_update, text_values, self.text_mlp, text_partition)
        return image, clamp_float16(text)

    def _finish(
        self,
        x: Tensor,
        update: Tensor,
        values: tuple[Tensor, ...],
        mlp: nn.Module,
        partition: Partition,
    ) -> Tensor:
        attention_gate, shift, scale, gate = values[2:]
        x = gated_residual(x, update, attention_gate)
        return gated_residual(x, mlp(self.norm(x, shift, scale), partition=partition), gate)
