"""Attention that shares its communication with a feed-forward branch. Internal."""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.backends.torch_internals import is_fake
from mindspeed_mm.models.common.linear import RowParallelLinear
from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.attention import route
from mindspeed_mm.parallel.partition import Span
from mindspeed_mm.random.seeds import draw_seed

from ._call_layouts import check_call
from ._output import OutputProjection
from ._parallel import ParallelAttention
from ._parts import build_core, build_input
from .argument_types import Mask, SideBranch
from .call import uncompiled_under_block_masks


class SingleStreamAttention(ParallelAttention):
    """The input projections and the core. The output projection belongs to the block."""

    def _build_output(self, features: list[Span], bias: bool, dropout: float) -> None:
        # Released seeds spend a draw here, and must keep the weights that follow.
        if not (self.proj_q.weight.is_meta or is_fake(self.proj_q.weight)):
            draw_seed()

    @property
    def _uses_dropout(self) -> bool:
        return self.training and self.attention_dropout > 0

    @uncompiled_under_block_masks
    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        mask: Mask | None,
        layout: str,
        rotary: Tensor | None,
        partition: Partition,
        side: SideBranch,
        proj_out: RowParallelLinear,
    ) -> Tensor:
        """Return `proj_out` of the attended heads and the side's features, laid end to end."""
        if self._replaces("function_after_core_attention") or "proj_out" in self._modules:
            raise ValueError(
                "A single-stream block projects attention's result together with its feed-forward "
                "branch, so its attention has no function_after_core_attention and no proj_out. "
                "Hook or replace the block's proj_out instead."
            )
        call = check_call(self, x, None, layout, rotary, partition, None, mask)
        core = build_core(self, call.x, call.queries, call.keys, mask)
        output = OutputProjection(proj_out, None, call, self.head_dim, layout)
        (out,) = route.run([build_input(self, call, side)], core, [output])
        return output.finish(out)
