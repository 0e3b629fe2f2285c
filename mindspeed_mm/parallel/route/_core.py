"""Attending to one group of heads while the others are in flight."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..heads import Heads
from ..parts import QUERY, ROLES, Core
from ..steps import concatenated
from ..transport import Pending
from ._inputs import Projected


def send(core: Core, streams: Sequence[Projected]) -> list[list[Pending]]:
    return [
        [
            start(core, heads, role, [stream.heads(role, group) for stream in streams])
            for role in ROLES
        ]
        for group, heads in enumerate(core.groups)
    ]


def start(core: Core, heads: Heads, role: int, by_stream: Sequence[Tensor]) -> Pending:
    x, exchanges = concatenated(by_stream, 0), core.exchanges(heads)
    return (lambda: x) if exchanges is None else exchanges[0 if role == QUERY else 1].start(x)


def send_back(core: Core, heads: Heads, out: Tensor) -> Pending:
    exchanges = core.exchanges(heads)
    return (lambda: out) if exchanges is None else exchanges[0].adjoint().start(out)


def attend_groups(core: Core, arriving: list[list[Pending]]) -> list[Pending]:
    return [
        send_back(core, heads, core.attend(heads, *[wait() for wait in arriving.pop(0)]))
        for heads in core.groups
    ]
