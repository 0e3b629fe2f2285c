"""Attending to one group of heads while the others are in flight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import QUERY, ROLES, Core
from mindspeed_mm.parallel.exchanges.steps import concatenated
from mindspeed_mm.parallel.exchanges.transport import Pending

from ._inputs import Projected

Arriving = Callable[[], Sequence[Tensor]]  # waits for a group's queries, keys and values


def send(core: Core, streams: Sequence[Projected]) -> list[Arriving]:
    def by_stream(group: int, role: int) -> list[Tensor]:
        return [stream.heads(role, group) for stream in streams]

    # With many groups, the calls cost more than a copy. Only the first group has to leave early.
    many = len(core.groups) > 2
    return [
        (_send_packed if many and group > 0 else send_group)(core, heads, partial(by_stream, group))
        for group, heads in enumerate(core.groups)
    ]


def send_group(core: Core, heads: Heads, by_stream: Callable[[int], Sequence[Tensor]]) -> Arriving:
    """Start a group's queries, keys and values. Each is asked for once the one before has left."""
    exchanges = core.exchanges(heads)

    def start(role: int) -> Pending:
        x = concatenated(by_stream(role), 0)
        return (lambda: x) if exchanges is None else exchanges[0 if role == QUERY else 1].start(x)

    in_flight = [start(role) for role in ROLES]
    return lambda: [wait() for wait in in_flight]


def _send_packed(
    core: Core, heads: Heads, by_stream: Callable[[int], Sequence[Tensor]]
) -> Arriving:
    """Start a group's queries, keys and values as one batch, if they are alike."""
    exchanges = core.exchanges(heads)
    qkv = [concatenated(by_stream(role), 0) for role in ROLES]
    forms = {(x.shape, x.dtype, x.requires_grad) for x in qkv}
    if exchanges is None or exchanges[0] != exchanges[1] or len(forms) > 1:
        return send_group(core, heads, lambda role: [qkv[role]])
    wait, batches = exchanges[0].start(torch.cat(qkv, 1)), [x.shape[1] for x in qkv]
    return lambda: wait().split(batches, 1)


def send_back(core: Core, heads: Heads, out: Tensor) -> Pending:
    exchanges = core.exchanges(heads)
    return (lambda: out) if exchanges is None else exchanges[0].adjoint().start(out)


def attend_groups(core: Core, arriving: list[Arriving]) -> list[Pending]:
    return [send_back(core, heads, core.attend(heads, *arriving.pop(0)())) for heads in core.groups]
