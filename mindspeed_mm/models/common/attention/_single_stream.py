"""Attention that shares its gather and its output projection with a feed-forward branch."""

from __future__ import annotations

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from mindspeed_mm.models.common.linear import RowParallelLinear
from mindspeed_mm.parallel import Partition, route
from mindspeed_mm.parallel.partition import Span
from mindspeed_mm.random._seeds import draw_seed

from ._output import OutputProjection
from ._parallel import ParallelAttention
from ._projections import Side


class SingleStreamAttention(ParallelAttention):
    """The input projections and the core. The output projection belongs to the block."""

    def _build_output(self, features: list[Span], bias: bool, dropout: float) -> None:
        # Released seeds spend a draw here, and must keep the weights that follow.
        if not (self.proj_q.weight.is_meta or is_fake(self.proj_q.weight)):
            draw_seed()

    @property
    def _draws(self) -> bool:
        return self.training and self.attention_dropout > 0

    def attend_beside(
        self,
        side: Side,
        proj_out: RowParallelLinear,
        x: Tensor,
        mask: Tensor | None,
        layout: str,
        rotary: Tensor | None,
        partition: Partition,
    ) -> Tensor:
        """Return `proj_out` of the attended heads and the side's features, laid end to end."""
        call = self._check(x, None, layout, rotary, partition, None, mask)
        core = self._core(call.x, call.queries, call.keys, mask)
        output = OutputProjection(proj_out, None, call, self.head_dim, layout)
        (out,) = route.run([self._projections(call, side)], core, [output])
        return output.finish(out)
