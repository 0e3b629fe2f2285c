"""`GatedDeltaNet`, which composes its three parts for the attention route."""

from __future__ import annotations

from functools import partial

from torch import Tensor, nn

from mindspeed_mm.backends.reads import note_read
from mindspeed_mm.models.common.attention.argument_types import CumulativeLengths
from mindspeed_mm.models.common.attention.call import attention_checks
from mindspeed_mm.models.common.attention.for_other_layers import (
    Call,
    OutputProjection,
    compare_structure,
    projection_by_heads,
)
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.attention import route
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import Core, Gate, Input
from mindspeed_mm.parallel.calls import raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.partition import Span

from ._cached import continue_sequences
from ._call import check_call, document_bounds, states_in, without_padding
from ._core import DeltaCore
from ._mixer import Mixer
from ._modules import ConvolutionWeight, GatedRMSNorm, add_shard, draw_shard
from ._projections import DeltaProjections
from .states import RecurrentCache


class GatedDeltaNet(ParallelLayer):
    """Qwen3.5's linear attention, which gives one device's results in any layout.

    Each value head sums up the earlier tokens in a state of a fixed size, so the time is linear in
    the length. The steps are: input projections, a short causal convolution with SiLU, the gated
    delta rule, a gated RMS norm, `out_proj`.

    The heads are sharded over the TP ranks, and the sequence over the CP ranks. Any length and any
    head count will do, even if a rank is left without tokens or heads.

    The state dict has the keys of transformers' layer, shown with their full shapes. There are `h`
    value heads of width `ev`, and `hk` key heads of width `ek`.

    - `in_proj_qkv.weight`: `[2 hk ek + h ev, dim]`, all queries, then all keys, then all values.
      Its rows are sharded by head. A rank holds the key heads that its value heads read.
    - `conv1d.weight`: `[2 hk ek + h ev, 1, conv_kernel_size]`, sharded in the same way.
    - `in_proj_z.weight`: `[h ev, dim]`, for the norm's gate, sharded by head.
    - `in_proj_b.weight`, `in_proj_a.weight`: `[h, dim]`, for beta and the decay, sharded by head.
    - `A_log`, `dt_bias`: `[h]`, sharded by head. The log of a token's decay is
      `-exp(A_log) softplus(a + dt_bias)`.
    - `norm.weight`: `[ev]`, replicated.
    - `out_proj.weight`: `[dim, h ev]`, with its columns sharded.

    Args:
        dim: the width of the input and of the output.
        num_key_heads: the number of heads of the queries and keys, `hk`.
        num_value_heads: a multiple of that, `h`.
        key_head_dim: the width of a head of the queries and keys, `ek`.
        value_head_dim: the width of a head of the values, `ev`.
        conv_kernel_size: how many tokens the convolution reads, the current one included.
        norm_eps: the epsilon of the RMS norm.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
    """

    A_log: nn.Parameter
    dt_bias: nn.Parameter

    def __init__(
        self,
        dim: int,
        num_key_heads: int,
        num_value_heads: int,
        key_head_dim: int,
        value_head_dim: int,
        *,
        conv_kernel_size: int = 4,
        norm_eps: float = 1e-6,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
    ) -> None:
        super().__init__(parallel, sequence_parallel)
        self.dim, self.conv_kernel_size, self.norm_eps = dim, conv_kernel_size, norm_eps
        self.num_key_heads, self.num_value_heads = num_key_heads, num_value_heads
        self.key_head_dim, self.value_head_dim = key_head_dim, value_head_dim
        self._check_sizes()

        all_heads = Heads(Span(0, num_value_heads), num_value_heads // num_key_heads)
        by_rank = all_heads.distributed(self.parallel.tp_size)
        self.local_heads = by_rank[self.parallel.tp_rank]
        scalars = [heads.query for heads in by_rank]
        keys = [heads.key_value.scaled(key_head_dim) for heads in by_rank]
        values = [heads.query.scaled(value_head_dim) for heads in by_rank]

        self.in_proj_qkv = self._projection(keys, keys, values)
        self.in_proj_z = self._projection(values)
        self.in_proj_b = self._projection(scalars)
        self.in_proj_a = self._projection(scalars)
        self.conv1d = ConvolutionWeight(self.in_proj_qkv.shard, conv_kernel_size, self.parallel)
        self.norm = GatedRMSNorm(value_head_dim, norm_eps, self.parallel)
        self.out_proj = RowParallelLinear(
            num_value_heads * value_head_dim, dim, False, parts=[values], **self.layer_options
        )
        add_shard(self, "A_log", self.in_proj_a.shard)
        add_shard(self, "dt_bias", self.in_proj_a.shard)
        self.reset_parameters()

    def _check_sizes(self) -> None:
        heads = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        for name in ("dim", *heads, "conv_kernel_size"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name}={getattr(self, name)} must be 1 or more.")
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"num_value_heads={self.num_value_heads} must be a multiple of "
                f"num_key_heads={self.num_key_heads}."
            )

    def _projection(self, *parts: list[Span]) -> ColumnParallelLinear:
        return projection_by_heads(self.dim, False, parts, self.parallel)

    def reset_parameters(self) -> None:
        """Draw `exp(A_log)` from 0.01 to 16, and set `dt_bias` to 1, as transformers does."""
        draw_shard(self, "A_log", lambda x, source: x.uniform_(0.01, 16, generator=source).log_())
        nn.init.ones_(self.dt_bias)

    def state_shapes(self) -> tuple[tuple[int, int], tuple[int, int, int]]:
        """Return the shapes of what a cache keeps for one sequence on this rank.

        The first is that of the convolution's last inputs, in the layer's dtype. The second is that
        of the rule's state, in at least float32.
        """
        keys, values = self.local_heads.key_value.size, self.local_heads.query.size
        channels = 2 * keys * self.key_head_dim + values * self.value_head_dim
        state = (values, self.key_head_dim, self.value_head_dim)
        return (self.conv_kernel_size - 1, channels), state

    @raises_on_all_ranks(attention_checks)
    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        input_layout: str = "sbh",
        cu_seqlens: CumulativeLengths | None = None,
        cache: RecurrentCache | None = None,
        partition: Partition | None = None,
    ) -> Tensor:
        """Let each token read from those before it. All ranks of the replica must call it.

        Args:
            x: `[s/(cp tp), b, dim]`, this rank's tokens.
            mask: `[b, s]` booleans, for the full sequence and replicated. True marks padding, whose
                inputs count as zeros and whose outputs are zeros.
            input_layout: "sbh", or "bsh" if `x` and the result have the batch first.
            cu_seqlens: the borders of packed documents in the full sequence, such as
                `[0, 7, 8, 12]`. The convolution and the state start anew in each document.
            cache: the cache of the inference engine, from whose states the sequences go on. They
                lie end to end in a batch of 1. It excludes `mask`, `cu_seqlens` and context
                parallelism.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. Without it, the
                ranks first gather their lengths, which `torch.compile` cannot trace.

        Returns:
            `[s/(cp tp), b, dim]`, sharded like `x`.
        """
        call = check_call(self, x, input_layout, mask, cu_seqlens, cache, partition)
        note_read(mask)
        source = Input(DeltaProjections(self, call.queries), [without_padding(call, mask)])
        core = self._core(call, cu_seqlens) if cache is None else self._cached_core(call, cache)
        core.gate = Gate(self.value_head_dim, self.norm)
        output = OutputProjection(self.out_proj, None, call, self.value_head_dim)
        compare_structure(self, call, list)  # there are no stages to override
        (out,) = route.run([source], core, [output])
        return output.finish(out)

    def _core(self, call: Call, cu_seqlens: CumulativeLengths | None) -> Core:
        bounds, tp = document_bounds(call, cu_seqlens), self.parallel.tp_size
        core = DeltaCore(self.parallel, Mixer.of(self), call.queries.over_cp, bounds)
        per_token = call.x.shape[1] * self.num_value_heads * self.value_head_dim // tp
        core.divide_heads(call.x, per_token, -(-self.num_key_heads // tp))
        return core

    def _cached_core(self, call: Call, cache: RecurrentCache) -> Core:
        states = states_in(cache, self, call)
        return Core(self.local_heads, partial(continue_sequences, Mixer.of(self), states))
