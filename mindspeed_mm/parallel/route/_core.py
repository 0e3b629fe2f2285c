"""Attending to one group of heads while the others are in flight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from ..heads import Heads
from ..parts import QUERY, ROLES, Core
from ..steps import concatenated
from ..transport import Pending
from ._inputs import Projected


def send(core: Core, streams: Sequence[Projected]) -> list[list[Pending]]:
    def by_stream(group: int, role: int) -> list[Tensor]:
        return [stream.heads(role, group) for stream in streams]

    groups = enumerate(core.groups)
    return [send_group(core, heads, partial(by_stream, group)) for group, heads in groups]


def send_group(
    core: Core, heads: Heads, by_stream: Callable[[int], Sequence[Tensor]]
) -> list[Pending]:
    """Start a group's queries, keys and values. Each is asked for once the one before has left."""
    exchanges = core.exchanges(heads)

    def start(role: int) -> Pending:
        x = concatenated(by_stream(role), 0)
        return (lambda: x) if exchanges is None else exchanges[0 if role == QUERY else 1].start(x)

    return [start(role) for role in ROLES]


def send_back(core: Core, heads: Heads, out: Tensor) -> Pending:
    exchanges = core.exchanges(heads)
    return (lambda: out) if exchanges is None else exchanges[0].adjoint().start(out)


def attend_groups(core: Core, arriving: list[list[Pending]]) -> list[Pending]:
    return [
        send_back(core, heads, core.attend(heads, *[wait() for wait in arriving.pop(0)]))
        for heads in core.groups
    ]
