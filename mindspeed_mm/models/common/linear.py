"""Linear layers whose weight is sharded over the tensor-parallel ranks.

Neither is an `nn.Linear`, so that no outside tool takes a shard for a full weight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext, Partition, local_parameter, schedule
from mindspeed_mm.parallel.calls import InputChecks, raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.collectives import all_reduce
from mindspeed_mm.parallel.exchanges.steps import Steps
from mindspeed_mm.parallel.exchanges.tokens import TokenLayout
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.parameters.shard import Part, Shard
from mindspeed_mm.parallel.parameters.sharding import FixedUses, declare_shard
from mindspeed_mm.random.weights import init_normal_

from .hooks import is_untouched
from .matmul import Matmul

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]

OfMatmul = Callable[[Matmul, Tensor], Tensor]


class ParallelLinear(ParallelLayer):
    weight: nn.Parameter
    bias: nn.Parameter | None

    def _create(
        self, shape: tuple[int, int], dim: int, bias: bool, parts: Partition | Sequence[Part] | None
    ) -> None:
        """Make this rank's shard of a weight of `shape`, which is sharded along `dim`."""
        self.out_features, self.in_features = shape
        if min(shape) < 1:
            raise ValueError(
                f"in_features={shape[1]} and out_features={shape[0]} must be positive."
            )
        group = self.parallel.groups.tp
        parts = Partition.balanced(shape[dim], group.size) if parts is None else parts
        self.shard = Shard.of(dim, [parts] if isinstance(parts, Partition) else parts, group)
        if self.shard.length != shape[dim]:
            raise ValueError(
                f"parts={parts} cover {self.shard.length} features, but the layer has {shape[dim]}."
            )
        local = [self.shard.local_length if d == dim else size for d, size in enumerate(shape)]
        dtype = self.parallel.params_dtype
        self.weight = nn.Parameter(torch.empty(local, dtype=dtype))
        declare_shard(self, "weight", self.shard)
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(local[0], dtype=dtype)) if bias else None
        )
        if bias and dim == 0:
            declare_shard(self, "bias", self.shard)
        self.adapter: nn.Module | None = None  # adds to this rank's result; see `lora`
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight with the context's `init_method_std`, and zero the bias."""
        init_normal_(self, "weight", self.parallel.settings.init_method_std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @property
    def _is_token_wise(self) -> bool:
        """Whether `_matmul` gives all that `_local_matmul` does. A hook wants its full input."""
        if (adapter := self.adapter) is None:
            return True
        is_low_rank = hasattr(adapter, "low_rank") and not getattr(adapter, "drops", False)
        return is_low_rank and is_untouched(adapter)

    def _matmul(self) -> Matmul:
        """Return this rank's shard of the layer as a function of any of the tokens."""
        low_rank = None if self.adapter is None else self.adapter.low_rank()  # type: ignore[operator]
        return Matmul(local_parameter(self, "weight"), self._local_bias(), low_rank)

    def _local_matmul(self, x: Tensor) -> Tensor:
        """Multiply by this rank's shard of the weight. Nothing is sent."""
        weight = local_parameter(self, "weight")
        self._check_width(x, weight.shape[1])
        y = backends.linear(x, weight, self._local_bias())
        return y if self.adapter is None else y + self.adapter(x).to(y.dtype)

    @property
    def _added_bias(self) -> Tensor | None:
        return self.bias

    def _local_bias(self) -> Tensor | None:
        """Return the bias that goes with this rank's result. A sum over ranks gets it later."""
        bias = self._added_bias
        if bias is None or self.shard.group.size == 1:
            return bias
        return local_parameter(self, "bias") if self.shard.dim == 0 else None

    def _check_width(self, x: Tensor, width: int) -> None:
        if x.shape[-1] != width:
            raise ValueError(
                f"The input has {x.shape[-1]} features, but {type(self).__name__}"
                f"({self.extra_repr()}) takes {width} on this rank."
            )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, tp={self.parallel.tp_size}"
        )


class ColumnParallelLinear(ParallelLinear):
    """A linear layer whose output features are sharded over the TP ranks.

    Under sequence parallelism it first all-gathers the TP ranks' tokens, so the output covers this
    rank's CP chunk. For an input that is replicated over the TP ranks, pass
    `sequence_parallel=False`.

    The state dict has `weight`, in full `[out_features, in_features]`, and `bias`, in full
    `[out_features]`. Both are sharded along dim 0.

    Args:
        in_features: the width of the input.
        out_features: the full width of the output. It need not be a multiple of the TP size.
        bias: whether the layer has a bias.
        gather_output: whether to all-gather the output features, so that every rank has all.
        parts: a `Partition` of the output features over the TP ranks. None balances them. For a
            fused weight, pass a list with one partition per part. A rank's output then holds its
            shard of each part, end to end.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        parts: Partition | Sequence[Part] | None = None,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        self.gather_output = gather_output
        self._create((out_features, in_features), 0, bias, parts)

    def _input_checks(self, _: object) -> InputChecks:
        return InputChecks.ALWAYS if self.token_axes.tp.size > 1 else InputChecks.NEVER

    @raises_on_all_ranks(_input_checks)
    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Compute this rank's output features. All ranks of the replica must call it.

        Args:
            x: `[s/(cp tp), ..., in_features]`, this rank's tokens.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. If the layer
                needs it and it is missing, the ranks first gather their lengths.

        Returns:
            `[s/cp, ..., out_features/tp]`, or `[s/cp, ..., out_features]` with `gather_output`.
        """
        y = self._map_tokens(x, partition)
        return self.shard.gather(y, -1) if self.gather_output else y

    def _map_tokens(
        self, x: Tensor, partition: Partition | None, function: OfMatmul | None = None
    ) -> Tensor:
        """Return the matmul of this rank's CP chunk, or a token-wise `function` of it."""
        self.parallel.check_usable()
        gathers = self.sequence_parallel and self.shard.group.size > 1
        if not gathers and function is None:
            return self._local_matmul(x)
        self._check_width(x, self.in_features)
        if not gathers and function is not None:
            return function(self._matmul(), x)
        layout = self.token_layout(x, partition)
        return schedule.regathering(self.parallel, self._gather_and_map, x, layout, function)

    def _gather_and_map(self, x: Tensor, layout: TokenLayout, function: OfMatmul | None) -> Tensor:
        gathering = schedule.start_gathering(self.parallel, x, self.sequence_dim, layout)
        if not gathering.steps.overlaps:
            x = gathering.whole()
            return self._local_matmul(x) if function is None else function(self._matmul(), x)
        uses = FixedUses([self])
        if not self._is_token_wise:
            return uses.call(self._local_matmul, gathering.whole())
        matmul = uses.call(self._matmul).with_late_weight_gradient()
        result = gathering.reader(matmul if function is None else partial(function, matmul))
        gathering.wait()
        return result()


class RowParallelLinear(ParallelLinear):
    """A linear layer whose input features are sharded over the TP ranks.

    The ranks' results are all-reduced. Under sequence parallelism they are reduce-scattered
    instead, so that each rank keeps its own tokens.

    The state dict has `weight`, in full `[out_features, in_features]` and sharded along dim 1, and
    a replicated `bias` of `[out_features]`.

    Args:
        in_features: the full width of the input. It need not be a multiple of the TP size.
        out_features: the width of the output.
        bias: whether the layer has a bias, which is added once to the sum.
        input_is_parallel: whether the input holds only this rank's features, as the output of a
            `ColumnParallelLinear` does. Otherwise it holds all.
        parts: a `Partition` of the input features over the TP ranks. None balances them. For a
            fused weight, pass a list with one partition per part.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        input_is_parallel: bool = True,
        parts: Partition | Sequence[Part] | None = None,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        self.input_is_parallel = input_is_parallel
        self._create((out_features, in_features), 1, bias, parts)
        if self.shard.shared:
            raise ValueError(f"parts={parts} overlap, so the sum would count features twice.")

    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Multiply by this rank's shard, and sum over the TP ranks. All TP ranks must call it.

        Args:
            x: `[s/cp, ..., in_features/tp]`, this rank's features of its CP chunk.
            partition: how to shard the result under sequence parallelism. None shards it as
                `split_sequence` does.

        Returns:
            `[s/(cp tp), ..., out_features]`.
        """
        self.parallel.check_usable()
        if self.shard.group.size == 1:
            return self._local_matmul(x)
        if not self.input_is_parallel:
            if x.shape[-1] != self.in_features:
                raise ValueError(
                    f"The input has {x.shape[-1]} features, but with input_is_parallel=False the "
                    f"layer takes all in_features={self.in_features}."
                )
            x = self.shard.cut(x, -1)
        if not self.sequence_parallel:
            return self._complete(self._local_matmul(x))
        self._check_width(x, self.shard.local_length)
        steps = self._steps(x, self._partition_of_chunk(x.shape[self.sequence_dim], partition))
        if not (steps.overlaps and self._is_token_wise):
            terms = steps.split(self._local_matmul(x))
            return self._complete(steps.reduce_scatter(lambda step: terms[step]))
        matmul, by_step = self._matmul(), steps.split(x)
        return self._complete(steps.reduce_scatter(lambda step: matmul(by_step[step])))

    def _steps(self, like: Tensor, chunk: Partition) -> Steps:
        """Return the steps in which the ranks' results for a CP chunk are reduce-scattered."""
        group, dim = self.token_axes.tp, self.sequence_dim
        return schedule.steps_for(self.parallel, group, chunk, like, dim, self.out_features)

    def _complete(self, y: Tensor) -> Tensor:
        """Sum over the ranks, unless a reduce-scatter has, and add the bias to the sum."""
        if self.parallel.tp_size == 1:
            return y
        if not self.sequence_parallel:
            y = all_reduce(y, self.parallel.groups.tp)
        return y if (bias := self._added_bias) is None else y + bias.to(y.dtype)

    def _partition_of_chunk(self, length: int, partition: Partition | None) -> Partition:
        if partition is None:
            return Partition.balanced(length, self.parallel.tp_size)
        chunk = self.token_axes.layout_of(partition, self.parallel.tp_size).over_tp
        if chunk.total != length:
            raise ValueError(
                f"The input has {length} tokens, but {partition} gives this rank's CP chunk "
                f"{chunk.total}. Pass the partition that the sequence was sharded by."
            )
        return chunk
