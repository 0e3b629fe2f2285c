"""Linear layers whose weight is cut over the tensor-parallel ranks, by rows or by columns.

Neither is an `nn.Linear`, so that no outside tool takes a shard for a whole weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext, Partition, local_parameter, schedule
from mindspeed_mm.parallel.collectives import all_reduce
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.sharding import Part, Shard, declare_shard
from mindspeed_mm.random._weights import init_normal_

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]


class _ParallelLinear(ParallelLayer):
    weight: nn.Parameter
    bias: nn.Parameter | None

    def _create(
        self, shape: tuple[int, int], dim: int, bias: bool, parts: Partition | Sequence[Part] | None
    ) -> None:
        """Make this rank's share of a weight of `shape`, which is cut along `dim`."""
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
        self.adapter: nn.Module | None = None  # adds to this rank's product; see `lora`
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_normal_(self, "weight", self.parallel.settings.init_method_std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply by this rank's share of the weight. Nothing is sent."""
        weight = local_parameter(self, "weight")
        if x.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"The input has {x.shape[-1]} features, but {type(self).__name__}"
                f"({self.extra_repr()}) takes {self.weight.shape[1]} on this rank."
            )
        y = backends.linear(x, weight, bias)
        return y if self.adapter is None else y + self.adapter(x).to(y.dtype)

    @property
    def _token_wise(self) -> bool:
        """Whether `_product` may be given the tokens piece by piece."""
        return self.adapter is None

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, tp={self.parallel.tp_size}"
        )


class ColumnParallelLinear(_ParallelLinear):
    """A linear layer of which each TP rank computes some of the output features.

    Under sequence parallelism it first gathers the TP ranks' tokens, so the output covers this
    rank's whole CP chunk. For an input that all TP ranks hold, pass `sequence_parallel=False`.

    Args:
        gather_output: whether every rank gets all output features.
        parts: who computes which features; for a fused weight, a list with one entry per part.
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

    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Map [s/(cp tp), ..., in] to [s/cp, ..., out/tp]."""
        self.parallel.check_usable()
        bias = None if self.bias is None else local_parameter(self, "bias")
        if self.sequence_parallel and self.parallel.tp_size > 1:
            layout, product = self.token_layout(x, partition), partial(self._product, bias=bias)
            y = schedule.project_gathered(
                self.parallel, product, x, self.sequence_dim, layout, token_wise=self._token_wise
            )
        else:
            y = self._product(x, bias)
        return self.shard.gather(y, -1) if self.gather_output else y


class RowParallelLinear(_ParallelLinear):
    """A linear layer of which each TP rank reads some of the input features.

    The ranks' results are summed. Under sequence parallelism each rank keeps its own tokens of
    the sum: those of `partition`, or without one, those that `split_sequence` gives it.

    Args:
        input_is_parallel: whether the input holds just this rank's features, or all.
        parts: who reads which features; for a fused weight, a list with one entry per part.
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
        """Map [s/cp, ..., in/tp] to [s/(cp tp), ..., out]."""
        self.parallel.check_usable()
        if self.parallel.tp_size == 1:
            return self._product(x, self.bias)
        if not self.input_is_parallel:
            if x.shape[-1] != self.in_features:
                raise ValueError(
                    f"The input has {x.shape[-1]} features, but with input_is_parallel=False the "
                    f"layer takes all in_features={self.in_features}."
                )
            x = self.shard.cut(x, -1)
        if not self.sequence_parallel:
            return self._add_bias(all_reduce(self._product(x, None), self.parallel.groups.tp))
        y = schedule.project_scattered(
            self.parallel,
            partial(self._product, bias=None),
            x,
            self.sequence_dim,
            self._cut_of_chunk(x.shape[self.sequence_dim], partition),
            width=self.out_features,
            token_wise=self._token_wise,
        )
        return self._add_bias(y)

    def _add_bias(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def _cut_of_chunk(self, length: int, partition: Partition | None) -> Partition:
        if partition is None:
            return Partition.balanced(length, self.parallel.tp_size)
        cut = self.token_axes.place(partition, self.parallel.tp_size).over_tp
        if cut.total != length:
            raise ValueError(
                f"The input has {length} tokens, but {partition} gives this rank's CP chunk "
                f"{cut.total}. Pass the partition that the sequence was cut by."
            )
        return cut
