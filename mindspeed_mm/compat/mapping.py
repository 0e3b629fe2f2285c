"""The functions of MindSpeed's `unaligned_cp.mapping`.

Those of `models.common.communications` have the same names, but take their arguments in another
order, and their gather does not scale the gradient by default.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_mm.models.common import communications
from mindspeed_mm.models.common.communications import cal_split_sizes

__all__ = [
    "all_to_all",
    "cal_split_sizes",
    "gather_forward_split_backward",
    "split_forward_gather_backward",
]


def all_to_all(
    input_: Tensor,
    process_group: ProcessGroup,
    scatter_dim: int = 2,
    gather_dim: int = 1,
    gather_size: int | None = None,
) -> Tensor:
    """Shard a tensor along another dim. All ranks of the group must call it.

    Args:
        input_: this rank's tensor, such as `[b, s/cp, h, e]`.
        process_group: the ranks that take part.
        scatter_dim: the dim to shard.
        gather_dim: the dim that is sharded now.
        gather_size: the full length of `gather_dim`, sharded as by `cal_split_sizes`. None gathers
            the lengths from the ranks, which waits for the device.
    """
    sizes = None if gather_size is None else cal_split_sizes(gather_size, process_group.size())
    return communications.all_to_all(input_, process_group, scatter_dim, gather_dim, None, sizes)


def split_forward_gather_backward(
    input_: Tensor,
    process_group: ProcessGroup,
    dim: int,
    split_sizes: Sequence[int] | None = None,
    grad_scale: str | None = "down",
) -> Tensor:
    """Keep this rank's chunk of a replicated tensor. All ranks of the group must call it.

    Args:
        input_: the full tensor, the same on all ranks of the group.
        process_group: the ranks that take part.
        dim: the dim to shard.
        split_sizes: the size of each rank's chunk. None balances them.
        grad_scale: "down", which agrees with `reduce_gradients`, "up" or None.
    """
    split = communications.split_forward_gather_backward
    return split(input_, process_group, dim, grad_scale, split_sizes)


def gather_forward_split_backward(
    input_: Tensor,
    process_group: ProcessGroup,
    dim: int,
    gather_sizes: Sequence[int] | None = None,
    grad_scale: str | None = "up",
) -> Tensor:
    """All-gather the ranks' chunks. All ranks of the group must call it.

    Args:
        input_: this rank's chunk.
        process_group: the ranks that take part.
        dim: the dim that is sharded.
        gather_sizes: the size of each rank's chunk. None gathers them from the ranks.
        grad_scale: "up", which agrees with `reduce_gradients`, "down" or None.
    """
    gather = communications.gather_forward_split_backward
    return gather(input_, process_group, dim, grad_scale, gather_sizes)
