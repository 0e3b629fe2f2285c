"""Shard each of several sequences that are packed into one tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ._collectives import gather_forward_split_backward, group_of, split_forward_gather_backward
from ._sizes import cal_split_sizes_multi


def split_each_sequence_in_packed_tensor(
    hidden_states: Tensor,
    process_group: ProcessGroup | None,
    sequence_lengths: Sequence[int] | Tensor,
    dim: int = 0,
) -> Tensor:
    """Keep this rank's chunk of each packed sequence, end to end. The gradient is scaled "down".

    All ranks of the group must call it. Backward is one all-gather for all sequences.

    Args:
        hidden_states: the full sequences end to end, the same on all ranks of the group.
        process_group: the ranks that take part. None means the default group.
        sequence_lengths: the length of each sequence.
        dim: the dim of the tokens.
    """
    lengths = torch.as_tensor(sequence_lengths).tolist()
    if sum(lengths) != hidden_states.shape[dim]:
        raise ValueError(
            f"sequence_lengths={lengths} must add up to {hidden_states.shape[dim]}, the length of "
            f"dim {dim}. Pass lengths, not cumulative lengths."
        )
    sizes = cal_split_sizes_multi(lengths, group_of(process_group).size)
    by_rank = _transposed(hidden_states, sizes.T, dim)
    return split_forward_gather_backward(by_rank, process_group, dim, "down", sizes.sum(1))


def gather_sequence_chunks_to_packed_tensor(
    local_hidden_states: Tensor,
    all_split_sizes: Tensor,
    process_group: ProcessGroup | None,
    dim: int = 0,
) -> Tensor:
    """Undo `split_each_sequence_in_packed_tensor`. The gradient is scaled "up".

    All ranks of the group must call it.

    Args:
        local_hidden_states: this rank's chunk of each sequence, end to end.
        all_split_sizes: `[ranks, sequences]`, as from `cal_split_sizes_multi`.
        process_group: the ranks that take part. None means the default group.
        dim: the dim of the tokens.
    """
    sizes = all_split_sizes.cpu()
    by_rank = gather_forward_split_backward(
        local_hidden_states, process_group, dim, "up", sizes.sum(1)
    )
    return _transposed(by_rank, sizes, dim)


def _transposed(x: Tensor, sizes: Tensor, dim: int) -> Tensor:
    """Put pieces that lie row by row, as `sizes` lists them, column by column."""
    pieces, columns = x.split(sizes.flatten().tolist(), dim), sizes.shape[1]
    in_order = [piece for column in range(columns) for piece in pieces[column::columns]]
    return torch.cat(in_order, dim) if in_order else x
