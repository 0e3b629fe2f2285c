"""Form a group's communicator at a moment when all of its ranks are there.

NCCL and HCCL do it in the group's first collective, and block the host until every rank has come.
HCCL gives up after two minutes, which one rank may well spend on loading or compiling. Each
communicator also takes device memory, so only groups that are about to be used belong here.

Internal.
"""

from __future__ import annotations

from weakref import WeakSet

import torch
import torch.distributed as dist

from .agreement import all_reduce_
from .group import Group

_formed: WeakSet[dist.ProcessGroup] = WeakSet()


def form_communicator(group: Group, hosts: Group, device: torch.device) -> None:
    """Run a first collective on `group`, once. All of `hosts` call it, each with its own group."""
    if group.size == 1 or group.backend == "fake" or group.process_group in _formed:
        return
    assert group.process_group is not None
    _formed.add(group.process_group)
    all_reduce_(torch.zeros(1, dtype=torch.int32, device="cpu"), hosts)
    place = "cpu" if group.backend == "gloo" else device
    all_reduce_(torch.zeros(1, dtype=torch.int32, device=place), group)
