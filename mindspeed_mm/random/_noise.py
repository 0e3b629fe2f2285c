"""Random values that belong to the global batch, so that every layout gets the same."""

from __future__ import annotations

import torch
from torch import Tensor

from mindspeed_mm.parallel import ParallelContext, Partition, get_parallel_context
from mindspeed_mm.parallel.context import Over
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes
from mindspeed_mm.parallel.mesh.topology import ALONE

from .hashing import Cut, high_half, random_bits, to_normal
from .seeds import spot_check_generator

_REPLICATED = TokenAxes(ALONE, ALONE)


def randn_like(
    x: Tensor,
    sequence_dim: int = 0,
    *,
    batch_dim: int | None = None,
    whole: bool = False,
    over: Over = "all",
    partition: Partition | None = None,
    parallel: ParallelContext | None = None,
) -> Tensor:
    """Return this rank's slice of standard normal noise for the full sequence and global batch.

    The result has the shape, the dtype and the device of `x`. Every layout gets the same global
    noise. All ranks must call it, and all replicas must hold equally many samples.

    Args:
        x: This rank's tokens of this replica's samples, such as `[s/(cp tp), b/dp, d]`.
        sequence_dim: The sequence dim of `x`.
        batch_dim: The batch dim of `x`. The default is the first dim that is not `sequence_dim`. In
            a vector, or a matrix with `sequence_dim=0`, the rows count as samples.
        whole: Whether `x` is replicated, so that every rank of the replica holds all its tokens.
        over: The ranks that `x` is sharded over, as in `ParallelContext.split_sequence`.
        partition: How `x` is sharded. Without it, the ranks first gather their lengths. Compiled
            code needs it.
        parallel: The context. The default is the current one.
    """
    if not x.is_floating_point():
        raise ValueError(f"Normal noise cannot have the dtype {x.dtype}. Pass a floating tensor.")
    parallel = get_parallel_context() if parallel is None else parallel
    axes = parallel.token_axes(over)
    sharding = Cut(parallel, _REPLICATED if whole else axes, sequence_dim, batch_dim)
    return to_normal(random_bits(x, sharding, partition), x.dtype)


def rand_per_sample(
    batch_size: int,
    *,
    dtype: torch.dtype = torch.float32,
    parallel: ParallelContext | None = None,
) -> Tensor:
    """Return a uniform number from 0 up to, but not including, 1 for each sample of this replica.

    The result is `[batch_size]` on the context's device. A sample of the global batch gets the same
    number in every layout. All ranks must call it.

    Args:
        batch_size: The samples of this replica. All replicas must have equally many.
        dtype: A floating-point dtype for the result.
        parallel: The context. The default is the current one.
    """
    if not dtype.is_floating_point:
        raise ValueError(f"dtype={dtype} must be a floating type. See randint_per_sample.")
    values = (_sample_bits(batch_size, parallel) & -256).float().add_(2.0**31).mul_(2.0**-32)
    return values.to(dtype).clamp_(max=1 - torch.finfo(dtype).eps / 2)


def randint_per_sample(
    high: int, batch_size: int, *, parallel: ParallelContext | None = None
) -> Tensor:
    """Return a uniform integer from 0 to `high - 1` for each sample of this replica.

    The result is `[batch_size]` in int64 on the context's device. A sample of the global batch gets
    the same integer in every layout. All ranks must call it.

    Args:
        high: The number of possible values, such as diffusion timesteps. It is at most `2**24`.
        batch_size: The samples of this replica. All replicas must have equally many.
        parallel: The context. The default is the current one.
    """
    if not 1 <= high <= 2**24:
        raise ValueError(f"high={high} must be from 1 to 2**24.")
    return high_half((_sample_bits(batch_size, parallel).long() + 2**31) * high).long()


def _sample_bits(batch_size: int, parallel: ParallelContext | None) -> Tensor:
    """Return uniform int32 on the context's device."""
    parallel = get_parallel_context() if parallel is None else parallel
    parallel.check_usable()
    spot_check_generator(parallel)
    samples = torch.empty(batch_size, device=parallel.device)
    return random_bits(samples, Cut(parallel, _REPLICATED, 0), Partition((batch_size,)))
