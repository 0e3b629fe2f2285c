"""How long work takes on a cluster. Internal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mindspeed_mm.parallel.settings import check_counts

Pattern = Literal["all_to_all", "shift", "ring"]

GIB = 2**30
_MOST_DEVICES = 2**16
_LAUNCH_SECONDS = 5e-6
_HOP_SECONDS = 1e-5
_HOST_WAIT_SECONDS = 1e-4  # from the end of a device's queue until the host has filled it again
_USABLE_MEMORY = 0.9  # the rest is for fragmentation and the runtime


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Equal devices in equal nodes. Speeds are sustained ones, not those of a data sheet.

    Attributes:
        memory: GiB of one device.
        tflops: what one device reaches in large matmuls.
        memory_bandwidth: GB/s between a device and its memory.
        node_link: GB/s that one device can send to others in its node.
        network_link: GB/s that one device can send to other nodes, while all do.
        communicator_memory: MiB that the collective library takes for each group in use. HCCL
            takes twice HCCL_BUFFSIZE. On CPUs it is not counted.
        accelerator: False for CPUs over gloo, which overlap earlier and use other collectives.
    """

    devices: int
    memory: float
    tflops: float = 200.0
    memory_bandwidth: float = 1200.0
    devices_per_node: int = 8
    node_link: float = 100.0
    network_link: float = 20.0
    communicator_memory: float = 400.0
    accelerator: bool = True

    def __post_init__(self) -> None:
        check_counts(devices=self.devices, devices_per_node=self.devices_per_node)
        if self.devices > _MOST_DEVICES:
            raise ValueError(f"devices={self.devices} is more than the limit of {_MOST_DEVICES}.")
        for name in ("memory", "tflops", "memory_bandwidth", "node_link", "network_link"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{name}={value} must be a positive, finite number.")
        if not 0 <= self.communicator_memory < math.inf:
            raise ValueError(
                f"communicator_memory={self.communicator_memory} must be a finite number of MiB, "
                "0 or more."
            )

    @property
    def usable_bytes(self) -> int:
        return int(_USABLE_MEMORY * self.memory * GIB)

    @property
    def communicator_bytes(self) -> int:
        return round(self.communicator_memory * 2**20) if self.accelerator else 0

    @property
    def host_wait_seconds(self) -> float:
        """How long a device idles when its host reads a value from it."""
        return _HOST_WAIT_SECONDS if self.accelerator else 0.0

    def compute_seconds(self, flops: float, touched_bytes: float) -> float:
        """An operator takes as long as the slowest of its arithmetic, its memory and its launch."""
        arithmetic, memory = flops / self.tflops / 1e12, touched_bytes / self.memory_bandwidth / 1e9
        return max(arithmetic, memory, _LAUNCH_SECONDS)

    def send_seconds(self, sent_bytes: float, ranks: Sequence[int], pattern: Pattern) -> float:
        """Return the time of a collective among `ranks` in which each sends `sent_bytes`."""
        if len(ranks) == 1:
            return 0.0
        node = ranks[0] // self.devices_per_node
        near = sum(rank // self.devices_per_node == node for rank in ranks)
        share_between_nodes = {
            "all_to_all": (len(ranks) - near) / (len(ranks) - 1),
            "shift": 1.0,  # all wait for the pair that lies on two nodes
            "ring": 1 / near,  # the library runs a ring through each device's network card
        }
        far = 0.0 if near == len(ranks) else share_between_nodes[pattern]
        inside = 1 - far if pattern == "all_to_all" else float(near > 1)
        wire = sent_bytes * max(inside / self.node_link, far / self.network_link) / 1e9
        return wire + _HOP_SECONDS * (1 if pattern == "shift" else math.log2(len(ranks)))
