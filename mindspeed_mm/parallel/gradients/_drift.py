"""Notice parameters that no averaged gradient would ever put right.

Copies of a parameter must be equal, and shards of one must not repeat the same random draw.
"""

from __future__ import annotations

import warnings
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.mesh.topology import Groups
from mindspeed_mm.parallel.parameters.pieces import local_piece, local_spans
from mindspeed_mm.parallel.parameters.state_dicts import FIRST_VALUES, loaded_values
from mindspeed_mm.parallel.parameters.weights import Weight

_SPREAD_VALUES = 16
_FEWEST_VALUES = 6  # fewer could be in proportion by chance
_TOLERANCE = 0.02  # covers the rounding of bfloat16


class _Sample(NamedTuple):
    first: list[Any]  # the values with which this rank's piece starts
    digest: int  # of values from all over the piece


def warn_of_drift(weights: Sequence[Weight], groups: Groups, device: torch.device) -> None:
    """Compare a few elements of each parameter between the ranks. A collective between hosts.

    That waits for the device, so only a model's 1st, 4th, 16th, ... call does it.
    """
    calls = _count_call(weights[0].parameter) if weights else 0
    if calls != 4 ** (calls.bit_length() // 2) or groups.stage_host.backend == "fake":
        return
    samples = _samples([local_piece(weight.parameter).detach() for weight in weights], device)
    if calls == 1 and (names := _repeated_draws(weights, samples, groups.stage_host)):
        warnings.warn(
            f"The initialisation gave the ranks' shards of {len(names)} parameter(s) the same "
            f"random values, such as {names[0]}, so this run is not that of one device. nn.init "
            "takes a shard for the full weight. Initialise inside "
            "`with gathered_parameters(model):`.",
            stacklevel=5,
        )
    elif names := _unequal_copies(weights, samples, groups):
        warnings.warn(
            f"The ranks' copies of {len(names)} parameter(s) differ, such as {names[0]}, so this "
            "run is not that of one device. Call set_random_seed with the same seed on all ranks "
            "before building the model, run an initialisation of your own inside "
            "gathered_parameters(model), and clip with parallel.clip_grad_norm_, not torch's.",
            stacklevel=5,
        )


def _count_call(parameter: Any) -> int:
    parameter._reductions = getattr(parameter, "_reductions", 0) + 1
    return parameter._reductions


def _samples(pieces: Sequence[Tensor], device: torch.device) -> list[_Sample]:
    """Read a few values of each piece, with one copy to the host."""
    by_kind = defaultdict(list)
    for index, piece in enumerate(pieces):
        flat = piece.flatten()
        parts = flat[:FIRST_VALUES], flat[:: len(flat) // _SPREAD_VALUES + 1]
        by_kind[-piece.itemsize, str(piece.dtype), str(piece.device)].append((index, parts))
    kinds = [by_kind[kind] for kind in sorted(by_kind)]  # the widest first, so that all are aligned
    joined = [torch.cat([part for _, parts in kind for part in parts]) for kind in kinds]
    raw = torch.cat([each.view(torch.int8).to(device) for each in joined]).cpu()
    samples, start = {}, 0
    for kind, each in zip(kinds, joined, strict=True):
        values = iter(raw[start : start + each.nbytes].view(each.dtype).tolist())
        start += each.nbytes
        for index, parts in kind:
            first, spread = ([next(values) for _ in range(len(part))] for part in parts)
            samples[index] = _Sample(first, zlib.crc32(repr(spread).encode()))
    return [samples[index] for index in range(len(pieces))]


def _unequal_copies(
    weights: Sequence[Weight], samples: Sequence[_Sample], groups: Groups
) -> list[str]:
    """The first holder's term cancels those of the others, if their digests are equal."""
    terms = []
    for weight, sample in zip(weights, samples, strict=True):
        holders = weight.copies(groups)
        terms.append(sample.digest * (1 if holders.rank else 1 - holders.size))
    return _with_nonzero_sum(weights, terms, groups.stage_host)


def _repeated_draws(
    weights: Sequence[Weight], samples: Sequence[_Sample], hosts: Group
) -> list[str]:
    """Name the parameters of which another part starts like the first rank's part.

    Shards of different shapes get the same draw at different scales, as their fans differ.
    """
    mine = torch.zeros(len(weights), 2 + FIRST_VALUES, dtype=torch.float64, device="cpu")
    for row, weight, sample in zip(mine, weights, samples, strict=True):
        if _may_be_a_draw(weight, sample.first):
            row[: 2 + len(sample.first)] = row.new_tensor(
                [_start_in_full(weight), len(sample.first), *sample.first]
            )
    first_ranks = mine.clone()
    dist.broadcast(first_ranks, hosts.ranks[0], hosts.process_group)
    repeats = [
        own[0] != other[0] and _in_proportion(own[2:][: int(own[1])], other[2:][: int(other[1])])
        for own, other in zip(mine.tolist(), first_ranks.tolist(), strict=True)
    ]
    return _with_nonzero_sum(weights, repeats, hosts)


def _may_be_a_draw(weight: Weight, values: list[Any]) -> bool:
    """Constants, patterns, ramps such as ALiBi's slopes, and what was loaded are not."""
    if not weight.parameter.is_floating_point() or 4 * len(set(values)) <= 3 * len(values):
        return False
    if sorted(values) in (values, values[::-1]):
        return False
    return not any(_in_proportion(values, loaded_values(*owner)) for owner in weight.owners)


def _start_in_full(weight: Weight) -> int:
    """Return the flat index in the full parameter of this rank's first element."""
    corner = [span.start for span in local_spans(weight.parameter)]
    if (shard := weight.shard) is not None:
        run = next(run for run in shard.runs if corner[shard.dim] < run.local.stop)
        corner[shard.dim] += run.full.start - run.local.start
    index = 0
    for start, size in zip(corner, weight.full_shape, strict=True):
        index = index * size + start
    return index


def _in_proportion(some: Sequence[float], others: Sequence[float]) -> bool:
    pairs = list(zip(some, others, strict=False))
    if len(pairs) < _FEWEST_VALUES:
        return False
    top, other_top = max(pairs, key=lambda pair: abs(pair[0]))
    bound = _TOLERANCE * top * other_top
    return bound > 0 and all(abs(a * other_top - b * top) <= bound for a, b in pairs)


def _with_nonzero_sum(weights: Sequence[Weight], terms: Sequence[int], hosts: Group) -> list[str]:
    sums = torch.tensor(terms, dtype=torch.int64, device="cpu")
    dist.all_reduce(sums, group=hosts.process_group)
    return [weight.name for weight, total in zip(weights, sums.tolist(), strict=True) if total]
