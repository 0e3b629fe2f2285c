"""The block whose attention runs in parallel with its feed-forward layer, as in Flux."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mindspeed_mm.models.common.activations import get_activation_layer
from mindspeed_mm.models.common.attention.argument_types import Mask, Rope, SideBranch
from mindspeed_mm.models.common.attention.options import layout_name, projection_options
from mindspeed_mm.models.common.attention.single_stream import SingleStreamAttention
from mindspeed_mm.models.common.block_checks import Tokens, block_checks, partitions_of
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.models.common.modulation import AdaptiveLayerNorm, Modulation, gated_residual
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer

from ._float16 import clamp_float16
from ._second_condition import modulation_values, named_conditions


class SingleStreamBlock(ParallelLayer):
    """Attention and a feed-forward layer side by side, as in the later blocks of Flux.

    With `y = norm(x) * (1 + scale) + shift`, it computes
    `x + gate * proj_out(cat(attention(y), activation(proj_mlp(y))))`. The two branches share one
    all-gather of the tokens and one reduction. In float16, the result is clamped to finite values.
    Use `JoinedStreams` to make the one sequence from a text and an image.

    The state dict has these keys, shown with their full shapes. All linear layers are sharded over
    the TP ranks.

    - `modulation.linear`: a `weight` of `[3 dim, condition_dim]` and a `bias`. The rows give the
      shift, scale and gate.
    - `attn.proj_q`, `attn.proj_k`, `attn.proj_v`, and with a QK norm `attn.q_norm` and
      `attn.k_norm`, as in `ParallelAttention`.
    - `proj_mlp`: a `weight` of `[inner_dim, dim]` and an optional `bias`.
    - `proj_out`: a `weight` of `[dim, dim + inner_dim]`, with attention's columns first, and an
      optional `bias`.

    Args:
        dim: the width of the tokens, `d`.
        num_heads: the number of attention heads, `h`. The head size `e` is `dim / num_heads`.
        inner_dim: the width inside the feed-forward layer.
        condition_dim: the width of the condition. None means `dim`.
        qk_norm: None, "rmsnorm" or "layernorm", on the queries and keys of each head.
        norm_eps: the epsilon of all norms.
        activation_fn: a name that `get_activation_layer` takes. It cannot be gated.
        bias: whether the projections have biases. The modulation always has.
        rope: a `RotaryEmbedding`, or any object with `apply_rotary_pos_emb(tokens, freqs)`. It
            rotates the queries and keys of calls that pass a table.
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
        second_condition: tuple[Tensor, Tensor] | None = None,
        mask: Mask | None = None,
        partition: Partition | None = None,
    ) -> Tensor:
        """Update this rank's tokens. All ranks of the replica must call it.

        For joined streams, take the table, the mask and the partition from `JoinedStreams`.

        Args:
            x: `[s/(cp tp), b, dim]`, this rank's tokens.
            condition: `[b, condition_dim]` and replicated, or `[s/(cp tp), b, condition_dim]` and
                sharded like `x`. The block applies SiLU to it.
            rotary_pos_emb: `[s/cp, b or 1, 2, e]`, the RoPE table of this rank's CP chunk, as from
                `parallel.split_sequence(table, 0, over="cp")`.
            second_condition: another `[b, condition_dim]`, and a boolean `[s/(cp tp), b or 1, 1]`
                that is True for the tokens that take it instead, such as those of a clean
                frame. This spares the matmul of a condition per token.
            mask: `[b, s]`, `[b, s, s]` or `[b, h, s, s]`, for the full sequence and replicated.
                True hides a key. Floats are added to the scores. Or torch's `BlockMask`.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. Without it, the
                ranks first gather their lengths, which `torch.compile` cannot trace.

        Returns:
            `[s/(cp tp), b, dim]`, sharded like `x`.
        """
        conditions = named_conditions(condition, second_condition)
        tokens = Tokens("input", x, partition, rotary_pos_emb, conditions)
        (partition,) = partitions_of(self, [tokens], mask=mask)
        shift, scale, gate = modulation_values(
            self.modulation, condition, second_condition, partition, self.sequence_dim
        )
        normed, mlp = self.norm(x, shift, scale), SideBranch(self.proj_mlp, self.activation)
        update = self.attn(normed, mask, self.layout, rotary_pos_emb, partition, mlp, self.proj_out)
        return clamp_float16(gated_residual(x, update, gate))
