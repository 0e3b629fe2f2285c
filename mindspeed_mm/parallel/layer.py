"""What every parallel layer has in common. Internal."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .context import ParallelContext, get_parallel_context
from .exchanges.tokens import TokenAxes, TokenLayout
from .partition import Partition


class ParallelLayer(nn.Module):
    """A module that binds its context when it is built: the one passed in, or the current one."""

    def __init__(
        self,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__()
        self.parallel = get_parallel_context() if parallel is None else parallel
        if sequence_parallel is None:
            sequence_parallel = self.parallel.sequence_parallel
        self.sequence_parallel = sequence_parallel
        self.sequence_dim = sequence_dim
        self.parallel.watch(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.parallel.watch(self)  # a deep copy

    @property
    def layer_options(self) -> dict[str, Any]:
        """The keywords that build a sublayer on the same tokens as this layer."""
        return {
            "parallel": self.parallel,
            "sequence_parallel": self.sequence_parallel,
            "sequence_dim": self.sequence_dim,
        }

    @property
    def token_axes(self) -> TokenAxes:
        return self.parallel.token_axes("all", self.sequence_parallel)

    def token_layout(self, x: Tensor, partition: Partition | None) -> TokenLayout:
        """Return where the tokens of `x` are. Without a `partition`, this gathers the lengths."""
        if partition is None:
            return self.parallel.gather_layout(x, self.sequence_dim, self.token_axes)
        layout = self.token_axes.layout_of(partition, self.parallel.tp_size)
        layout.check(x.shape[self.sequence_dim], "input")
        return layout
