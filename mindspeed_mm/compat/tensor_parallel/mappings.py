"""Megatron's collectives over the TP ranks.

Each has Megatron's forward pass, and its true adjoint as its backward pass. Megatron's own backward
passes assume another gradient rule, so do not mix these with autograd functions that copy them.
`reduce_gradients` then gives every parameter one device's gradient. No size has to divide.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from mindspeed_mm.parallel import Partition, get_parallel_context
from mindspeed_mm.parallel.exchanges.collectives import all_gather, all_reduce, reduce_scatter
from mindspeed_mm.parallel.exchanges.tokens import describe_tokens
from mindspeed_mm.parallel.mesh.agreement import require_same
from mindspeed_mm.parallel.mesh.group import Group

__all__ = [
    "all_gather_last_dim_from_tensor_parallel_region",
    "copy_to_tensor_model_parallel_region",
    "gather_from_sequence_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "reduce_from_tensor_model_parallel_region",
    "reduce_scatter_last_dim_to_tensor_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
    "scatter_to_sequence_parallel_region",
    "scatter_to_tensor_model_parallel_region",
]


def copy_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """Return `input_`. Under our rule, the ranks' terms of its gradient need no all-reduce."""
    return input_


def reduce_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """Sum over the TP ranks, which must all call it."""
    return all_reduce(input_, _tp())


def scatter_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """Keep this rank's features of a replicated tensor: `[..., d]` to `[..., d/tp]`."""
    return _own_slice(input_, -1)


def gather_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """All-gather `[..., d/tp]` into `[..., d]`. All ranks of the replica must call it."""
    return all_gather(input_, -1, _tp(), _gathered_sizes(input_, -1))


def all_gather_last_dim_from_tensor_parallel_region(input_: Tensor) -> Tensor:
    """Do `gather_from_tensor_model_parallel_region`, whose backward is right for either use."""
    return gather_from_tensor_model_parallel_region(input_)


def reduce_scatter_last_dim_to_tensor_parallel_region(input_: Tensor) -> Tensor:
    """Sum `[..., d]` over the TP ranks, and keep `[..., d/tp]`. They must all call it."""
    return reduce_scatter(input_, -1, _tp(), Partition.balanced(input_.shape[-1], _tp().size))


def scatter_to_sequence_parallel_region(input_: Tensor) -> Tensor:
    """Keep this rank's tokens of its CP chunk: `[s/cp, ...]` to `[s/(cp tp), ...]`."""
    return _own_slice(input_, 0)


def gather_from_sequence_parallel_region(
    input_: Tensor,
    tensor_parallel_output_grad: bool = True,
    *,
    output_split_sizes: Sequence[int] | None = None,
) -> Tensor:
    """All-gather `[s/(cp tp), ...]` into `[s/cp, ...]`. All ranks of the replica must call it.

    Args:
        input_: this rank's tokens.
        tensor_parallel_output_grad: tells Megatron whether the ranks go on to compute different
            things. Our backward is right in both cases.
        output_split_sizes: the length on each TP rank. None gathers them between the hosts.
    """
    group = _tp()
    if output_split_sizes is None:
        return all_gather(input_, 0, group, _gathered_sizes(input_, 0))
    partition = Partition(tuple(output_split_sizes))
    if len(partition) != group.size or partition.sizes[group.rank] != len(input_):
        raise ValueError(
            f"output_split_sizes={output_split_sizes} must have an entry for each of {group.size} "
            f"TP ranks, and entry {group.rank} must be this rank's length, {len(input_)}."
        )
    return all_gather(input_, 0, group, partition)


def reduce_scatter_to_sequence_parallel_region(
    input_: Tensor, *, input_split_sizes: Sequence[int] | None = None
) -> Tensor:
    """Sum `[s/cp, ...]` over the TP ranks, and keep `[s/(cp tp), ...]`. They must all call it.

    Args:
        input_: this rank's term of the sum.
        input_split_sizes: the length that each TP rank keeps. None balances them.
    """
    group, sizes = _tp(), input_split_sizes
    balanced = Partition.balanced(len(input_), group.size)
    partition = balanced if sizes is None else Partition(tuple(sizes))
    if len(partition) != group.size or partition.total != len(input_):
        raise ValueError(
            f"input_split_sizes={sizes} must have an entry for each of {group.size} TP ranks, and "
            f"add up to the input's length, {len(input_)}."
        )
    return reduce_scatter(input_, 0, group, partition)


def _tp() -> Group:
    return get_parallel_context().groups.tp


def _own_slice(x: Tensor, dim: int) -> Tensor:
    return Partition.balanced(x.shape[dim], _tp().size).span(_tp().rank).of(x, dim).contiguous()


def _gathered_sizes(x: Tensor, dim: int) -> Partition:
    """Ask over the hosts' group, which does not wait for the device."""
    parallel = get_parallel_context()
    if parallel.tp_size == 1:
        return Partition((x.shape[dim],))
    reports = parallel.gather_reports(lambda: ((x.shape[dim], describe_tokens(x, dim)), {}))
    ranks, tp = parallel.groups.replica_host.ranks, parallel.tp_size
    for first in range(0, len(ranks), tp):  # every TP group, so that all ranks raise
        forms = [form for _, form in reports[first : first + tp]]
        require_same(Group(ranks[first : first + tp]), forms, f"Only dim {dim} may differ.")
    return Partition(tuple(size for size, _ in reports[parallel.cp_rank * tp :][:tp]))
