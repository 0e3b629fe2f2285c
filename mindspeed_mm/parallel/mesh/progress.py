"""How many collectives this rank has started on each process group. Internal."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from mindspeed_mm.backends.torch_internals import (
    collectives_started,
    devices_of,
    library_of,
    timeout_of,
)


@dataclass(frozen=True)
class Channel:
    """One back end of one process group. It does not keep the group alive."""

    name: str  # the same on all members
    device: torch.device
    library: str
    timeout: float | None
    ranks: list[int] = field(compare=False)

    @property
    def blocks_host(self) -> bool:
        """Gloo raises in the waiting thread. NCCL and HCCL let the host run ahead of the device."""
        return self.library == "gloo"


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, list[Channel]] = weakref.WeakKeyDictionary()


def started_collectives(groups: Iterable[dist.ProcessGroup]) -> dict[Channel, int]:
    """Return how many collectives this rank has started on each group. It waits for nothing.

    NCCL and HCCL count alike on all members. Gloo also counts sends and receives, which may differ.
    """
    counts = {}
    for group in groups:
        # Another thread may be making or destroying the group, and some back ends do not count.
        with contextlib.suppress(KeyError, RuntimeError, AttributeError):
            if group not in _channels:
                _channels[group] = _channels_of(group)
            for channel in _channels[group]:
                counts[channel] = collectives_started(library_of(group, channel.device))
    return counts


def _channels_of(group: dist.ProcessGroup) -> list[Channel]:
    ranks = dist.get_process_group_ranks(group)
    channels = {}
    for device in devices_of(group) if len(ranks) > 1 else ():
        backend = library_of(group, device)
        library = backend.name().lower()
        if library in ("gloo", "nccl", "hccl"):
            timeout = timeout_of(backend)
            name = f"{library} {group.group_name} {min(ranks)}"
            seconds = None if timeout is None else timeout.total_seconds()
            channels[name] = Channel(name, device, library, seconds, ranks)
    return list(channels.values())
