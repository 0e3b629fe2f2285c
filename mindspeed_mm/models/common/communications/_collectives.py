"""Move a tensor between its sharded forms over any process group."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_mm.parallel import Partition, get_parallel_context
from mindspeed_mm.parallel.exchanges.collectives import all_gather, reduce_scatter, scale_gradient
from mindspeed_mm.parallel.exchanges.exchange import Exchange, Pieces
from mindspeed_mm.parallel.exchanges.linear_maps import linear_map
from mindspeed_mm.parallel.exchanges.tokens import describe_tokens
from mindspeed_mm.parallel.mesh.agreement import gather_results, require_same
from mindspeed_mm.parallel.mesh.group import Group

Sizes = Sequence[int] | Tensor | None


def all_to_all(
    input_: Tensor,
    process_group: ProcessGroup | None,
    scatter_dim: int = 2,
    gather_dim: int = 1,
    scatter_sizes: Sizes = None,
    gather_sizes: Sizes = None,
) -> Tensor:
    """Send piece `i` of a tensor to rank `i`, and concatenate the pieces that arrive.

    All ranks of the group must call it. Backward is the reverse exchange.

    Args:
        input_: this rank's tensor, such as `[s/cp, b, h, e]`.
        process_group: the ranks that take part. None means the default group.
        scatter_dim: the dim to shard.
        gather_dim: the dim that is sharded now, along which the pieces are concatenated.
        scatter_sizes: the size of each rank's piece of `scatter_dim`. None balances them.
        gather_sizes: each rank's current size of `gather_dim`. None gathers them from the ranks.

    Returns:
        The tensor sharded along `scatter_dim` instead, such as `[s, b, h/cp, e]`.
    """
    group = group_of(process_group)
    if (scatter_dim - gather_dim) % input_.dim() == 0:
        raise ValueError(f"scatter_dim={scatter_dim} and gather_dim={gather_dim} must differ.")
    split = Pieces.tiles(
        scatter_dim, _partition_to_split(input_, scatter_dim, group, scatter_sizes)
    )
    join = Pieces.tiles(gather_dim, _partition_to_gather(input_, gather_dim, group, gather_sizes))
    return Exchange("all_to_all", group, split, join)(input_)


all_to_all_SBH = all_to_all
"""The same as `all_to_all`, which takes any two dims."""


def split_forward_gather_backward(
    input_: Tensor,
    process_group: ProcessGroup | None,
    dim: int,
    grad_scale: str | None = "down",
    split_sizes: Sizes = None,
    shift: bool = False,
) -> Tensor:
    """Keep this rank's chunk of a replicated tensor. Backward all-gathers the gradients.

    All ranks of the group must call it.

    Args:
        input_: the full tensor, the same on all ranks of the group.
        process_group: the ranks that take part. None means the default group.
        dim: the dim to shard.
        grad_scale: "down" divides the gradient by the number of ranks, "up" multiplies it by that
            number, and None leaves it.
        split_sizes: the size of each rank's chunk. None balances them.
        shift: whether to subtract the last element of the previous chunk, as cumulative lengths
            need.

    Returns:
        A contiguous copy of this rank's chunk.
    """
    return _split(input_, group_of(process_group), dim, grad_scale, split_sizes, shift)


def split_forward_gather_backward_with_cp(input_: Tensor, dim: int, pad_val: float = 0) -> Tensor:
    """Do `split_forward_gather_backward` over the current context's CP ranks, with `"down"`.

    All CP ranks must call it.

    Args:
        input_: the full tensor, the same on all CP ranks.
        dim: the dim to shard.
        pad_val: has no effect, since the chunks may be uneven and are never padded.

    Returns:
        A copy of this rank's contiguous chunk.
    """
    return _split(input_, get_parallel_context().groups.cp, dim, "down", None, shift=False)


def gather_forward_split_backward(
    input_: Tensor,
    process_group: ProcessGroup | None,
    dim: int,
    grad_scale: str | None = None,
    gather_sizes: Sizes = None,
) -> Tensor:
    """All-gather the ranks' chunks, and concatenate them in rank order.

    Backward averages the gradient over the ranks, keeps this rank's slice, and scales it. All ranks
    of the group must call it.

    Args:
        input_: this rank's chunk.
        process_group: the ranks that take part. None means the default group.
        dim: the dim that is sharded.
        grad_scale: "up" multiplies the gradient by the number of ranks, "down" divides it by that
            number, and None leaves it.
        gather_sizes: the size of each rank's chunk. None gathers them from the ranks.

    Returns:
        The full tensor, replicated.
    """
    group = group_of(process_group)
    factor = _factor(grad_scale, group) / group.size
    partition = _partition_to_gather(input_, dim, group, gather_sizes)
    return all_gather(scale_gradient(input_, factor), dim, group, partition)


def group_of(process_group: ProcessGroup | None) -> Group:
    """A group of one may be what `compat.mpu` has for one device, which torch does not know."""
    is_alone = process_group is not None and process_group.size() == 1
    return Group() if is_alone else Group.of(process_group)


def _split(
    x: Tensor, group: Group, dim: int, grad_scale: str | None, sizes: Sizes, shift: bool
) -> Tensor:
    partition = _partition_to_split(x, dim, group, sizes)
    span, factor = partition.span(group.rank), _factor(grad_scale, group)

    def own_chunk(full: Tensor) -> Tensor:
        return span.of(full, dim).clone(memory_format=torch.contiguous_format)

    def chunk_of_mean(full: Tensor) -> Tensor:
        return reduce_scatter(full, dim, group, partition) / group.size

    def gathered(grad: Tensor) -> Tensor:
        return all_gather(grad * factor, dim, group, partition)

    # The ranks have the same input, but what a second derivative sends this way may differ.
    chunk = linear_map(x, chunk_of_mean, gathered, shortcut=own_chunk)
    return chunk - x.detach().narrow(dim, span.start - 1, 1) if shift and span.start else chunk


def _factor(grad_scale: str | None, group: Group) -> float:
    if grad_scale is not None and not isinstance(grad_scale, str):
        raise TypeError(
            f"grad_scale={grad_scale!r} must be 'up', 'down' or None. Pass sizes by keyword."
        )
    return group.size if grad_scale == "up" else 1 / group.size if grad_scale == "down" else 1


def _partition_to_split(x: Tensor, dim: int, group: Group, sizes: Sizes) -> Partition:
    if sizes is None:
        return Partition.balanced(x.shape[dim], group.size)
    partition = Partition(tuple(int(size) for size in sizes))
    if len(partition) != group.size or partition.total != x.shape[dim]:
        raise ValueError(
            f"The sizes {list(partition.sizes)} must have an entry for each of {group.size} ranks "
            f"and add up to {x.shape[dim]}, the length of dim {dim}."
        )
    return partition


def _partition_to_gather(x: Tensor, dim: int, group: Group, sizes: Sizes) -> Partition:
    if sizes is None:
        reports = gather_results(group, lambda: (x.shape[dim], describe_tokens(x, dim)), x.device)
        require_same(group, [facts for _, facts in reports], f"Only dim {dim} may differ.")
        return Partition(tuple(length for length, _ in reports))
    partition = Partition(tuple(int(size) for size in sizes))
    if len(partition) != group.size or partition.sizes[group.rank] != x.shape[dim]:
        raise ValueError(
            f"The sizes {list(partition.sizes)} must have an entry for each of {group.size} ranks, "
            f"and entry {group.rank} must be {x.shape[dim]}, this rank's length of dim {dim}."
        )
    return partition
