"""Release the connections of a process group, for which torch has no public call.

`destroy_process_group` leaves a gloo group's threads and sockets to the last reference, and a model
that was built on the group holds one.

Internal.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from mindspeed_mm.backends.torch_internals import (
    classes_that_hold_groups,
    devices_of,
    library_of,
    tables_of_groups,
)

_UNUSED_TAG = 2**31 - 7


def disconnect(group: dist.ProcessGroup) -> None:
    """Close a gloo group's sockets, so that every wait on it or for it raises, here and elsewhere.

    Gloo has no `abort`, but it closes all connections of a group when one receive times out.
    """
    if not _has_gloo(group):
        return
    nothing = [torch.empty(1, device="cpu")]
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):  # at once, if that connection is closed already
            group.recv(nothing, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _has_gloo(group: dist.ProcessGroup) -> bool:
    backends = [library_of(group, d) for d in devices_of(group) if d.type == "cpu"]
    return any(backend.name() == "gloo" for backend in backends)


def closed_stand_in(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Return a group without a back end, on which calls raise. None would mean the whole world."""
    return dist.ProcessGroup(group.rank(), group.size())  # type: ignore[call-arg]


def free(groups: list[dist.ProcessGroup]) -> None:
    """Empty `groups`, which were destroyed, and take them from meshes and wrappers."""
    if any(map(_has_gloo, groups)):  # a plan's fake groups hold nothing
        _replace_in_holders({id(group): closed_stand_in(group) for group in groups})
    references = [weakref.ref(group) for group in groups]
    groups.clear()
    for reference in references:
        if (held_by_caller := reference()) is not None:
            disconnect(held_by_caller)


def _replace_in_holders(stand_ins: dict[int, dist.ProcessGroup]) -> None:
    # The user may have made any of these on our groups, so only the collector knows them all.
    kinds = classes_that_hold_groups()
    classes = tuple(each for kind in kinds for each in _with_subclasses(kind))
    for holder in gc.get_referrers(*classes):
        if type(holder) not in classes:
            continue
        fields = vars(holder)
        if "reducer" in fields and id(fields.get("process_group")) in stand_ins:
            # The reducer also keeps its last collective, and with that the group's connections.
            fields["reducer"] = fields["logger"] = _ClosedReducer()
        for table in tables_of_groups(holder):
            table.update({key: stand_ins[id(x)] for key, x in table.items() if id(x) in stand_ins})


class _ClosedReducer:
    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(
            "The context of this DDP wrapper was destroyed. Wrap its `module` in a live context."
        )


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
