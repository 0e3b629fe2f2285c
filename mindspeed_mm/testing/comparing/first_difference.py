"""Find the first module at which a layout differs from one device. Internal."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.parallel import ParallelContext

from .locations import Location
from .objects import from_first_rank, to_first_rank
from .tensors import precise
from .trace import Call, Trace, Tracer

Excess = Callable[[Location, Tensor], float]  # a full tensor's error over its limit
Combination = int | Literal["copies", "sum"]  # a dim to concatenate along, or another way

_ROUNDING_ONLY = 0.4  # an excess that is no more than rounding
_MAX_REORDERED = 4096
HIDDEN_BY_HOOKS = (
    "Hooks on the innermost modules hide the fault, so it is in a fused or overlapped route."
)


class _Report(NamedTuple):
    coordinates: tuple[int, int, int]  # along dp, cp and tp
    trace: Trace
    failed: Collection[Location]


def find_first_difference(
    parallel: ParallelContext,
    rerun: Callable[[Tracer], Collection[Location]],
    one_device: Callable[[], tuple[Trace, Excess]],
) -> list[str]:
    """Return the first lines of a failure. A collective.

    Args:
        rerun: repeats the failed check under a tracer, and returns what fails on this rank.
        one_device: returns the trace to compare with, and a measure of errors against it.
            Only the first rank calls it.
    """
    try:
        return _find_first_difference(parallel, rerun, cache(one_device))
    except Exception as error:  # it must not take the coordinates of the failure itself
        return [f"The run that was to name the module raised {error!r}."]


def _find_first_difference(
    parallel: ParallelContext,
    rerun: Callable[[Tracer], Collection[Location]],
    one_device: Callable[[], tuple[Trace, Excess]],
) -> list[str]:
    for leaves in (True, False):
        tracer = Tracer(leaves=leaves)
        failed = rerun(tracer)
        coordinates = parallel.dp_rank, parallel.cp_rank, parallel.tp_rank
        reports = to_first_rank(parallel, _Report(coordinates, tracer.trace, failed))

        def blame(reports: list[_Report] = reports) -> str | None:
            if not any(report.failed for report in reports):
                return None
            return _Search(parallel, reports, *one_device()).blame()

        if line := from_first_rank(parallel, blame):
            return [line] if leaves else [line, HIDDEN_BY_HOOKS]
    return []


class _Search:
    def __init__(
        self, parallel: ParallelContext, reports: list[_Report], expected: Trace, excess_of: Excess
    ) -> None:
        self._traces = [report.trace for report in sorted(reports, key=lambda r: r.coordinates)]
        self._failed = {location for report in reports for location in report.failed}
        self._tp, self._cp = parallel.tp_size, parallel.cp_size
        self._expected, self._excess_of = expected, excess_of
        # A module that a rank calls once for each tile of its tokens has no counterpart.
        counts = [Counter(name for name, _ in t.callers) for t in (expected, *self._traces)]
        self._alike = {name for name in counts[0] if len({each[name] for each in counts}) == 1}
        self._excess = cache(self._measure)

    def blame(self) -> str:
        trace = self._expected
        outputs = [location for location in trace.values if location.kind == "output"]
        gradients = trace.in_backward_order(trace.values.keys() - outputs)
        suspects = (location for location in (*outputs, *gradients) if self._is_at_fault(location))
        first = next(suspects, None)
        culprit = trace.culprit(self._failed if first is None else self._failed | {first})
        assert culprit is not None
        return trace.blame(culprit)

    def _is_at_fault(self, location: Location) -> bool:
        """A rank's own mean, say, differs for good reason. Then the module around it does not."""
        if (self._excess(location) or 0.0) <= 1:
            return False
        return not any(
            self._is_correct(call, location) for call in self._expected.enclosing(location)
        )

    def _is_correct(self, call: Call, like: Location) -> bool:
        inside = (s for s in self._failed if f"{s.module}.".startswith(f"{call[0]}.".lstrip(".")))
        if any((location.kind == "output") == (like.kind == "output") for location in inside):
            return False
        locations = [
            s for s in self._expected.values if s.kind == like.kind and (s.module, s.call) == call
        ]
        excesses = [self._excess(location) for location in locations]
        return bool(locations) and all(
            each is not None and each <= _ROUNDING_ONLY for each in excesses
        )

    def _measure(self, location: Location) -> float | None:
        """Return the excess of the ranks' shards at their best fit; None if they fit in no way."""
        if location.module not in self._alike or any(
            location not in t.values for t in self._traces
        ):
            return None
        full, size = self._expected.values[location], self._tp * self._cp
        shards = [precise(trace.values[location]) for trace in self._traces]
        if any(shard.dim() != full.dim() for shard in shards):
            return None
        if location.kind != "output":  # a rank has the gradient of the sum of all ranks' losses
            shards = [shard / size for shard in shards]
        if location.module in self._expected.unordered:
            return self._measure_in_any_order(location, shards)
        sharded_dims = [
            d for d in range(full.dim()) if any(p.shape[d] != full.shape[d] for p in shards)
        ]
        fits = list(_reassembled(shards, full.shape, sharded_dims, self._tp, self._cp))

        def excesses() -> Iterator[float]:
            for versions in fits:
                yield max(self._excess_of(location, x) for x in versions)
            for versions, dim in product(fits, sharded_dims):
                yield max(self._excess_of(location, _reordered(x, full, dim)) for x in versions)

        least = None
        for excess in excesses():
            least = excess if least is None else min(least, excess)
            if least <= _ROUNDING_ONLY:
                break
        return least

    def _measure_in_any_order(self, location: Location, shards: list[Tensor]) -> float | None:
        """Look for each of one device's rows among those of all ranks."""
        full = self._expected.values[location]
        if not full.dim() or any(shard.shape[1:] != full.shape[1:] for shard in shards):
            return None
        rows = torch.cat(shards)
        if not 0 < len(rows) <= _MAX_REORDERED or not full.numel():
            return None
        return self._excess_of(location, _reordered(rows, full, 0))


def _reassembled(
    shards: list[Tensor], shape: torch.Size, sharded_dims: list[int], tp: int, cp: int
) -> Iterator[list[Tensor]]:
    """For each way to join the shards into `shape`, yield all the ranks' versions of the result."""
    combinations: list[Combination] = [*sharded_dims, "copies", "sum"]
    for along_tp, along_cp in product(combinations, combinations):
        rows = [_joined(shards[i : i + tp], along_tp) for i in range(0, len(shards), tp)]
        if not all(rows):
            continue
        columns = (c for i in range(0, len(rows), cp) for c in zip(*rows[i : i + cp], strict=True))
        joined = [_joined(column, along_cp) for column in columns]
        if all(versions and versions[0].shape == shape for versions in joined):
            yield [x for versions in joined for x in versions]


def _joined(shards: Sequence[Tensor], combination: Combination) -> list[Tensor]:
    shapes = {tuple(n for d, n in enumerate(shard.shape) if d != combination) for shard in shards}
    if len(shapes) > 1:
        return []
    if combination == "copies":
        return list(shards)
    return [
        torch.stack(list(shards)).sum(0)
        if combination == "sum"
        else torch.cat(list(shards), combination)
    ]


def _reordered(x: Tensor, full: Tensor, dim: int) -> Tensor:
    """Sort slices by their likeness to `full`'s. Fused weights and joined streams mix them."""
    if x.shape[dim] > _MAX_REORDERED or not x.numel() or x.is_complex():
        return x
    ours, theirs = (
        precise(t).movedim(dim, 0).reshape(t.shape[dim], -1).nan_to_num(0, 0, 0) for t in (x, full)
    )
    return x.index_select(dim, torch.cdist(theirs, ours).argmin(1))
