"""Keep the tensor-parallel ranks of one engine in step."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Sequence
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.agreement import gather_results, require_same

from ._generation import Generation

T = TypeVar("T")


class Ranks:
    def __init__(self, parallel: ParallelContext) -> None:
        self._hosts, self._devices = parallel.groups.replica_host, parallel.groups.tp

    def gather(self, value: T) -> list[T]:
        """Return every rank's value. This is a message between the hosts."""
        return gather_results(self._hosts, lambda: value)

    def take_from_first(self, values: Tensor) -> None:
        """Overwrite `values` with the first rank's, from device to device.

        Ranks may have drawn other seeds, or round otherwise.
        """
        if self._devices.size > 1:
            dist.broadcast(values, self._devices.ranks[0], self._devices.process_group)

    def describe_requests(self, count: int, next_up: Sequence[Generation]) -> dict[str, int]:
        """Return what must be equal on all ranks before they enter the model's collectives."""
        if self._hosts.size == 1:
            return {}
        checksum = zlib.crc32(array("q", [generation.checksum() for generation in next_up]))
        return {"number of requests": count, "checksum of the requests": checksum}

    def require_same_requests(self, descriptions: Sequence[dict[str, int]]) -> None:
        remedy = "All ranks of a replica must add and cancel the same requests, in the same order."
        require_same(self._hosts, descriptions, remedy)
