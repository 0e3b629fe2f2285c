"""Where the tokens of one sequence are.

The sequence is sharded over the CP ranks into chunks. Each chunk is sharded again over the TP
ranks.

Internal.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Partition, Span

from .collectives import all_gather


@dataclass(frozen=True)
class TokenAxes:
    """The groups that a sequence is sharded over. Along a group of one, it is replicated."""

    cp: Group
    tp: Group

    @property
    def size(self) -> int:
        return self.cp.size * self.tp.size

    def balanced(self, length: int) -> TokenLayout:
        return TokenLayout(self, Partition.balanced(length, self.cp.size).subdivided(self.tp.size))

    def layout_of(self, partition: Partition, tp_size: int) -> TokenLayout:
        """Read a caller's partition, which has a slice per CP rank or one per CP and TP rank."""
        if not isinstance(partition, Partition):
            raise TypeError(
                f"A partition must be a Partition, got {partition!r}. "
                "Get one from parallel.partition(length) or parallel.partition_of(x, dim)."
            )
        if len(partition) == self.size:
            return TokenLayout(self, partition)
        if self.size == 1:
            return TokenLayout(self, Partition((partition.total,)))
        if len(partition) == self.cp.size:
            return TokenLayout(self, partition.subdivided(self.tp.size))
        if len(partition) == self.cp.size * tp_size:
            return TokenLayout(self, partition.merged(tp_size))
        raise ValueError(
            f"{partition} has {len(partition)} slices, but these tokens are sharded over "
            f"{self.cp.size} context-parallel x {self.tp.size} tensor-parallel ranks. "
            "Get one from parallel.partition(length) or parallel.partition_of(x, dim)."
        )

    def layout_of_lengths(self, lengths: Sequence[int], tp_size: int, what: str) -> TokenLayout:
        """Read the lengths that all CP x TP ranks report. Copies must be equally long."""
        rows = [lengths[i : i + tp_size] for i in range(0, len(lengths), tp_size)]
        sizes = [n for row in rows[: self.cp.size] for n in row[: self.tp.size]]
        for c, row in enumerate(rows):
            for t, length in enumerate(row):
                if length != sizes[c % self.cp.size * self.tp.size + t % self.tp.size]:
                    raise ValueError(
                        f"The {what} has the lengths {list(lengths)} on the ranks of this replica, "
                        f"but it is sharded over {self.cp.size} context-parallel x {self.tp.size} "
                        "tensor-parallel ranks and must be replicated otherwise. "
                        "Shard it with parallel.split_sequence, or check sequence_parallel."
                    )
        return TokenLayout(self, Partition(tuple(sizes)))


@dataclass(frozen=True)
class TokenLayout:
    """A partition with exactly one slice for each rank of `axes`."""

    axes: TokenAxes
    partition: Partition

    @property
    def length(self) -> int:
        return self.partition.total

    @property
    def over_cp(self) -> Partition:
        """The chunks of the CP ranks."""
        tp = self.axes.tp.size
        return self.partition if tp == 1 else self.partition.merged(tp)

    @property
    def over_tp(self) -> Partition:
        """The partition of this rank's chunk over the TP ranks."""
        return self.partition.section(self.axes.cp.rank, self.axes.tp.size)

    @property
    def chunk(self) -> Span:
        """This rank's CP chunk in the full sequence."""
        return self.over_cp.span(self.axes.cp.rank)

    @property
    def span(self) -> Span:
        """This rank's tokens in the full sequence."""
        return self.partition.span(self.axes.cp.rank * self.axes.tp.size + self.axes.tp.rank)

    def check(self, length: int, what: str) -> None:
        if length != self.span.size:
            raise ValueError(
                f"The {what} has {length} tokens here, but {self.partition} gives this rank "
                f"{self.span.size}. Pass the partition that it was sharded by, or none."
            )

    def gather_chunk(self, x: Tensor, dim: int) -> Tensor:
        """Return this rank's full CP chunk."""
        return all_gather(x, dim, self.axes.tp, self.over_tp)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        return all_gather(self.gather_chunk(x, dim), dim, self.axes.cp, self.over_cp)


def describe_tokens(x: Tensor, dim: int) -> dict[str, str]:
    """Return what all pieces of one sequence have in common."""
    shape = ["*" if d == dim % x.dim() else str(size) for d, size in enumerate(x.shape)]
    return {"shape (batch size and width)": f"[{', '.join(shape)}]", "dtype": str(x.dtype)}
