"""Dropout on hidden states."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.layer import ParallelLayer

__all__ = ["Dropout"]


class Dropout(ParallelLayer):
    """Zero each element of a split sequence with probability `p`."""

    def __init__(
        self,
        p: float = 0.5,
        *,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        if not 0 <= p <= 1:
            raise ValueError(f"The dropout probability {p} must be from 0 to 1.")
        self.p = p

    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        return F.dropout(x, self.p, self.training)
