"""Keep the ranks of a server in step, and notice when one is lost.

Gloo groups of the server's own do this, so that no message is ever taken for one of the model's.
On one, the first rank gives orders and all tell how they fared. The others each pair the first rank
with another, so that it knows which one is silent. A thread at each end of a pair listens for the
other, even while the model waits in a collective that will never end.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.group_factory import GroupFactory

from ._errors import RequestError, Status, log

T = TypeVar("T")

_WORK, _HEARTBEAT, _STOP = range(3)
_HEARTBEAT_SECONDS = 1.0
_PULSE_SECONDS = 0.2
_STRAGGLER_SECONDS = 30.0  # how long a rank whose model raised waits for the others
_EXIT_SECONDS = 3.0
_CLIENTS_FAULTS = (ValueError, IndexError)


class Ranks:
    def __init__(self, parallel: ParallelContext) -> None:
        if parallel.dp_size > 1 or parallel.pp_size > 1:
            raise ValueError(
                f"A server runs one whole replica, but the layout is {parallel}. Start "
                f"{parallel.tp_size * parallel.cp_size} rank(s), and a server for each replica."
            )
        self.device, self._timeout = parallel.device, parallel.timeout.total_seconds()
        self._factory = GroupFactory(None, parallel.timeout)
        self._orders = Group()
        if parallel.mesh is not None and parallel.groups.stage.size > 1:
            grid = parallel.mesh.mesh
            self._orders = self._factory.along(grid, "ring ulysses tp", host=True, lane="orders")
        self.is_first = self._orders.rank == 0
        self._pairs = self._make_pairs()
        self._beats: dict[int, int] = {}
        self.wants_stop = False
        self._last_order = time.monotonic()
        self._raised: tuple[float, str] | None = None
        self._loss: str | None = None
        self._finished = threading.Event()

    def _make_pairs(self) -> dict[int, Group]:
        """Return this rank's pairs, by the rank at their other end."""

        def pair_among(rows: list[list[int]]) -> Group:
            grid = torch.tensor(rows, device="cpu").view(1, -1, 1, 2)
            return self._factory.along(grid, "tp", host=True, lane="pulse")

        first, *others = self._orders.ranks
        if not others:
            return {}
        own = pair_among([[first, other] for other in others])  # all ranks make all groups
        return {r: pair_among([[first, r]]) for r in others} if self.is_first else {first: own}

    def from_first(self, compute: Callable[[], T]) -> T:
        """Compute on the first rank. All get its result, or its error."""
        results: list[Any] = gather_results(
            self._orders, compute if self.is_first else lambda: None
        )
        return results[0]

    def close(self) -> None:
        self._factory.close()

    # Orders

    def order(self, execute: Callable[[Any], T], order: Any) -> T:
        """On the first rank: have every rank `attempt` an order."""
        self._broadcast(_WORK, order)
        return self.attempt(execute, order)

    def follow(self, execute: Callable[[Any], Any]) -> None:
        """On the other ranks: attempt each order, until they are dismissed."""
        kind = _HEARTBEAT
        while kind != _STOP:
            kind, order = self._broadcast(None)
            if kind == _WORK:
                with contextlib.suppress(RequestError):  # the first rank tells the client
                    self.attempt(execute, order)

    def attempt(self, execute: Callable[[Any], T], order: Any) -> T:
        """Execute an order. If that raises on any rank, all raise a `RequestError`."""
        verdict = None
        try:
            result = execute(order)
        except Exception as error:
            status = Status.INVALID if isinstance(error, _CLIENTS_FAULTS) else Status.FAILED
            verdict = [f"The model raised {type(error).__name__}: {error}", status.name]
            self._raised = time.monotonic(), verdict[0]
            if status is Status.FAILED:
                log.exception("The model raised on rank %d.", self._orders.rank)
            backends.synchronize(self.device)  # raises if the device is beyond use
        with self._connected():
            verdicts = gather_results(self._orders, lambda: verdict)
        self._raised = None
        for message, name in filter(None, verdicts):
            raise RequestError(message, Status[name])
        return result

    def keep_alive(self) -> None:
        """On the first rank: raise if a rank is lost, and let no idle one reach its timeout."""
        if self._loss is not None:
            raise ConnectionError(self._loss)
        if time.monotonic() - self._last_order > min(_HEARTBEAT_SECONDS, self._timeout / 4):
            self._broadcast(_HEARTBEAT)

    def dismiss(self) -> None:
        self._broadcast(_STOP)

    def _broadcast(self, kind: int | None, order: Any = None) -> list[Any]:
        message, group = [(kind, order)], self._orders
        if group.size > 1:
            with self._connected():
                cpu = torch.device("cpu")
                dist.broadcast_object_list(message, group.ranks[0], group.process_group, cpu)
        self._last_order = time.monotonic()
        return list(message[0])

    @contextlib.contextmanager
    def _connected(self, peer: int | None = None) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            which = "" if peer is None else f": rank {peer}"
            lost = f"A rank has died, or has stopped answering{which}. The server ends."
            raise ConnectionError(self._loss or lost) from error

    # The pulse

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
            self._loss = self._loss or f"{error}" or type(error).__name__
            on_loss(self._loss)
            raise
        finally:
            self._finished.set()
            for watcher in watchers:
                watcher.join(_EXIT_SECONDS / len(watchers) if self._loss else None)

    def _watch(self, peer: int, on_loss: Callable[[str], None]) -> None:
        self._beats[peer] = 0
        try:
            while not self._exchange_states(peer):
                self._beats[peer] += 1
                self._finished.wait(_PULSE_SECONDS)
            del self._beats[peer]
        except ConnectionError as error:
            del self._beats[peer]
            self._loss = str(error)
            on_loss(self._loss)
            if not self._finished.wait(_EXIT_SECONDS):
                log.critical("Rank %d exits. %s", self._orders.rank, self._loss)
                os._exit(1)  # nothing else interrupts a collective

    def _exchange_states(self, peer: int) -> bool:
        """Return whether the server has finished. Raise `ConnectionError` if it cannot go on."""
        # A failing rank notes its loss before it finishes, so they are read in the other order.
        state = [self._finished.is_set(), self.wants_stop, self._loss or self._stranded()]
        with self._connected(peer):
            finished, stops, losses = zip(
                *gather_results(self._pairs[peer], lambda: state), strict=True
            )
        for loss in filter(None, losses):
            raise ConnectionError(loss)
        if any(stops):
            self.wants_stop = True
        return any(finished)

    def _stranded(self) -> str | None:
        raised, patience = self._raised, min(_STRAGGLER_SECONDS, self._timeout / 2)
        if raised is None or time.monotonic() - raised[0] < patience:
            return None
        return (
            f"The ranks are out of step, so the server ends: rank {self._orders.rank} left the "
            f"model while others wait for it. Check values on all ranks, or in check=. {raised[1]}"
        )
