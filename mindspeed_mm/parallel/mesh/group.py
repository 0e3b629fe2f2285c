"""A set of ranks that communicate. Internal."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

AXES = ("pp", "dp", "cp", "tp")


@dataclass(frozen=True, eq=False)
class Group:
    """Ranks in the order in which they hold data. The default is one process on its own."""

    ranks: tuple[int, ...] = (0,)
    rank: int = 0  # this process's index in `ranks`
    process_group: dist.ProcessGroup | None = field(default=None, repr=False)
    backend: str = ""
    name: str = ""  # what functional collectives know the process group by

    @classmethod
    def of(cls, process_group: dist.ProcessGroup | None, ranks: tuple[int, ...] = ()) -> Group:
        """Wrap a process group of torch. None is the default group, if there is one."""
        if process_group is None and not dist.is_initialized():
            return cls()
        process_group = process_group or dist.group.WORLD
        assert process_group is not None
        ranks = ranks or tuple(dist.get_process_group_ranks(process_group))
        backend = str(dist.get_backend(process_group))
        name = process_group.group_name
        return cls(ranks, ranks.index(dist.get_rank()), process_group, backend, name)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        return self
