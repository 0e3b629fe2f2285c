"""Dropout on hidden states."""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import InputChecks, raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.mesh.topology import ALONE
from mindspeed_mm.random.hashing import Cut, random_bits

__all__ = ["Dropout"]


class Dropout(ParallelLayer):
    """Zero each element with probability `p`, by a mask that is the same in every layout.

    The mask belongs to the global batch, of which each replica holds equally many samples.

    Args:
        batch_dim: by default the first dim that is not `sequence_dim`. A matrix with
            `sequence_dim=0` is [tokens or samples, features].
        whole: whether every rank of the replica holds the whole input, such as a pooled vector.
        feature_partition: how the last dim is cut over the TP ranks, if it is. Such an input
            covers the CP chunk, so pass `sequence_parallel=False` too.
    """

    def __init__(
        self,
        p: float = 0.5,
        *,
        batch_dim: int | None = None,
        whole: bool = False,
        feature_partition: Partition | None = None,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        if not 0 <= p <= 1:
            raise ValueError(f"The dropout probability {p} must be from 0 to 1.")
        if feature_partition is not None and len(feature_partition) != self.parallel.tp_size:
            raise ValueError(
                f"feature_partition={feature_partition} must have one run for each of the "
                f"{self.parallel.tp_size} tensor-parallel rank(s)."
            )
        self.p, self.batch_dim, self.whole = p, batch_dim, whole
        self.feature_partition = feature_partition

    def _input_checks(self, _: object) -> InputChecks:
        return InputChecks.ALWAYS if self.training and self.p else InputChecks.NEVER

    @raises_on_all_ranks(_input_checks)
    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Drop from this rank's tokens. Without a `partition`, the ranks tell their lengths."""
        if not self.training or self.p == 0:
            return x
        self.parallel.check_usable()
        axes = TokenAxes(ALONE, ALONE) if self.whole else self.token_axes
        cut = Cut(self.parallel, axes, self.sequence_dim, self.batch_dim, self.feature_partition)
        threshold = min(int(self.p * 2**32), 2**32 - 1) - 2**31
        kept = random_bits(x, cut, partition) >= threshold
        return (x * kept).mul_(0.0 if self.p == 1 else 1 / (1 - self.p))

    def extra_repr(self) -> str:
        return f"p={self.p}"
