"""Snapshots of the global generators."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.parallel import get_parallel_context
from mindspeed_mm.parallel.mesh.group import Group


@dataclass(frozen=True, eq=False)
class RandomState:
    """A snapshot of the global generators, from `get_current_random_state`.

    `==` compares the values of two snapshots.

    Args:
        random: The state of Python's `random`.
        numpy: The state of numpy's global generator.
        torch_cpu: The state of torch's default CPU generator.
        torch_device: The state of the NPU's or GPU's default generator, if there is one.
    """

    random: tuple
    numpy: tuple
    torch_cpu: Tensor
    torch_device: Tensor | None = None  # the NPU's or GPU's, if there is one

    @property
    def torch_cuda(self) -> Tensor | None:
        """nanotron's name for `torch_device`."""
        return self.torch_device

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RandomState):
            return NotImplemented
        return _by_value(tuple(vars(self).values())) == _by_value(tuple(vars(other).values()))


def _by_value(item: Any) -> Any:
    if isinstance(item, tuple | list):
        return [_by_value(each) for each in item]
    return item.tolist() if isinstance(item, Tensor | np.ndarray) else item


def _device() -> torch.device | None:
    """Return the device of the running job, or None to have it detected."""
    context = get_parallel_context()
    return None if context.mesh is None else context.device


def get_current_random_state() -> RandomState:
    """Return a snapshot of the generators of Python, numpy, torch and the device."""
    numpy_state: Any = np.random.get_state()
    device_state = backends.device_rng_state(_device())
    return RandomState(random.getstate(), numpy_state, torch.get_rng_state(), device_state)


def set_random_state(random_state: RandomState) -> None:
    """Put this rank's generators back to a snapshot from `get_current_random_state`."""
    random.setstate(random_state.random)
    np.random.set_state(random_state.numpy)
    torch.set_rng_state(random_state.torch_cpu)
    backends.set_device_rng_state(random_state.torch_device, _device())


def get_synced_random_state(random_state: RandomState, pg: dist.ProcessGroup | None) -> RandomState:
    """Return the state that the first rank of a group passes, without applying it.

    All ranks of the group must call it.

    Args:
        random_state: This rank's snapshot.
        pg: The process group, such as `parallel.tp_pg`. None means all ranks.
    """
    group, message = Group.of(pg), [random_state]
    if group.size > 1:
        dist.broadcast_object_list(message, group.ranks[0], group.process_group)
    return message[0]
