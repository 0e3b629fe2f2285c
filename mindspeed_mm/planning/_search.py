"""Find the best layouts with few traces.

One device's trace, divided among the ranks, gives a rough figure for every layout. That only
decides what is traced first: each prediction that is returned has a trace of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from mindspeed_mm.parallel.settings import check_counts

from ._meter import Attention
from ._prediction import Prediction, step_of
from ._trace import Trace, trace
from ._workload import Workload
from .cluster import Cluster, Pattern
from .layout import Layout, ranks_along

# Each needs less memory than the one before, and more time.
_LEVELS: tuple[dict[str, Any], ...] = (
    {},
    {"recompute": "keep-attention"},
    {"recompute": "keep-attention", "tile_tokens": True},
    {"recompute": "full", "tile_tokens": True},
    {"recompute": "full", "tile_tokens": True, "recompute_head_groups": True},
)
_TILES = 8
_LONGEST_RING = 64  # a trace takes a step for each rank
_OPERATORS_A_TRACE = 4000  # long traces use up the allowance sooner


class _Candidate(NamedTuple):
    shape: Layout  # without FSDP and memory options
    level: int


def plan(
    workload: Workload,
    cluster: Cluster,
    *,
    global_batch: int | None = None,
    traces: int = 16,
    ep: int | None = None,
) -> list[Prediction]:
    """Rank layouts: first those that fit, by samples a second, and then the others, by memory.

    Args:
        global_batch: the samples of a step. If None, each replica runs one micro-batch.
        traces: how many of the most promising layouts to trace; up to twice that if none fits.
        ep: the only expert-parallel size to try. If None, a model with experts tries all that
            divide the devices, up to its number of experts.
    """
    check_counts(
        traces=traces, global_batch=workload.batch if global_batch is None else global_batch
    )
    search = _Search(workload, cluster)
    shapes = list(_shapes(cluster, search.widest.heads, _micro_batches(workload, global_batch)))
    if not shapes:
        raise ValueError(
            f"No layout uses all {cluster.devices} devices for global_batch={global_batch}: "
            f"{search.widest.heads} heads and a ring of {_LONGEST_RING} allow no replica that "
            "large. Choose a batch with a larger factor in common with the devices."
        )
    sizes = _divisors(cluster.devices, search.experts) if ep is None else [ep]
    shapes = [replace(shape, ep=size) for shape in shapes for size in sizes]
    return sorted(search.run(shapes, traces), key=_merit)


def _merit(prediction: Prediction) -> tuple[bool, float]:
    if prediction.fits:
        return False, -prediction.samples_per_second
    return True, prediction.memory_bytes


def _any_fits(predictions: list[Prediction]) -> bool:
    return any(prediction.fits for prediction in predictions)


def _micro_batches(workload: Workload, global_batch: int | None) -> int | None:
    if global_batch is not None and global_batch % workload.batch:
        raise ValueError(
            f"global_batch={global_batch} must be a multiple of the micro-batch, {workload.batch}."
        )
    return None if global_batch is None else global_batch // workload.batch


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def _shapes(cluster: Cluster, heads: int, micro_batches: int | None) -> Iterator[Layout]:
    """Yield the layouts in which TP stays inside a node, and every rank has a head."""
    for tp in _divisors(cluster.devices, min(cluster.devices_per_node, heads)):
        for ulysses in _divisors(cluster.devices // tp, heads // tp):
            for ring in _divisors(cluster.devices // tp // ulysses, _LONGEST_RING):
                dp = cluster.devices // (tp * ulysses * ring)
                accumulate, left = divmod(micro_batches or dp, dp)
                if not left:
                    yield Layout(tp=tp, cp=ulysses * ring, dp=dp, ring=ring, accumulate=accumulate)


class _Search:
    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self.workload, self.cluster = workload, cluster
        self._alone = cache(lambda layout: trace(workload, cluster, layout))
        self._calls = self._alone(Layout()).attention
        self.widest = max(self._calls, key=lambda a: a.query_bytes, default=Attention(1, 1, 0, 0))
        self._mixtures = self._alone(Layout()).mixtures
        self.experts = max((mixture.experts for mixture in self._mixtures), default=1)
        self._guess = cache(self._guess_anew)
        # By TP size and level: the least that a trace needed, over what the rough figure said.
        self._excess: dict[tuple[int, int], float] = {}

    def run(self, shapes: list[Layout], traces: int) -> list[Prediction]:
        """Trace the most promising candidate, again and again. A miss tries its next level."""
        waiting = [_Candidate(shape, 0) for shape in shapes]
        found: list[Prediction] = []
        spent, hopeful = 0.0, True
        while waiting and hopeful and spent < traces * (1 if _any_fits(found) else 2):
            waiting = [self._frugal_enough(candidate) for candidate in waiting]
            best = min(waiting, key=lambda candidate: _merit(self._rough(candidate)))
            hopeful = self._rough(best).fits
            if not hopeful and _any_fits(found):
                break  # otherwise it is the smallest, and shows how much memory is lacking
            traced = trace(self.workload, self.cluster, self._layout(*best))
            spent += max(1, traced.operators / _OPERATORS_A_TRACE)
            found += (steps := self._steps(traced, best))
            self._learn(best, traced)
            waiting.remove(best)
            if not _any_fits(steps) and best.level + 1 < len(_LEVELS):
                waiting.append(_Candidate(best.shape, best.level + 1))
        return found

    def _frugal_enough(self, candidate: _Candidate) -> _Candidate:
        """Skip the levels that have no hope of fitting."""
        while candidate.level + 1 < len(_LEVELS) and not self._rough(candidate).fits:
            candidate = _Candidate(candidate.shape, candidate.level + 1)
        return candidate

    def _layout(self, shape: Layout, level: int) -> Layout:
        options = dict(_LEVELS[level])
        if "tile_tokens" in options:
            options["tile_tokens"] = math.ceil(self.widest.tokens / shape.cp / _TILES)
        regathers = shape.tp > 1 and "recompute_head_groups" in options
        return replace(shape, **options, keep_gathered_input=not regathers)

    def _steps(self, traced: Trace, candidate: _Candidate) -> list[Prediction]:
        layout = self._layout(*candidate)
        choices = (False, True) if layout.dp * layout.cp > 1 else (False,)
        layouts = (replace(layout, fsdp=fsdp) for fsdp in choices)
        return [step_of(traced, self.workload, self.cluster, layout) for layout in layouts]

    def _share_of_memory(self, candidate: _Candidate) -> float:
        whole = self._alone(self._layout(Layout(), candidate.level)).activation_bytes
        return whole / (candidate.shape.tp * candidate.shape.cp)

    def _learn(self, candidate: _Candidate, traced: Trace) -> None:
        key = candidate.shape.tp, candidate.level
        excess = traced.activation_bytes / self._share_of_memory(candidate)
        self._excess[key] = min(excess, self._excess.get(key, math.inf))

    def _rough(self, candidate: _Candidate) -> Prediction:
        return self._guess(candidate, self._excess.get((candidate.shape.tp, candidate.level), 1))

    def _guess_anew(self, candidate: _Candidate, excess: float) -> Prediction:
        shape, level = candidate
        whole, heads = self._alone(self._layout(Layout(), level)), self.widest.heads
        busiest = math.ceil(math.ceil(heads / shape.tp) / shape.ulysses) / heads
        attention = whole.attention_seconds * busiest / shape.ring
        experts = whole.experts.share(math.ceil(self.experts / shape.ep), self.experts)
        if shape.ep > 1:
            experts = replace(experts, replicated=0)
        waiting = self._rough_waiting(shape, attention) + self._rough_dispatch(shape)
        guess = Trace(
            attention,
            whole.other_seconds / (shape.tp * shape.cp),
            waiting * (1.5 if level else 1),
            round(self._share_of_memory(candidate) * excess),
            (whole.parameters - whole.experts).share(1, shape.tp) + experts,
            experts,
            mixtures=whole.mixtures,
        )
        return min(self._steps(guess, candidate), key=_merit)

    def _rough_dispatch(self, shape: Layout) -> float:
        """Tokens go to their experts and back, and so do their gradients. Nothing hides that."""
        if shape.ep == 1:
            return 0.0
        seconds, ranks = 0.0, ranks_along(shape, "ep")
        for mixture, count in self._mixtures.items():
            visits = (shape.ep - 1) * (1 - (1 - 1 / shape.ep) ** mixture.top_k)
            sent = visits * mixture.token_bytes / (shape.tp * shape.cp)
            one_way = self.cluster.send_seconds(sent, ranks, "all_to_all")
            seconds += count * (4 * one_way + self.cluster.host_wait_seconds)
        return seconds

    def _rough_waiting(self, shape: Layout, attention_seconds: float) -> float:
        """The least bytes that blocks send, of which overlap is taken to hide two thirds."""

        def seconds(axis: str, size: float, pattern: Pattern) -> float:
            ranks = ranks_along(shape, axis)
            return self.cluster.send_seconds(size * (1 - 1 / len(ranks)), ranks, pattern)

        queries = sum(count * call.query_bytes for call, count in self._calls.items())
        keys = sum(count * call.key_value_bytes for call, count in self._calls.items())
        tp = seconds("tp", 8 * queries / shape.cp, "ring")
        ulysses = seconds("ulysses", 2 * (2 * queries + keys) / (shape.tp * shape.cp), "all_to_all")
        ring = seconds("ring", 4 * keys / (shape.tp * shape.ulysses), "shift")
        return (tp + ulysses) / 3 + max(ring - attention_seconds, ring / 3)
