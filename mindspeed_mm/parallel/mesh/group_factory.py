"""Make process groups from a grid of ranks. Internal."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from einops import rearrange
from torch import Tensor

from mindspeed_mm.backends.torch_internals import open_groups

from .group import Group
from .process_groups import closed_stand_in, disconnect, free


class GroupFactory:
    """Makes the process groups of one context, and closes them. All ranks make the same calls."""

    def __init__(self, backend: str | None, timeout: timedelta) -> None:
        self._backend = backend
        self._timeout = timeout
        self._made: dict[tuple[tuple[int, ...], bool, str], Any] = {}
        self._handed_out: list[Group] = []
        self._owner = os.getpid()

    @property
    def process_groups(self) -> list[dist.ProcessGroup]:
        """Those that this rank is a member of."""
        return [group for group in self._made.values() if isinstance(group, dist.ProcessGroup)]

    def along(
        self, grid: Tensor, axes: str, *, ring: int = 1, host: bool = False, lane: str = ""
    ) -> Group:
        """Return this rank's group among those that span `axes` of a [pp, dp, cp, tp] grid.

        Args:
            axes: names of axes, slowest first. The CP axis is written "ring ulysses".
            ring: the size of the ring axis.
            host: whether to make a gloo group that never waits for the device.
            lane: groups in different lanes never wait for each other, even on the same ranks.
        """
        names = ["pp", "dp", "ring", "ulysses", "tp"]
        others = " ".join(name for name in names if name not in axes.split())
        rows = rearrange(grid, f"pp dp (ring ulysses) tp -> ({others}) ({axes})", ring=ring)
        return self._among(rows, host, lane)

    def for_experts(self, grid: Tensor, ep: int, axis: str, *, lane: str = "") -> Group:
        """Return this rank's group along "ep" or "expert_dp", the experts' view of each stage."""
        other = "ep" if axis == "expert_dp" else "expert_dp"
        pattern = f"pp (expert_dp ep) -> (pp {other}) {axis}"
        return self._among(rearrange(grid.flatten(1), pattern, ep=ep), False, lane)

    def _among(self, rows: Tensor, host: bool, lane: str) -> Group:
        made = [(tuple(row), self._process_group(row, host, lane)) for row in rows.tolist()]
        own = next(Group.of(group, row) for row, group in made if dist.get_rank() in row)
        self._handed_out.append(own)
        return own

    def _process_group(self, ranks: list[int], host: bool, lane: str) -> Any:
        # Axes that cover the same ranks share a process group: each one costs connections.
        key = (tuple(sorted(ranks)), host, lane)
        if key not in self._made:
            backend = "gloo" if host and dist.get_backend() != "fake" else self._backend
            self._made[key] = dist.new_group(list(key[0]), self._timeout, backend)
        return self._made[key]

    def close(self, *, abruptly: bool = False) -> None:
        """Free the groups' threads and sockets, also where layers and wrappers still refer to them.

        Args:
            abruptly: whether to break off collectives that are under way, instead of waiting.
        """
        if os.getpid() != self._owner:  # a forked child has the sockets, but not the threads
            return
        groups, self._made = self.process_groups, {}
        _destroy(groups, abruptly)
        while self._handed_out:
            group = self._handed_out.pop()
            assert group.process_group is not None
            object.__setattr__(group, "process_group", closed_stand_in(group.process_group))
        if groups:
            free(groups)


def _destroy(groups: list[dist.ProcessGroup], abruptly: bool) -> None:
    for group in groups:
        if abruptly:
            disconnect(group)
        if group in open_groups():  # whoever ended the default group has ended these with it
            dist.destroy_process_group(group)
