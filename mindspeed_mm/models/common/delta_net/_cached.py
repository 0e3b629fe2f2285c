"""The core of a delta net, for sequences that go on from the states in a cache.

Sequences of similar length are padded into one batch. So the number of operators does not grow
with the number of sequences, and no number of one sequence meets those of another.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.backends.delta_rule import causal_convolution
from mindspeed_mm.backends.transfer import to_device
from mindspeed_mm.models.common.normalize import at_least_float32

from ._mixer import Mixer
from .states import RecurrentStates

Three = tuple[Tensor, Tensor, Tensor]


def continue_sequences(mixer: Mixer, states: RecurrentStates, *roles: Tensor) -> Tensor:
    """Map the route's three roles, each [n, 1, heads, e], to the outputs. Update the states."""
    tokens = [x.squeeze(1) for x in mixer.unpack(*roles)]
    bounds, (stored, state) = tuple(states.bounds), states.read()
    past = stored.to(tokens[0].dtype).transpose(0, 1)
    lengths = {stop - start for start, stop in pairwise(bounds)}
    if len(lengths) == 1:  # as in a step that only decodes
        shape = (len(bounds) - 1, lengths.pop())
        channels, *gates = (x.unflatten(0, shape).transpose(0, 1) for x in tokens)
        out, inputs, state = _advance(mixer, past, state, channels, *gates)
        out, past = out.transpose(0, 1).flatten(0, 1), inputs[len(channels) :]
    else:
        out, past, state = _advance_in_batches(mixer, bounds, past, state, tokens)
    states.write(past.transpose(0, 1).to(stored.dtype), state)
    return out[:, None]


def _advance(mixer: Mixer, past: Tensor, state: Tensor, channels: Tensor, *gates: Tensor) -> Three:
    """Return a batch's outputs, all inputs of its convolution, and its last state."""
    inputs = torch.cat((past, channels))
    if len(channels) == 1:  # a convolution would compute a row for each of the past tokens too
        products = at_least_float32(inputs) * mixer.taps.T[:, None]
        convolved = products.sum(0, keepdim=True).to(inputs.dtype)
    else:
        convolved = causal_convolution(inputs, mixer.taps)[len(past) :]
    out, last = mixer.recur(convolved, *gates, state=state)
    assert last is not None
    return out, inputs, last


class _Batch(NamedTuple):
    """Where to find some sequences, padded on the right to the longest of them."""

    sequences: Tensor  # [b]
    tokens: Tensor  # [s, b], among the step's tokens. Padding has the index after the last
    last_inputs: Tensor  # [kernel size - 1, b], among the convolution's flattened inputs


def _advance_in_batches(
    mixer: Mixer, bounds: tuple[int, ...], past: Tensor, state: Tensor, tokens: list[Tensor]
) -> Three:
    """Return the outputs, the convolution's last inputs and the states, in the step's order."""
    batches, token_order, sequence_order = _plan(bounds, len(past), state.device)
    # A token whose beta and log of the decay are 0 leaves the state as it is.
    padded = [torch.cat((x, x.new_zeros(1, x.shape[1]))) for x in tokens]
    outputs, pasts, lasts = [], [], []
    for batch in batches:
        start = past.index_select(1, batch.sequences), state.index_select(0, batch.sequences)
        out, inputs, last = _advance(mixer, *start, *(_rows(x, batch.tokens) for x in padded))
        outputs.append(out.flatten(0, 1))
        pasts.append(_rows(inputs.flatten(0, 1), batch.last_inputs))
        lasts.append(last)
    return (
        torch.cat(outputs).index_select(0, token_order),
        torch.cat(pasts, 1).index_select(1, sequence_order),
        torch.cat(lasts).index_select(0, sequence_order),
    )


def _rows(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index.flatten()).unflatten(0, index.shape)


@functools.lru_cache(maxsize=4)  # all layers of a step share it
@torch.inference_mode(False)
def _plan(
    bounds: tuple[int, ...], reach: int, device: torch.device
) -> tuple[list[_Batch], Tensor, Tensor]:
    """Return the batches, and what puts their tokens and their sequences back in order."""
    by_size = defaultdict(list)
    for sequence, (start, stop) in enumerate(pairwise(bounds)):
        by_size[(stop - start - 1).bit_length()].append(sequence)  # so padding is less than half
    with torch.device("cpu"):
        batches = [_batch(torch.tensor(bounds), torch.tensor(x), reach) for x in by_size.values()]
    token_order = torch.cat([batch.tokens.flatten() for batch in batches]).argsort()[: bounds[-1]]
    sequence_order = torch.cat([batch.sequences for batch in batches]).argsort()
    tables = [token_order, sequence_order, *(table for batch in batches for table in batch)]
    token_order, sequence_order, *tables = to_device(tables, device)
    return (
        [_Batch(*tables[i : i + 3]) for i in range(0, len(tables), 3)],
        token_order,
        sequence_order,
    )


def _batch(bounds: Tensor, sequences: Tensor, reach: int) -> _Batch:
    starts, lengths, count = bounds[sequences], bounds.diff()[sequences], len(sequences)
    steps = torch.arange(int(lengths.max()))[:, None]
    tokens = torch.where(steps < lengths, starts + steps, bounds[-1])
    last_inputs = (lengths + torch.arange(reach)[:, None]) * count + torch.arange(count)
    return _Batch(sequences, tokens, last_inputs)
