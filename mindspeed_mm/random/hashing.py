"""Random bits as a function of (seed, global sample, global position, feature).

Each token and each feature gets two well-mixed words. An element's bits then cost two
multiplications and an exclusive or, so time and memory follow this rank's shard of the tensor. Only
integer sums, multiplications and bitwise operations are used, which give the same bits on any
device. Shifts are not, because an NPU runs them on its slow AI CPU.

Internal.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.backends.transfer import to_device
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes, TokenLayout, describe_tokens
from mindspeed_mm.parallel.reports import RANDOM_STATE, gather_with_history

from .seeds import generator_fingerprint, note_seed

# Odd 64-bit multipliers from the golden ratio, SplitMix64 and MurmurHash3, as signed numbers.
_A, _B, _C, _D = (
    n - 2**64
    for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xFF51AFD7ED558CCD)
)
# The host hashes this many tokens and features in milliseconds, and saves the device 35 launches.
_MOST_HOST_WORDS = 2**19


class Cut(NamedTuple):
    """How a tensor is a part of the global one. Replicas always hold consecutive samples."""

    parallel: ParallelContext
    axes: TokenAxes
    sequence_dim: int
    batch_dim: int | None = None
    features: Partition | None = None  # of the last dim, over the TP ranks


def random_bits(x: Tensor, sharding: Cut, partition: Partition | None) -> Tensor:
    """Return this rank's part of a global tensor of uniform int32, in the shape of `x`."""
    tokens = _find_tokens(x, sharding, partition)
    start = tokens.span.start
    stop = start + x.shape[sharding.sequence_dim]
    return bits_at(x, sharding, tokens.length, lambda home: torch.arange(start, stop, device=home))


def bits_at(
    x: Tensor, sharding: Cut, length: int, positions: Callable[[torch.device], Tensor]
) -> Tensor:
    """Do `random_bits` for any tokens of a sequence, whose global `positions` come on a device."""
    sequence_dim, batch_dim = _dims(x, sharding)
    parallel = sharding.parallel
    home = _home_of_words(x, {sequence_dim, batch_dim})
    # A tensor, so that the draw is part of a compiled graph. Recomputation replays it.
    seed = torch.randint(2**62, (), device="cpu") + parallel.pp_rank * 2**40
    note_seed(parallel, seed)

    def along(dim: int, values: Tensor) -> Tensor:
        return values.view([size if d == dim else 1 for d, size in enumerate(x.shape)])

    def indices(dim: int, start: int) -> Tensor:
        return along(dim, torch.arange(start, start + x.shape[dim], device=home))

    tokens = along(sequence_dim, positions(home))
    if batch_dim == sequence_dim:
        rows = tokens + (seed + parallel.dp_rank * length)
    else:
        samples = indices(batch_dim, parallel.dp_rank * x.shape[batch_dim]) + seed
        rows = samples * _A + tokens

    columns = torch.zeros([1] * x.dim(), dtype=torch.int64, device=home)
    for dim in range(x.dim()):
        if dim not in (sequence_dim, batch_dim):
            start, size = _feature_range(x, dim, sharding)
            columns = columns * size + indices(dim, start)

    row_factor, row_mask = _words(rows)
    first, second = _words(columns + ~seed)
    words = [row_factor | 1, first | 1, row_mask, second | 1]
    row_factor, first, row_mask, second = to_device(words, x.device)
    return (row_factor * first).bitwise_xor_(row_mask).mul_(second)


def _home_of_words(x: Tensor, token_dims: set[int]) -> torch.device:
    """Return where to hash tokens and features. A compiler fuses that work on the device."""
    if torch.compiler.is_compiling():
        return x.device
    tokens = math.prod(x.shape[dim] for dim in token_dims)
    features = math.prod(size for dim, size in enumerate(x.shape) if dim not in token_dims)
    return torch.device("cpu") if tokens + features <= _MOST_HOST_WORDS else x.device


def _words(counter: Tensor) -> tuple[Tensor, Tensor]:
    """Hash int64 to two int32. Products wrap round."""
    mixed = counter * _B
    mixed = (mixed ^ high_half(mixed)) * _C
    mixed = mixed ^ (high_half(mixed).long() * 8 | high_half(mixed * 8) & 7)  # mixed >> 29
    return high_half(mixed * _D), high_half(mixed * _A)


def high_half(x: Tensor) -> Tensor:
    """Return `x >> 32` of a contiguous int64 tensor, as a view in int32."""
    if not x.numel():  # its strides may be 0, which no view as another dtype takes
        return x.int()
    return x.view(-1, 1).view(torch.int32).select(1, 1).view(x.shape)


def _dims(x: Tensor, sharding: Cut) -> tuple[int, int]:
    """Return the sequence and batch dims. In a vector or matrix, each row is a sample."""
    given = [dim for dim in (sharding.sequence_dim, sharding.batch_dim) if dim is not None]
    if any(not -x.dim() <= dim < x.dim() for dim in given):
        raise ValueError(
            f"sequence_dim={sharding.sequence_dim} and batch_dim={sharding.batch_dim} must be "
            f"dims of the tensor, whose shape is {list(x.shape)}."
        )
    sequence_dim = sharding.sequence_dim % x.dim()
    if sharding.batch_dim is not None:
        return sequence_dim, sharding.batch_dim % x.dim()
    return sequence_dim, 1 if sequence_dim == 0 and x.dim() > 2 else 0


def _feature_range(x: Tensor, dim: int, sharding: Cut) -> tuple[int, int]:
    """Return where this rank's part of a feature dim starts, and that dim's full size."""
    if sharding.features is None or dim != x.dim() - 1:
        return 0, x.shape[dim]
    span = sharding.features.span(sharding.parallel.tp_rank)
    if span.size != x.shape[dim]:
        raise ValueError(
            f"The input has {x.shape[dim]} features here, but {sharding.features} gives this rank "
            f"{span.size}. Pass the partition that the features were sharded by."
        )
    return span.start, sharding.features.total


def _find_tokens(x: Tensor, sharding: Cut, partition: Partition | None) -> TokenLayout:
    """Find this rank's tokens. Without a partition, the ranks also compare their seeds."""
    parallel, axes, dim = sharding.parallel, sharding.axes, sharding.sequence_dim
    alone = axes.size == 1 and (
        parallel.groups.replica_host.size == 1 or torch.compiler.is_compiling()
    )
    if partition is not None or alone:
        length = x.shape[_dims(x, sharding)[0]]
        if partition is None or axes.size == 1:
            return axes.balanced(length)
        tokens = axes.layout_of(partition, parallel.tp_size)
        tokens.check(length, "input")
        return tokens

    def report() -> tuple[int, dict[str, str]]:
        _dims(x, sharding)
        facts = describe_tokens(x if sharding.features is None else x[..., :0], dim)
        return x.shape[dim], facts | {RANDOM_STATE: generator_fingerprint()}

    return axes.layout_of_lengths(gather_with_history(parallel, report), parallel.tp_size, "input")


def drop(x: Tensor, bits: Tensor, p: float) -> Tensor:
    """Zero each element with the probability `p`, and scale the others up."""
    kept = bits >= min(int(p * 2**32), 2**32 - 1) - 2**31
    return (x * kept).mul_(0.0 if p == 1 else 1 / (1 - p))


def to_uniform(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Map int32 to the open interval from -1 to 1, in 2**24 steps that float32 holds exactly."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    return (bits & -256).to(wide).add_(128).mul_(2.0**-31)


def to_normal(bits: Tensor, dtype: torch.dtype) -> Tensor:
    return to_uniform(bits, dtype).erfinv_().mul_(math.sqrt(2)).to(dtype)
