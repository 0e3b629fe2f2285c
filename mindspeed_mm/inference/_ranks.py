"""What the tensor-parallel ranks of one engine tell each other, to stay in step."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.agreement import require_same, share

from ._generation import Generation

T = TypeVar("T")


class Ranks:
    def __init__(self, parallel: ParallelContext) -> None:
        self._group = parallel.groups.replica_host

    def gather(self, value: T) -> list[T]:
        return share(self._group, lambda: value)

    def from_first(self, value: T) -> T:
        """Return the first rank's value. Ranks may have drawn other seeds, or round otherwise."""
        return self.gather(value if self._group.rank == 0 else None)[0]  # type: ignore[return-value]

    def require_same_requests(self, generations: Sequence[Generation]) -> None:
        if self._group.size == 1:
            return
        checksum = 0
        for generation in generations:
            sequence, settings = generation.sequence, replace(generation.settings, seed=None)
            images = sequence.images and sequence.images.digest
            facts = (len(sequence.tokens), hash(tuple(sequence.tokens)), images, settings)
            checksum = zlib.crc32(repr(facts).encode(), checksum)
        mine = {"number of requests": len(generations), "checksum of the requests": checksum}
        remedy = "All ranks of a replica must add and cancel the same requests, in the same order."
        require_same(self._group, self.gather(mine), remedy)
