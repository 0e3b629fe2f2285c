"""The last part of an attention layer: the output projection, with its dropout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from mindspeed_mm.models.common.hooks import is_plain
from mindspeed_mm.models.common.linear import RowParallelLinear
from mindspeed_mm.models.common.matmul import Matmul
from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.exchanges.steps import Steps
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes

from ._inputs import Call, swapped


def project_out(
    linear: nn.Module, x: Tensor, axes: TokenAxes, partition: Partition | None
) -> Tensor:
    """Call `proj_out`. Only a reduce-scatter needs the partition, so any module will do without."""
    return linear(x, partition=partition) if axes.tp.size > 1 else linear(x)


class OutputProjection:
    """One call's use of a `proj_out`. See `parallel.attention.parts.Output`.

    Args:
        linear_layout: that of the tokens that `linear` takes. The route's are "sbh".
    """

    def __init__(
        self,
        linear: Any,
        dropout: nn.Module | None,
        call: Call,
        head_dim: int,
        linear_layout: str = "sbh",
    ) -> None:
        self._linear, self._dropout, self._head_dim = linear, dropout, head_dim
        self.layout, self._call_layout, self._linear_layout = (
            call.queries,
            call.layout,
            linear_layout,
        )

    def project(self, features: Tensor) -> Tensor:
        x, layout = swapped(features, self._linear_layout), self.layout
        out = project_out(self._linear, x, layout.axes, layout.partition)
        return swapped(out, self._linear_layout)

    def is_plain(self) -> bool:
        return is_plain(self._linear, RowParallelLinear) and self._linear._is_token_wise

    def steps(self, like: Tensor) -> Steps:
        return self._linear._steps(swapped(like, self._linear_layout), self.layout.over_tp)

    def matmuls(self, groups: Sequence[Heads]) -> Sequence[Matmul]:
        sizes = [heads.query.size * self._head_dim for heads in groups]
        side = [span.size for span in self._linear.shard.local_spans[1:]]
        # The bias goes with the matmul that comes first, which adds it for free.
        return self._linear._matmul().split_inputs(sizes + side, len(groups) if side else 0)

    def complete(self, total: Tensor) -> Tensor:
        return swapped(self._linear._complete(total), self._linear_layout)

    def finish(self, out: Tensor) -> Tensor:
        """Turn what the route returns into the layer's result."""
        if self._dropout is not None:
            out = self._dropout(out, partition=self.layout.partition)
        return swapped(out, self._call_layout)


class OverriddenOutput(OutputProjection):
    """A `function_after_core_attention` of the user's, which does all of the above itself."""

    def __init__(self, stage: Callable[[Tensor, str], Tensor], call: Call) -> None:
        super().__init__(None, None, call, 0)
        self._stage = stage

    def project(self, features: Tensor) -> Tensor:
        return self._stage(features, self._call_layout)

    def is_plain(self) -> bool:
        return False

    def finish(self, out: Tensor) -> Tensor:
        return out
