"""Attending to one group of heads while the others are in flight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import KEY, QUERY, ROLES, VALUE, Core
from mindspeed_mm.parallel.exchanges.steps import concatenated
from mindspeed_mm.parallel.exchanges.transport import Pending

from ._inputs import Projected

# Waits for a group's queries, keys and values. Its gate follows them, if the core has one.
Arriving = Callable[[], Sequence[Tensor]]


def split_gate(core: Core, q: Tensor) -> Sequence[Tensor]:
    """Return the queries, and then their gate if the core has one."""
    if core.gate is None:
        return (q,)
    return q.split_with_sizes((q.shape[3] - core.gate.width, core.gate.width), 3)


def gated(core: Core, out: Tensor, *gate: Tensor) -> Tensor:
    return out if core.gate is None else core.gate.apply(out, *gate)


def attend_at_once(core: Core, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend with a core that has one group of heads, and no exchanges."""
    q, *gate = split_gate(core, q)
    return gated(core, core.attend(core.groups[0], q, k, v), *gate)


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

    def start(role: int, x: Tensor) -> Pending:
        return (lambda: x) if exchanges is None else exchanges[0 if role == QUERY else 1].start(x)

    q, *gate = split_gate(core, concatenated(by_stream(QUERY), 0))
    in_flight = [start(QUERY, q)]
    del q  # what has been sent need not be kept
    in_flight += [start(role, concatenated(by_stream(role), 0)) for role in (KEY, VALUE)]
    return lambda: [*(wait() for wait in in_flight), *gate]


def _send_packed(
    core: Core, heads: Heads, by_stream: Callable[[int], Sequence[Tensor]]
) -> Arriving:
    """Start a group's queries, keys and values as one batch, if they are alike."""
    exchanges = core.exchanges(heads)
    qkv = [concatenated(by_stream(role), 0) for role in ROLES]
    q, *gate = split_gate(core, qkv[QUERY])
    sent = [q, *qkv[KEY:]]
    forms = {(x.shape, x.dtype, x.requires_grad) for x in sent}
    if exchanges is None or exchanges[0] != exchanges[1] or len(forms) > 1:
        return send_group(core, heads, lambda role: [qkv[role]])
    wait, batches = exchanges[0].start(torch.cat(sent, 1)), [x.shape[1] for x in sent]
    return lambda: [*wait().split(batches, 1), *gate]


def attend_group(core: Core, heads: Heads, arriving: Arriving) -> list[Tensor]:
    """Return a group's result, and then its gate if the core has one."""
    q, k, v, *gate = arriving()
    return [core.attend(heads, q, k, v), *gate]


def send_back(core: Core, heads: Heads, out: Tensor, *gate: Tensor) -> Pending:
    exchanges = core.exchanges(heads)
    wait = (lambda: out) if exchanges is None else exchanges[0].adjoint().start(out)
    return lambda: gated(core, wait(), *gate)


def attend_groups(core: Core, arriving: list[Arriving]) -> list[Pending]:
    return [
        send_back(core, heads, *attend_group(core, heads, arriving.pop(0))) for heads in core.groups
    ]
