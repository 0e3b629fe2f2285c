"""The block whose attention runs in parallel with its feed-forward layer, as in Flux."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mindspeed_mm.models.common.activations import get_activation_layer
from mindspeed_mm.models.common.attention.argument_types import Rope, SideBranch
from mindspeed_mm.models.common.attention.options import layout_name, projection_options
from mindspeed_mm.models.common.attention.single_stream import SingleStreamAttention
from mindspeed_mm.models.common.block_checks import Tokens, block_checks, partitions_of
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.models.common.modulation import (
    AdaptiveLayerNorm,
    Modulation,
    gated_residual,
    spread,
)
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer

from ._float16 import clamp_float16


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
        """Update this rank's tokens. `condition` is [b, c], or per token and partition like `x`."""
        tokens = Tokens("input", x, partition, rotary_pos_emb, {"condition": condition})
        (partition,) = partitions_of(self, [tokens], mask=mask)
        shift, scale, gate = spread(
            self.modulation(condition, partition=partition), self.sequence_dim
        )
        normed, mlp = self.norm(x, shift, scale), SideBranch(self.proj_mlp, self.activation)
        update = self.attn(normed, mask, self.layout, rotary_pos_emb, partition, mlp, self.proj_out)
        return clamp_float16(gated_residual(x, update, gate))
