"""What a `GatedDeltaNet` needs of the cache that it generates with. Internal."""

from __future__ import annotations

from typing import Any, Protocol

from torch import Tensor


class RecurrentStates(Protocol):
    """One layer's states for the sequences of one step. See `GatedDeltaNet.state_shapes`."""

    @property
    def bounds(self) -> tuple[int, ...]:
        """The borders of the sequences among the step's tokens, starting at 0."""

    def read(self) -> tuple[Tensor, Tensor]:
        """Return the convolution's last inputs and the rule's state, with a row for each sequence.

        Both are zeros for a new sequence. The layer does not write to them.
        """

    def write(self, conv: Tensor, state: Tensor, /) -> None:
        """Store the same two for the next step."""


class RecurrentCache(Protocol):
    def recurrent_states(self, layer: Any, /) -> RecurrentStates:
        """Return the states of `layer`, which asks once in each call."""
