"""The base class of models that are ported from MindSpeed-MM."""

from __future__ import annotations

from typing import Any

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.layer import ParallelLayer

__all__ = ["MultiModalModule"]


class MultiModalModule(ParallelLayer):
    """A module that keeps its `config`, and the context it was built in as `parallel`."""

    def __init__(self, config: Any = None, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(parallel)
        self.config = config
        self.input_tensor: Any = None

    def set_input_tensor(self, input_tensor: Any) -> None:
        """Keep what the previous pipeline stage sent, for `forward` to read."""
        self.input_tensor = input_tensor

    def stage_layers(self, num_layers: int) -> range:
        """Return which of a model's layers this pipeline stage holds. Low stages take the rest."""
        stages = Partition.balanced(num_layers, self.parallel.pp_size)
        return range(*stages.span(self.parallel.pp_rank))
