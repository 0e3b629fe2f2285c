"""Keep the ranks of a server in step.

The first rank broadcasts orders, and all ranks then gather whether they raised. The server has Gloo
groups of its own for this, so that none of its messages is ever taken for one of the model's.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.group_factory import GroupFactory

from ._errors import RequestError, Status, log
from ._liveness import Liveness

T = TypeVar("T")

_WORK, _HEARTBEAT, _STOP = range(3)
_HEARTBEAT_SECONDS = 1.0
_CLIENTS_FAULTS = (ValueError, IndexError)


class Ranks:
    def __init__(self, parallel: ParallelContext) -> None:
        if parallel.dp_size > 1 or parallel.pp_size > 1:
            raise ValueError(
                f"A server runs exactly one replica, but the layout is {parallel}. Start "
                f"{parallel.tp_size * parallel.cp_size} rank(s), and a server for each replica."
            )
        self.device, self._timeout = parallel.device, parallel.timeout.total_seconds()
        self._factory = GroupFactory(None, parallel.timeout)
        self._orders = Group()
        if parallel.mesh is not None and parallel.groups.stage.size > 1:
            grid = parallel.mesh.mesh
            self._orders = self._factory.along(grid, "ring ulysses tp", host=True, lane="orders")
        self.is_first = self._orders.rank == 0
        self.liveness = Liveness(self._orders.rank, self._make_pairs(), self._timeout)
        self._last_order = time.monotonic()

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
            self.liveness.raised = time.monotonic(), verdict[0]
            if status is Status.FAILED:
                log.exception("The model raised on rank %d.", self._orders.rank)
            backends.synchronize(self.device)  # raises if the device is beyond use
        with self.liveness.connected():
            verdicts = gather_results(self._orders, lambda: verdict)
        self.liveness.raised = None
        for message, name in filter(None, verdicts):
            raise RequestError(message, Status[name])
        return result

    def keep_alive(self) -> None:
        """On the first rank: raise if a rank is lost, and let no idle one reach its timeout."""
        if self.liveness.loss is not None:
            raise ConnectionError(self.liveness.loss)
        if time.monotonic() - self._last_order > min(_HEARTBEAT_SECONDS, self._timeout / 4):
            self._broadcast(_HEARTBEAT)

    def dismiss(self) -> None:
        self._broadcast(_STOP)

    def _broadcast(self, kind: int | None, order: Any = None) -> list[Any]:
        message, group = [(kind, order)], self._orders
        if group.size > 1:
            with self.liveness.connected():
                cpu = torch.device("cpu")
                dist.broadcast_object_list(message, group.ranks[0], group.process_group, cpu)
        self._last_order = time.monotonic()
        return list(message[0])
