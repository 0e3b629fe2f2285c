"""Join sharded sequences into one without moving a token between ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from mindspeed_mm.backends.block_sparse.variants import reordered
from mindspeed_mm.parallel import ParallelContext, Partition, get_parallel_context

__all__ = ["JoinedStreams"]

AnyMask = TypeVar("AnyMask", Tensor, BlockMask)


class JoinedStreams:
    """Joins sharded sequences, such as a text and an image, for a block that takes one.

    Each rank concatenates its own tokens of every stream, so no method communicates. The joined
    sequence thus alternates between the streams from rank to rank. Attention gives the same result
    if its table and mask are put in the same order. Causal and windowed attention need the natural
    order, and cannot use this class.

    Args:
        *partitions: how each stream is sharded, as from `parallel.partition(length)`.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.

    Attributes:
        partition: that of the joined sequence. Pass it to the blocks that are called on it.
    """

    def __init__(
        self,
        *partitions: Partition,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        if not partitions:
            raise ValueError("JoinedStreams needs a partition for each stream, but got none.")
        parallel = get_parallel_context() if parallel is None else parallel
        axes = parallel.token_axes("all", sequence_parallel)
        self._layouts = [axes.layout_of(partition, parallel.tp_size) for partition in partitions]
        self._dim = sequence_dim
        self.partition = joined(*(layout.partition for layout in self._layouts))

    def join(self, *streams: Tensor) -> Tensor:
        """Concatenate this rank's tokens of each stream along the sequence.

        Args:
            *streams: one `[length/(cp tp), b, ...]` for each partition, in the same order. Values
                per token, such as conditions, are joined in the same way.

        Returns:
            This rank's shard of the joined sequence.
        """
        self._check_count(streams, "tensors")
        for index, (x, layout) in enumerate(zip(streams, self._layouts, strict=True)):
            layout.check(x.shape[self._dim], f"stream at index {index}")
        return torch.cat(streams, self._dim)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """Undo `join`.

        Args:
            x: this rank's shard of the joined sequence.

        Returns:
            A view of this rank's tokens of each stream.
        """
        sizes = [layout.span.size for layout in self._layouts]
        if x.shape[self._dim] != sum(sizes):
            raise ValueError(
                f"The input has {x.shape[self._dim]} tokens here, but this rank holds {sizes} of "
                "the streams. Split before you gather, and gather each stream by its own partition."
            )
        return tuple(span.of(x, self._dim) for span in Partition(tuple(sizes)).spans)

    def join_tables(self, *tables: Tensor) -> Tensor:
        """Join the streams' RoPE tables in the order of the joined sequence.

        Do not concatenate them yourself. Under sequence parallelism a CP chunk spans several ranks,
        so tokens would get the positions of others.

        Args:
            *tables: for each stream, `[length/cp, b or 1, 2, e]`, the table of this rank's CP
                chunk.

        Returns:
            The table of this rank's CP chunk of the joined sequence.
        """
        self._check_count(tables, "tables")
        for index, (table, layout) in enumerate(zip(tables, self._layouts, strict=True)):
            if table.shape[0] != layout.chunk.size:
                raise ValueError(
                    f"The table at index {index} covers {table.shape[0]} positions, but this "
                    f"rank's CP chunk of that stream has {layout.chunk.size}. Pass the tables in "
                    "the order of the streams, sharded by "
                    "parallel.split_sequence(table, 0, over='cp')."
                )
        return in_rank_order(torch.cat(tables), 0, *(layout.over_tp for layout in self._layouts))

    def reorder_mask(self, mask: AnyMask) -> AnyMask:
        """Put an attention mask in the order of the joined sequence.

        Args:
            mask: `[b, n]`, `[b, n, n]`, 4-D or torch's `BlockMask`, replicated. It covers the full
                streams, end to end.

        Returns:
            The reordered mask, with the same shape.
        """
        partitions, length = [layout.partition for layout in self._layouts], self.partition.total
        allowed = (length,) if isinstance(mask, BlockMask) else (1, length)
        fits = all(mask.shape[dim] in allowed for dim in _token_dims(mask))
        if len(mask.shape) not in (2, 3, 4) or not fits:
            raise ValueError(
                f"The mask has the shape {list(mask.shape)}, but the streams have "
                f"{[partition.total for partition in partitions]} tokens. Pass [batch, {length}], "
                f"[batch, {length}, {length}] or 4-D. A mask is never sharded."
            )
        return reorder_mask(mask, *partitions)

    def _check_count(self, given: Sequence[Tensor], what: str) -> None:
        if len(given) != len(self._layouts):
            raise ValueError(
                f"Got {len(given)} {what} for {len(self._layouts)} streams. Pass one for each."
            )


def joined(*partitions: Partition) -> Partition:
    """Return the partition in which each rank holds its slices of all the sequences."""
    by_rank = zip(*[partition.sizes for partition in partitions], strict=True)
    return Partition(tuple(sum(sizes) for sizes in by_rank))


def in_rank_order(x: Tensor, dim: int, *partitions: Partition) -> Tensor:
    """Reorder an axis that holds one sequence after another to the order of `joined`."""
    if len(partitions[0]) == 1:
        return x
    starts = [span.start for span in Partition(tuple(p.total for p in partitions)).spans]
    slices = [
        partition.span(rank).shifted(start).of(x, dim)
        for rank in range(len(partitions[0]))
        for partition, start in zip(partitions, starts, strict=True)
    ]
    return torch.cat(slices, dim)


def reorder_mask(mask: AnyMask, *partitions: Partition) -> AnyMask:
    """Do `in_rank_order` for the queries and the keys of a mask."""
    if isinstance(mask, BlockMask):
        positions = in_rank_order(torch.arange(mask.shape[-1], device="cpu"), 0, *partitions)
        return mask if len(partitions[0]) == 1 else reordered(mask, positions[None])
    for dim in _token_dims(mask):
        mask = mask if mask.shape[dim] == 1 else in_rank_order(mask, dim, *partitions)
    return mask


def _token_dims(mask: Tensor | BlockMask) -> range:
    dims = len(mask.shape)
    return range(max(dims - 2, 1), dims)
