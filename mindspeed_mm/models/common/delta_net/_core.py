"""The core of a delta net, for sequences that start in this call."""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.backends.delta_rule import causal_convolution
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.ulysses import UlyssesCore

from ._mixer import Mixer


class DeltaCore(UlyssesCore):
    """Runs the convolution and the rule on the full sequence, for a share of the heads.

    A recurrence cannot go round a ring, so all CP ranks exchange heads, whatever the CP algorithm.

    Args:
        chunks: the CP ranks' chunks of the sequence.
        bounds: the borders of packed documents.
    """

    def __init__(
        self,
        parallel: ParallelContext,
        mixer: Mixer,
        chunks: Partition,
        bounds: tuple[int, ...] | None,
    ) -> None:
        super().__init__(parallel, mixer.heads, chunks, chunks, parallel.groups.cp)
        self._mixer, self._bounds = mixer, bounds

    def attend(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mixer = self._mixer.narrowed(self.share_of(heads))
        channels, log_decay, beta = mixer.unpack(q, k, v)
        convolved = causal_convolution(channels, mixer.taps, self._bounds)
        return mixer.recur(convolved, log_decay, beta, bounds=self._bounds)[0]
