"""Snapshots of the global generators, and named streams that branch off from them."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.mesh.group import Group

from .seeds import draw_seed, note_seed, set_random_seed


@dataclass(frozen=True, eq=False)
class RandomState:
    """The states of Python's, numpy's and torch's generators. `==` compares their values."""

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


class RandomStates(MutableMapping[str, RandomState]):
    """Named states. A state can be replaced, but the names are fixed."""

    def __init__(self, states: Mapping[str, RandomState]) -> None:
        for key, state in states.items():
            _check_entry(key, state)
        self._states = dict(states)

    def __getitem__(self, key: str) -> RandomState:
        return self._states[key]

    def __setitem__(self, key: str, state: RandomState) -> None:
        _check_entry(key, state)
        if key not in self._states:
            raise ValueError(
                f"{key!r} cannot be added to {list(self)}. Name it when you build RandomStates."
            )
        self._states[key] = state

    def __delitem__(self, key: str) -> None:
        raise ValueError(f"{key!r} cannot be deleted: the names {list(self)} are fixed.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)

    def __repr__(self) -> str:
        return f"RandomStates({list(self)})"


def _check_entry(key: object, state: object) -> None:
    if not isinstance(key, str) or not isinstance(state, RandomState):
        raise ValueError(
            f"RandomStates maps a str to a RandomState, got {key!r} and a {type(state).__name__}. "
            "Take a state with get_current_random_state()."
        )


def _device() -> torch.device | None:
    """Return the device of the running job, or None to have it detected."""
    context = get_parallel_context()
    return None if context.mesh is None else context.device


def get_current_random_state() -> RandomState:
    """Take a snapshot of the four generators. Nothing is drawn."""
    numpy_state: Any = np.random.get_state()
    device_state = backends.device_rng_state(_device())
    return RandomState(random.getstate(), numpy_state, torch.get_rng_state(), device_state)


def set_random_state(random_state: RandomState) -> None:
    """Put the four generators back to a snapshot."""
    random.setstate(random_state.random)
    np.random.set_state(random_state.numpy)
    torch.set_rng_state(random_state.torch_cpu)
    backends.set_device_rng_state(random_state.torch_device, _device())


@contextmanager
def _restoring() -> Iterator[None]:
    outer = get_current_random_state()
    try:
        yield
    finally:
        set_random_state(outer)


@contextmanager
def branch_random_state(
    random_states: RandomStates, key: str, enabled: bool = True
) -> Iterator[None]:
    """Draw from `random_states[key]` inside the block, and store how far it got on the way out."""
    if not enabled:
        yield
        return
    with _restoring():
        set_random_state(random_states[key])
        try:
            yield
        finally:
            random_states[key] = get_current_random_state()


def get_synced_random_state(random_state: RandomState, pg: dist.ProcessGroup | None) -> RandomState:
    """Return the state that the first rank of `pg` passes, without applying it. A collective."""
    group, message = Group.of(pg), [random_state]
    if group.size > 1:
        dist.broadcast_object_list(message, group.ranks[0], group.process_group)
    return message[0]


@contextmanager
def per_replica(*, parallel: ParallelContext | None = None) -> Iterator[None]:
    """Make plain draws differ between data-parallel replicas, and agree within each.

    Whatever happens inside, the generators outside advance by one draw, so ranks stay in step.
    """
    parallel = get_parallel_context() if parallel is None else parallel
    drawn = draw_seed()
    note_seed(parallel, torch.tensor(drawn, device="cpu"))
    seed = np.random.SeedSequence([drawn, parallel.dp_rank]).generate_state(1)[0]
    with _restoring():
        set_random_seed(int(seed))
        yield
