"""The one save that may be running in a background thread."""

from __future__ import annotations

import atexit
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.group_factory import GroupFactory

_latest: BackgroundSave | None = None
_groups: WeakKeyDictionary[ParallelContext, Group] = WeakKeyDictionary()


class BackgroundSave:
    """A save that is being written while training goes on.

    `save(..., background=True)` returns one. Do not build it yourself.

    Args:
        path: The checkpoint's folder, which is also kept as an attribute.
        write: Internal. The function that the thread runs.
    """

    def __init__(self, path: Path, write: Callable[[], None]) -> None:
        self.path = path
        self._error: BaseException | None = None
        self._reported = False
        self._thread = threading.Thread(target=self._run, args=(write,), name="checkpoint")
        self._thread.start()

    def done(self) -> bool:
        """Say whether the save has ended on this rank, with or without an error. It never waits."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Wait until the checkpoint is complete on disk, or raise the error that stopped the save.

        It is no collective, so any rank may call it alone.
        """
        self._thread.join()
        self._reported = True
        if self._error is not None:
            raise self._error

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            logging.getLogger(__name__).error(
                "The background save to %s failed: %s", self.path, error
            )
            self._error = error


def start(path: Path, write: Callable[[], None]) -> BackgroundSave:
    global _latest
    if _latest is None:
        atexit.register(finish_latest)
    _latest = BackgroundSave(path, write)
    return _latest


def finish_latest() -> None:
    """Wait for the save that is under way, and raise its error if nobody has seen it yet."""
    if _latest is not None and not _latest._reported:
        _latest.wait()


def group_for_threads(context: ParallelContext) -> Group:
    """Return a gloo group that training never uses, so that the two cannot mix their messages."""
    group = context.groups.stage_host
    if group.size > 1 and context not in _groups:
        factory = GroupFactory("gloo", context.timeout)
        grid = torch.tensor(group.ranks, device="cpu").view(1, -1, 1, 1)
        _groups[context] = factory.along(grid, "dp")
        context.on_destroy.callback(factory.close)
        context.on_destroy.callback(finish_latest)  # the last to be added is the first to run
    return _groups.get(context, group)
