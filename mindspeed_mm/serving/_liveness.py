"""Notice when a rank of the server is lost.

The first rank shares a Gloo group with each other rank, so that it can tell which one is silent. A
thread at each end of such a pair listens for the other. It does so even while the model waits in a
collective that will never end.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.parallel.mesh.group import Group

from ._errors import log

_POLL_SECONDS = 0.2
_STRAGGLER_SECONDS = 30.0  # how long a rank whose model raised waits for the others
_EXIT_SECONDS = 3.0


class Liveness:
    """One rank's view of whether the server can go on.

    Args:
        pairs: this rank's two-rank groups, by the rank at their other end.
        timeout: the seconds after which a collective fails.
    """

    def __init__(self, rank: int, pairs: dict[int, Group], timeout: float) -> None:
        self._rank, self._pairs, self._timeout = rank, pairs, timeout
        self._beats: dict[int, int] = {}
        self._finished = threading.Event()
        self.wants_stop = False
        self.raised: tuple[float, str] | None = None  # when the model raised here, and what
        self.loss: str | None = None  # why the server cannot go on

    @contextlib.contextmanager
    def connected(self, peer: int | None = None) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            which = "" if peer is None else f": rank {peer}"
            lost = f"A rank has died, or has stopped answering{which}. The server ends."
            raise ConnectionError(self.loss or lost) from error

    def beats(self) -> dict[int, int]:
        """Return how often this rank has heard from each that it listens for."""
        return self._beats.copy()

    @contextlib.contextmanager
    def watched(self, on_loss: Callable[[str], None]) -> Iterator[None]:
        """Call `on_loss` if the block fails on any rank, and end a process that is stuck in it."""
        watchers = [
            threading.Thread(target=self._watch, args=(peer, on_loss), daemon=True)
            for peer in self._pairs
        ]
        for watcher in watchers:
            watcher.start()
        try:
            yield
        except BaseException as error:
            self.loss = self.loss or f"{error}" or type(error).__name__
            on_loss(self.loss)
            raise
        finally:
            self._finished.set()
            for watcher in watchers:
                watcher.join(_EXIT_SECONDS / len(watchers) if self.loss else None)

    def _watch(self, peer: int, on_loss: Callable[[str], None]) -> None:
        self._beats[peer] = 0
        try:
            while not self._exchange_states(peer):
                self._beats[peer] += 1
                self._finished.wait(_POLL_SECONDS)
            del self._beats[peer]
        except ConnectionError as error:
            del self._beats[peer]
            self.loss = str(error)
            on_loss(self.loss)
            if not self._finished.wait(_EXIT_SECONDS):
                log.critical("Rank %d exits. %s", self._rank, self.loss)
                os._exit(1)  # nothing else interrupts a collective

    def _exchange_states(self, peer: int) -> bool:
        """Return whether the server has finished. Raise `ConnectionError` if it cannot go on."""
        # A failing rank notes its loss before it finishes, so they are read in the other order.
        state = [self._finished.is_set(), self.wants_stop, self.loss or self._out_of_step()]
        with self.connected(peer):
            finished, stops, losses = zip(
                *gather_results(self._pairs[peer], lambda: state), strict=True
            )
        for loss in filter(None, losses):
            raise ConnectionError(loss)
        if any(stops):
            self.wants_stop = True
        return any(finished)

    def _out_of_step(self) -> str | None:
        raised, patience = self.raised, min(_STRAGGLER_SECONDS, self._timeout / 2)
        if raised is None or time.monotonic() - raised[0] < patience:
            return None
        return (
            f"The ranks are out of step, so the server ends: rank {self._rank} left the "
            f"model while others wait for it. Check values on all ranks, or in check=. {raised[1]}"
        )
