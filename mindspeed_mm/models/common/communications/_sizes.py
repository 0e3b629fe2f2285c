"""Where a length is cut into the ranks' shards. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_mm.parallel import Partition

from ._collectives import group_of


def cal_split_sizes(dim_size: int, world_size: int) -> list[int]:
    """Return the size of each rank's shard. The low ranks take the remainder.

    Args:
        dim_size: the length to shard.
        world_size: the number of ranks.
    """
    return list(Partition.balanced(dim_size, world_size).sizes)


def cal_split_sizes_multi(sizes: Sequence[int] | Tensor, world_size: int) -> Tensor:
    """Apply `cal_split_sizes` to several lengths.

    Args:
        sizes: the lengths to shard.
        world_size: the number of ranks.

    Returns:
        `[world_size, len(sizes)]` in int64, on the device of `sizes` if that is a tensor.
    """
    shares = [cal_split_sizes(int(size), world_size) for size in sizes]
    device = sizes.device if isinstance(sizes, Tensor) else None
    return (
        torch.tensor(shares, dtype=torch.int64, device=device).view(-1, world_size).T.contiguous()
    )


def split_tensor(
    tensor: Tensor, group: ProcessGroup | None, rank: int, dim: int = 2, first_padding: int = 0
) -> Tensor:
    """Return one rank's frames of a video that a causal convolution will pad in front.

    Args:
        tensor: the full video, such as `[b, c, frames, height, width]`.
        group: the ranks to shard over. None means the default group.
        rank: the index in `group` whose frames to return.
        dim: the dim of the frames.
        first_padding: how many frames the padding adds. The first rank gets that many fewer.
    """
    size = group_of(group).size
    if not 0 <= rank < size:
        raise ValueError(f"rank={rank} must be an index in the group, from 0 to {size - 1}.")
    first, *others = cal_split_sizes(tensor.shape[dim] + first_padding, size)
    if not 0 <= first_padding <= first:
        raise ValueError(
            f"first_padding={first_padding} must be from 0 to {first}, the first rank's share of "
            f"{tensor.shape[dim]} frames with their padding. Use fewer ranks or more frames."
        )
    return Partition((first - first_padding, *others)).span(rank).of(tensor, dim).contiguous()
