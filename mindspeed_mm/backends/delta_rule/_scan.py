"""Carry the state from chunk to chunk, which is the only sequential part of the rule."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.derivatives import is_transformed

Three = tuple[Tensor, Tensor, Tensor]


def scan(values: Tensor, erasers: Tensor, keys: Tensor, decays: Tensor, state: Tensor) -> Three:
    """Return each chunk's updates, each chunk's first state, and the last state.

    Args:
        values: [n, heads, c, ev], the updates from a state of zeros.
        erasers: [n, heads, c, ek], whose product with the first state is taken from those.
        keys: [n, heads, c, ek], decayed until the end of their chunk.
        decays: [n, heads, 1, 1], over a whole chunk.
        state: [heads, ek, ev].
    """
    function = _forwards if is_transformed() else _Scan.apply
    return function(values, erasers, keys, decays, state)


def _forwards(
    values: Tensor, erasers: Tensor, keys: Tensor, decays: Tensor, state: Tensor
) -> Three:
    updates, firsts = [], []
    for value, eraser, key, decay in zip(values, erasers, keys.mT, decays, strict=True):
        firsts.append(state)
        updates.append(value.baddbmm(eraser, state, alpha=-1))
        state = (state * decay).baddbmm(key, updates[-1])
    return torch.stack(updates), torch.stack(firsts), state


def _backwards(
    of_updates: Tensor,
    of_firsts: Tensor,
    of_state: Tensor,
    erasers: Tensor,
    keys: Tensor,
    decays: Tensor,
) -> Three:
    """Return the gradients of each chunk's values, of each chunk's last state, and of the first."""
    of_values, of_lasts = [], []
    chunks = zip(of_updates, of_firsts, erasers.mT, keys, decays, strict=True)
    for of_update, of_first, eraser, key, decay in reversed(list(chunks)):
        of_lasts.append(of_state)
        of_values.append(of_update.baddbmm(key, of_state))
        of_state = of_first.addcmul(of_state, decay).baddbmm(eraser, of_values[-1], alpha=-1)
    return torch.stack(of_values[::-1]), torch.stack(of_lasts[::-1]), of_state


# To a compiler each loop is one operator. Unrolled, it would need a graph for each length.
_opaque_forwards = torch.library.custom_op("mindspeed_mm::delta_scan", _forwards, mutates_args=())
_opaque_backwards = torch.library.custom_op(
    "mindspeed_mm::delta_scan_backward", _backwards, mutates_args=()
)


@_opaque_forwards.register_fake
def _results_like(
    values: Tensor, erasers: Tensor, keys: Tensor, decays: Tensor, state: Tensor
) -> Three:
    firsts = state.new_empty(values.shape[0], *state.shape)
    return values.new_empty(values.shape), firsts, state.new_empty(state.shape)


@_opaque_backwards.register_fake
def _gradients_like(of_updates: Tensor, of_firsts: Tensor, of_state: Tensor, *_: Tensor) -> Three:
    of_values, of_lasts, of_first = (
        x.new_empty(x.shape) for x in (of_updates, of_firsts, of_state)
    )
    return of_values, of_lasts, of_first


class _Scan(torch.autograd.Function):
    """Autograd would put all gradients into the loop. Only that of the state has to be there."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, erasers: Tensor, keys: Tensor, decays: Tensor, state: Tensor
    ) -> Three:
        loop = _opaque_forwards if torch.compiler.is_compiling() else _forwards
        updates, firsts, last = loop(values, erasers, keys, decays, state)
        ctx.save_for_backward(updates, firsts, erasers, keys, decays)
        return updates, firsts, last

    @staticmethod
    def backward(
        ctx: Any, of_updates: Tensor, of_firsts: Tensor, of_last: Tensor
    ) -> tuple[Tensor, ...]:
        updates, firsts, *factors = ctx.saved_tensors
        loop = _opaque_backwards if torch.compiler.is_compiling() else _backwards
        of_values, of_lasts, of_state = loop(of_updates, of_firsts, of_last, *factors)
        of_erasers, of_keys = -(of_values @ firsts.mT), updates @ of_lasts.mT
        of_decays = (of_lasts * firsts).sum((2, 3), keepdim=True)
        return of_values, of_erasers, of_keys, of_decays, of_state
