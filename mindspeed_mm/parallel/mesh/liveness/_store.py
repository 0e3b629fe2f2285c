"""What the ranks' monitors leave for each other in the rendezvous store.

Every call is one or a few small requests, apart from `reports`, which one rank makes for all.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import asdict

import torch.distributed as dist

from mindspeed_mm.backends.torch_internals import default_store

from .diagnosis import Report, Verdict

HOSTED_APART = "mindspeed_mm/hosted apart"  # set by a launcher whose store outlives its ranks


class ReportStore:
    def __init__(self, store: dist.Store, size: int, host: int | None = None) -> None:
        """`host` is the rank in whose process the store lives, if there is one."""
        self._store, self.size, self.host = store, size, host

    @classmethod
    def connect(cls, name: str) -> ReportStore | None:
        """Return None for a store in a file, which would grow with every report."""
        store, root = _rendezvous_store()
        if not isinstance(root, dist.TCPStore):
            return None
        apart = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        # A connection of our own, since a rank that waits in the store blocks the default one.
        own = dist.PrefixStore(f"mindspeed_mm/liveness/{name}", store.clone())  # type: ignore[attr-defined]
        return cls(own, dist.get_world_size(), None if apart or root.check([HOSTED_APART]) else 0)

    def post(self, rank: int, report: Report) -> None:
        self._store.set(f"report {rank}", json.dumps(asdict(report)))

    def reports(self, ranks: Iterable[int]) -> dict[int, Report]:
        ranks = list(ranks)
        values = self._store.multi_get([f"report {rank}" for rank in ranks])
        return {rank: Report(**json.loads(x)) for rank, x in zip(ranks, values, strict=True)}

    def news(self) -> int:
        """Return a number that changes when a rank leaves or a verdict is given."""
        return self._store.add("news", 0)

    def announce(self) -> None:
        self._store.add("news", 1)

    def post_farewell(self, rank: int, report: Report, channels: Iterable[str]) -> None:
        """Tell the other members of `channels` that `rank` will start nothing more on them."""
        self.post(rank, report)
        for channel in channels:
            self._store.compare_set(f"left {channel}", "", str(rank))
        self.announce()

    def first_to_leave(self, channel: str) -> int | None:
        key = f"left {channel}"
        return int(self._store.get(key)) if self._store.check([key]) else None

    def claim(self, question: str) -> bool:
        """Return True on the first rank that asks."""
        return self._store.add(f"claim {question}", 1) == 1

    def post_verdict(self, question: str, verdict: Verdict) -> None:
        for key in (f"verdict {question}", "verdict"):
            self._store.set(key, json.dumps(asdict(verdict)))
        self.announce()

    def verdict(self, question: str = "") -> Verdict | None:
        """Return the answer to `question`, or else the latest one to any."""
        key = f"verdict {question}".strip()
        return Verdict(**json.loads(self._store.get(key))) if self._store.check([key]) else None

    def sign_off(self) -> None:
        self._store.add("signed off", 1)

    def all_signed_off(self) -> bool:
        return self._store.add("signed off", 0) >= self.size


def _rendezvous_store() -> tuple[dist.Store, dist.Store]:
    """Return the default group's store, and the store underneath all its prefixes."""
    store = root = default_store()
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    return store, root
