"""Find the module at which a layout parts from one device."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.parallel import ParallelContext

from .locations import Site
from .objects import from_first_rank, to_first_rank
from .tensors import precise
from .trace import Call, Trace, Tracer

Excess = Callable[[Site, Tensor], float]  # a whole tensor's error, over what is allowed
Joint = int | Literal["copies", "sum"]  # how ranks' pieces make a whole; a number is a dim

_SOUND = 0.4  # an excess that is no more than rounding
_MOST_REORDERED = 4096
HIDDEN_BY_HOOKS = (
    "Hooks on the innermost modules hide the fault, so it is in a fused or overlapped route."
)


class _Report(NamedTuple):
    place: tuple[int, int, int]  # along dp, cp and tp
    trace: Trace
    failed: Collection[Site]


def locate(
    parallel: ParallelContext,
    rerun: Callable[[Tracer], Collection[Site]],
    one_device: Callable[[], tuple[Trace, Excess]],
) -> list[str]:
    """Return the first lines of a failure. A collective.

    Args:
        rerun: repeats the failed check under a tracer, and returns what fails on this rank.
        one_device: returns the trace to compare with, and a judge. Only the first rank calls it.
    """
    try:
        return _locate(parallel, rerun, cache(one_device))
    except Exception as error:  # it must not take the place of the failure itself
        return [f"The run that was to name the module raised {error!r}."]


def _locate(
    parallel: ParallelContext,
    rerun: Callable[[Tracer], Collection[Site]],
    one_device: Callable[[], tuple[Trace, Excess]],
) -> list[str]:
    for leaves in (True, False):
        tracer = Tracer(leaves=leaves)
        failed = rerun(tracer)
        place = parallel.dp_rank, parallel.cp_rank, parallel.tp_rank
        reports = to_first_rank(parallel, _Report(place, tracer.trace, failed))

        def blame(reports: list[_Report] = reports) -> str | None:
            if not any(report.failed for report in reports):
                return None
            return _Search(parallel, reports, *one_device()).blame()

        if line := from_first_rank(parallel, blame):
            return [line] if leaves else [line, HIDDEN_BY_HOOKS]
    return []


class _Search:
    def __init__(
        self, parallel: ParallelContext, reports: list[_Report], expected: Trace, judge: Excess
    ) -> None:
        self._traces = [report.trace for report in sorted(reports, key=lambda r: r.place)]
        self._failed = {site for report in reports for site in report.failed}
        self._tp, self._cp = parallel.tp_size, parallel.cp_size
        self._expected, self._judge = expected, judge
        # A module that a rank calls once for each tile of its tokens has no counterpart.
        counts = [Counter(name for name, _ in t.callers) for t in (expected, *self._traces)]
        self._alike = {name for name in counts[0] if len({each[name] for each in counts}) == 1}
        self._excess = cache(self._measure)

    def blame(self) -> str:
        trace = self._expected
        outputs = [site for site in trace.values if site.kind == "output"]
        gradients = trace.in_backward_order(trace.values.keys() - outputs)
        suspects = (site for site in (*outputs, *gradients) if self._is_at_fault(site))
        first = next(suspects, None)
        culprit = trace.culprit(self._failed if first is None else self._failed | {first})
        assert culprit is not None
        return trace.blame(culprit)

    def _is_at_fault(self, site: Site) -> bool:
        """A rank's own mean, say, differs for good reason. Then the module around it does not."""
        if (self._excess(site) or 0.0) <= 1:
            return False
        return not any(self._is_sound(call, site) for call in self._expected.enclosing(site))

    def _is_sound(self, call: Call, like: Site) -> bool:
        inside = (s for s in self._failed if f"{s.module}.".startswith(f"{call[0]}.".lstrip(".")))
        if any((site.kind == "output") == (like.kind == "output") for site in inside):
            return False
        sites = [
            s for s in self._expected.values if s.kind == like.kind and (s.module, s.call) == call
        ]
        excesses = [self._excess(site) for site in sites]
        return bool(sites) and all(each is not None and each <= _SOUND for each in excesses)

    def _measure(self, site: Site) -> float | None:
        """Return the excess of the ranks' pieces at their best fit; None if they fit in no way."""
        if site.module not in self._alike or any(site not in t.values for t in self._traces):
            return None
        whole, size = self._expected.values[site], self._tp * self._cp
        pieces = [precise(trace.values[site]) for trace in self._traces]
        if any(piece.dim() != whole.dim() for piece in pieces):
            return None
        if site.kind != "output":  # a rank has the gradient of the sum of all ranks' losses
            pieces = [piece / size for piece in pieces]
        cut = [d for d in range(whole.dim()) if any(p.shape[d] != whole.shape[d] for p in pieces)]
        fits = list(_wholes(pieces, whole.shape, cut, self._tp, self._cp))

        def excesses() -> Iterator[float]:
            for versions in fits:
                yield max(self._judge(site, x) for x in versions)
            for versions, dim in product(fits, cut):
                yield max(self._judge(site, _reordered(x, whole, dim)) for x in versions)

        least = None
        for excess in excesses():
            least = excess if least is None else min(least, excess)
            if least <= _SOUND:
                break
        return least


def _wholes(
    pieces: list[Tensor], shape: torch.Size, cut: list[int], tp: int, cp: int
) -> Iterator[list[Tensor]]:
    """For each way to join the pieces into `shape`, yield all the ranks' versions of the whole."""
    joints: list[Joint] = [*cut, "copies", "sum"]
    for along_tp, along_cp in product(joints, joints):
        rows = [_joined(pieces[i : i + tp], along_tp) for i in range(0, len(pieces), tp)]
        if not all(rows):
            continue
        columns = (c for i in range(0, len(rows), cp) for c in zip(*rows[i : i + cp], strict=True))
        joined = [_joined(column, along_cp) for column in columns]
        if all(versions and versions[0].shape == shape for versions in joined):
            yield [x for versions in joined for x in versions]


def _joined(pieces: Sequence[Tensor], joint: Joint) -> list[Tensor]:
    shapes = {tuple(n for d, n in enumerate(piece.shape) if d != joint) for piece in pieces}
    if len(shapes) > 1:
        return []
    if joint == "copies":
        return list(pieces)
    return [torch.stack(list(pieces)).sum(0) if joint == "sum" else torch.cat(list(pieces), joint)]


def _reordered(x: Tensor, whole: Tensor, dim: int) -> Tensor:
    """Sort slices by their likeness to `whole`'s. Fused weights and joined streams mix them."""
    if x.shape[dim] > _MOST_REORDERED or not x.numel() or x.is_complex():
        return x
    ours, theirs = (
        precise(t).movedim(dim, 0).reshape(x.shape[dim], -1).nan_to_num(0, 0, 0) for t in (x, whole)
    )
    return x.index_select(dim, torch.cdist(theirs, ours).argmin(1))
