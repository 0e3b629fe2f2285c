"""The contexts that are open in this process, one of which may be current.

`ParallelContext` imports this file, so the contexts have no type here.

Internal.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

_current: Any = None
_open: list[Any] = []  # those that have process groups, the oldest first
at_end_of_program = ExitStack()  # for state that the next test on this rank must not see


def current() -> Any:
    """Return the context that new layers bind, or None."""
    return _current


def make_current(context: Any) -> None:
    global _current
    _current = context


def add(context: Any) -> None:
    _open.append(context)


def remove(context: Any) -> None:
    if _current is context:
        make_current(None)
    if context in _open:
        _open.remove(context)


def finish_all() -> None:
    """End what must end while the groups are alive, such as a save in the background."""
    for context in _open[::-1]:
        context.on_destroy.close()


def destroy_all() -> None:
    """Destroy every context of this process, the newest first."""
    make_current(None)
    for context in _open[::-1]:
        context.destroy()
    at_end_of_program.close()
