"""The recurrent states that gated delta nets keep between steps.

A state sums up all tokens of its sequence so far. Unlike keys and values, it cannot be taken back
to an earlier token. So a sequence that has one shares no prefix, checks no draft, and starts again
from its first token whenever its state is lost.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.backends.kernel import at_least_float32
from mindspeed_mm.backends.transfer import to_device
from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from mindspeed_mm.models.llama import TextGenerator

from ._sequence import SequenceInput

NO_DRAFTS = "has a recurrent state, from which a rejected draft cannot be taken back"


class StateCache(NamedTuple):
    """One layer's states, with a row for each running sequence. Unused rows hold anything."""

    conv: Tensor  # [rows, kernel size - 1, channels], the last inputs of the convolution
    state: Tensor  # [rows, value heads, key head dim, value head dim]

    @classmethod
    def of(
        cls, layer: GatedDeltaNet, rows: int, dtype: torch.dtype, device: torch.device | str
    ) -> StateCache:
        conv, state = layer.state_shapes()
        return cls(
            torch.empty(rows, *conv, dtype=dtype, device=device),
            torch.empty(rows, *state, dtype=at_least_float32(dtype), device=device),
        )


class LayerStates(NamedTuple):
    """The states of a step's sequences in one layer, as `GatedDeltaNet` takes them."""

    cache: StateCache
    bounds: tuple[int, ...]  # of the sequences among the step's tokens
    rows: Tensor  # [sequences]
    is_new: Tensor | None  # [sequences], or None if no sequence starts in this step

    def read(self) -> tuple[Tensor, Tensor]:
        conv, state = (stored.index_select(0, self.rows) for stored in self.cache)
        if self.is_new is not None:
            conv.masked_fill_(self.is_new.view(-1, 1, 1), 0)
            state.masked_fill_(self.is_new.view(-1, 1, 1, 1), 0)
        return conv, state

    def write(self, conv: Tensor, state: Tensor) -> None:
        for stored, new in zip(self.cache, (conv, state), strict=True):
            stored.index_copy_(0, self.rows, new.to(stored.dtype))


def states_of_step(
    caches: Mapping[GatedDeltaNet, StateCache], feeds: Sequence[SequenceInput], device: torch.device
) -> dict[GatedDeltaNet, LayerStates]:
    if not caches:
        return {}
    bounds = (0, *accumulate(len(feed.tokens) for feed in feeds))
    rows = torch.tensor([feed.sequence.state_row for feed in feeds], device="cpu")
    is_new = torch.tensor([feed.start == 0 for feed in feeds], device="cpu")
    mask = to_device([is_new], device)[0] if is_new.any() else None
    (rows,) = to_device([rows], device)
    return {layer: LayerStates(cache, bounds, rows, mask) for layer, cache in caches.items()}


def recurrent_layers(model: TextGenerator) -> list[GatedDeltaNet]:
    return [module for module in model.decoder.modules() if isinstance(module, GatedDeltaNet)]


def bytes_per_state(model: TextGenerator) -> int:
    caches = (StateCache.of(layer, 1, model.dtype, "meta") for layer in recurrent_layers(model))
    return sum(stored.nbytes for cache in caches for stored in cache)


def require_no_state(model: TextGenerator) -> None:
    """Refuse a model as the draft or as the target of speculative decoding."""
    if recurrent_layers(model):
        raise ValueError(
            f"Speculative decoding is not supported, because {type(model).__name__} {NO_DRAFTS}. "
            "Leave out the draft."
        )
