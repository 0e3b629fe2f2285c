"""The base class of models that are ported from MindSpeed-MM."""

from __future__ import annotations

from typing import Any

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.layer import ParallelLayer

__all__ = ["MultiModalModule"]


class MultiModalModule(ParallelLayer):
    """The base class of MindSpeed-MM's models. It has no parameters and no `forward`.

    Args:
        config: any object. It is kept as `self.config`.
        parallel: the parallel context, which is kept as `self.parallel`. None takes the current
            one.
    """

    def __init__(self, config: Any = None, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(parallel)
        self.config = config
        self.input_tensor: Any = None

    def set_input_tensor(self, input_tensor: Any) -> None:
        """Keep what the previous pipeline stage sent as `self.input_tensor`, for `forward`."""
        self.input_tensor = input_tensor

    def stage_layers(self, num_layers: int) -> range:
        """Return the indices of the layers that this pipeline stage holds.

        Args:
            num_layers: the number of layers in the full model. The first stages take the remainder.
        """
        stages = Partition.balanced(num_layers, self.parallel.pp_size)
        return range(*stages.span(self.parallel.pp_rank))
