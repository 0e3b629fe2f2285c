"""Draw from another stream of random numbers for the length of a block."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager

import numpy as np
import torch

from mindspeed_mm.parallel import ParallelContext, get_parallel_context

from ._seeding import set_random_seed
from ._states import (
    RandomState,
    get_current_random_state,
    set_random_state,
)
from .seeds import draw_seed, note_seed


class RandomStates(MutableMapping[str, RandomState]):
    """A mapping from names to random states, for `branch_random_state`.

    A state can be replaced, but no name can be added or removed.

    Args:
        states: The first state under each name, such as one from `get_current_random_state`.
    """

    def __init__(self, states: Mapping[str, RandomState]) -> None:
        for key, state in states.items():
            _check_entry(key, state)
        self._states = dict(states)

    def __getitem__(self, key: str) -> RandomState:
        """Return the state that has this name."""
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
        """Iterate over the names."""
        return iter(self._states)

    def __len__(self) -> int:
        """Return the number of names."""
        return len(self._states)

    def __repr__(self) -> str:
        return f"RandomStates({list(self)})"


def _check_entry(key: object, state: object) -> None:
    if not isinstance(key, str) or not isinstance(state, RandomState):
        raise ValueError(
            f"RandomStates maps a str to a RandomState, got {key!r} and a {type(state).__name__}. "
            "Take a state with get_current_random_state()."
        )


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
    """Draw from a named random state inside a `with` block.

    On leaving, also after an error, the advanced state is stored under its name. The generators
    then go back to where they were before the block. It needs no communication.

    Args:
        random_states: The named states.
        key: The name of the state to draw from.
        enabled: With False, the block draws from the global generators as usual.
    """
    if not enabled:
        yield
        return
    with _restoring():
        set_random_state(random_states[key])
        try:
            yield
        finally:
            random_states[key] = get_current_random_state()


@contextmanager
def per_replica(*, parallel: ParallelContext | None = None) -> Iterator[None]:
    """Give each data-parallel replica its own random numbers inside a `with` block.

    Draws from torch, numpy or Python then differ between replicas, and agree between the ranks of
    one replica. They depend on the number of replicas. All ranks must enter the block. Whatever
    happens inside, the generators outside advance by one draw, so the ranks stay in step.

    Args:
        parallel: The context. The default is the current one.
    """
    parallel = get_parallel_context() if parallel is None else parallel
    drawn = draw_seed()
    note_seed(parallel, torch.tensor(drawn, device="cpu"))
    seed = np.random.SeedSequence([drawn, parallel.dp_rank]).generate_state(1)[0]
    with _restoring():
        set_random_seed(int(seed))
        yield
