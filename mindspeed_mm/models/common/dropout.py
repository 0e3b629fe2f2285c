"""Dropout on hidden states."""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import InputChecks, raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.mesh.topology import ALONE
from mindspeed_mm.random.hashing import Cut, drop, random_bits

__all__ = ["Dropout"]


class Dropout(ParallelLayer):
    """Dropout whose mask is the same in every layout.

    The mask depends only on the seed and on each element's global index. Every replica must
    hold equally many samples. The layer has no parameters.

    Args:
        p: the probability of zeroing an element. The others are scaled by `1 / (1 - p)`.
        batch_dim: the dim of the samples. None means the first that is not `sequence_dim`. A matrix
            with `sequence_dim=0` is read as `[tokens or samples, features]`.
        whole: whether the input is replicated on every rank of the replica, as a pooled vector is.
        feature_partition: how the last dim is sharded over the TP ranks, if it is. Such an input
            covers the CP chunk, so pass `sequence_parallel=False` too.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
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
                f"feature_partition={feature_partition} must have one slice for each of the "
                f"{self.parallel.tp_size} tensor-parallel rank(s)."
            )
        self.p, self.batch_dim, self.whole = p, batch_dim, whole
        self.feature_partition = feature_partition

    def _input_checks(self, _: object) -> InputChecks:
        return InputChecks.ALWAYS if self.training and self.p else InputChecks.NEVER

    @raises_on_all_ranks(_input_checks)
    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Apply dropout in training mode. All ranks of the replica must call it.

        Args:
            x: `[s/(cp tp), b, ...]`, this rank's tokens.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. Without it, the
                ranks first gather their lengths, which `torch.compile` cannot trace.

        Returns:
            A tensor that is shaped and sharded like `x`.
        """
        if not self.training or self.p == 0:
            return x
        self.parallel.check_usable()
        axes = TokenAxes(ALONE, ALONE) if self.whole else self.token_axes
        cut = Cut(self.parallel, axes, self.sequence_dim, self.batch_dim, self.feature_partition)
        return drop(x, random_bits(x, cut, partition), self.p)

    def extra_repr(self) -> str:
        return f"p={self.p}"
