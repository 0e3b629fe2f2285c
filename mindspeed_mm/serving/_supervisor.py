"""The first rank's deadlines. They run on the network's loop, since the model may be stuck."""

from __future__ import annotations

import math
import os
import time

import torch.distributed as dist

from ._errors import log
from ._limits import Limits
from ._ranks import Ranks
from ._service import Service
from .listeners import TICK_SECONDS

_TORCHRUN_SECONDS = "30"  # between its SIGTERM and its SIGKILL


class Supervisor:
    def __init__(self, service: Service, ranks: Ranks) -> None:
        self._service, self._ranks = service, ranks
        self._drain_seconds = drain_seconds(service.limits)
        self._deadline = math.inf
        self._heard: dict[int, int] = {}
        # Counted in ticks, so that no other rank is blamed when this one has stood still.
        self._silence: dict[int, float] = {}

    def tick(self) -> bool:
        """Return whether the server goes on listening."""
        service = self._service
        service.memory.fits()
        self._check_ranks()
        if self._ranks.liveness.wants_stop:
            service.accepting = False
            self._deadline = min(self._deadline, time.monotonic() + self._drain_seconds)
        if time.monotonic() < self._deadline:
            return True
        service.abandon("The server has shut down before this request was done. Try later.")
        return False

    def _check_ranks(self) -> None:
        before, self._heard = self._heard, self._ranks.liveness.beats()
        self._silence = {
            rank: self._silence.get(rank, 0) + TICK_SECONDS
            for rank, beats in self._heard.items()
            if beats == before.get(rank)
        }
        limit = self._service.limits.max_silence_seconds
        silent = [f"rank {rank}" for rank, seconds in self._silence.items() if seconds > limit]
        stall = None
        if silent:
            stall = (
                f"The server is not ready: no word from {' and '.join(silent)} for "
                f"max_silence_seconds={limit}. Check whether it is paused, or its host is lost."
            )
        if stall != self._service.stall:
            self._service.stall = stall
            log.warning(stall or "All ranks answer again.")


def drain_seconds(limits: Limits) -> float:
    """Under torchrun, the default leaves half of its patience for the last replies and the exit."""
    if limits.max_drain_seconds != Limits.max_drain_seconds or not dist.is_torchelastic_launched():
        return limits.max_drain_seconds
    patience = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", _TORCHRUN_SECONDS))
    return min(limits.max_drain_seconds, patience / 2)
