"""What a rank remembers between two messages to the other ranks of its replica. Internal."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field

from torch import Tensor

from .checksums import Checksum, checksum
from .spot_checks import SpotCheck


@dataclass
class History:
    """One context's count of gathers, with the seeds and inputs that none has compared yet."""

    gathers: int = 0
    draws: int = 0
    seeds: int = 0  # one checksum of all
    splits: int = 0
    mixtures: int = 0  # how many were built
    has_warned: bool = False
    split_input: Checksum | None = None  # of the last `split_sequence` that has read its input
    silent_draws: SpotCheck = field(default_factory=SpotCheck)

    def note_seed(self, seed: bytes) -> None:
        self.draws, self.seeds = self.draws + 1, zlib.crc32(seed, self.seeds)

    def note_split(self, x: Tensor, always: bool) -> None:
        """Have the next report compare a full sequence, since splitting it must send nothing.

        Reading it waits for the device. So unless `always` is set, only the first call does, which
        is enough to show a data loader's fault.
        """
        self.splits += 1
        if self.splits == 1 or always:
            self.split_input = checksum(x, read=True).shortened()
