"""The order of sending and computing: all overlap, and all trading of time for memory, is here.

Each order starts an exchange, computes something else, and only then waits. Autograd runs the
nodes in reverse, where a wait starts the adjoint and a start waits for it, so backward overlaps
as forward does. The result never depends on the order, beyond rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm import backends

from .attention import QKV, AttentionPlan
from .collectives import all_reduce, reduce_scatter, shifting
from .context import ParallelContext
from .exchange import Pending
from .heads import Heads
from .partition import Partition
from .projections import KEY, QUERY, VALUE, Layer, sum_of_products
from .recompute import recompute
from .tokens import TokenLayout

T = TypeVar("T")

_GROUPS_TO_OVERLAP = 2  # more of them hide a little more, but make the products narrow
_GROUPS_TO_RECOMPUTE = 8
_PARCELS_BETWEEN_TWO = 2  # so that a lone peer's piece is multiplied while its rest still travels


def _overlaps(parallel: ParallelContext, like: Tensor, elements: int) -> bool:
    """Say whether to overlap the exchange of a tensor of which a rank has about `elements`."""
    wish = parallel.settings.schedule.overlap
    if torch.compiler.is_compiling():
        return False  # one graph serves all lengths, and the compiler places the waits
    return elements >= backends.least_overlapped_elements(like.device) if wish is None else wish


def _cat(pieces: Sequence[Tensor], dim: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


# Sequence parallelism: the TP ranks' pieces of a chunk travel while others are multiplied.


def regathering(
    parallel: ParallelContext, gather_and_project: Callable[..., T]
) -> Callable[..., T]:
    """Have backward gather the input again, if the schedule is not to keep it."""
    if parallel.settings.schedule.keep_gathered_input or parallel.tp_size == 1:
        return gather_and_project
    return partial(recompute, gather_and_project, keep_attention=False)


def gathered(x: Tensor, dim: int, layout: TokenLayout) -> Tensor:
    """Gather this rank's CP chunk for a product, in the dtype that autocast would give it."""
    return (
        x if layout.axes.tp.size == 1 else layout.gather_chunk(backends.autocast_inputs(x)[0], dim)
    )


def project_gathered(
    parallel: ParallelContext,
    project: Callable[[Tensor], Tensor],
    x: Tensor,
    dim: int,
    layout: TokenLayout,
    *,
    token_wise: bool,
) -> Tensor:
    """Return `project` of this rank's CP chunk, of which `x` is a piece."""
    elements = _per_token(x, dim) * layout.over_tp.total // layout.axes.tp.size
    keeps = parallel.settings.schedule.keep_gathered_input
    if token_wise and keeps and _overlaps(parallel, x, elements):
        return _Arriving(x, dim, layout).map(project)[0]
    return regathering(parallel, lambda x: project(gathered(x, dim, layout)))(x)


def project_scattered(
    parallel: ParallelContext,
    project: Callable[[Tensor], Tensor],
    chunk: Tensor,
    dim: int,
    cut: Partition,
    *,
    width: int,
    token_wise: bool,
) -> Tensor:
    """Return this rank's tokens of the sum over TP of `project(chunk)`, which is `width` wide."""
    elements = math.prod(chunk.shape[:-1]) * width // len(cut)
    if not (token_wise and _overlaps(parallel, chunk, elements)):
        return reduce_scatter(project(chunk), dim, parallel.groups.tp, cut)
    pieces = chunk.split(list(cut.sizes), dim)
    return _sum_own_last(parallel, lambda rank: project(pieces[rank]), dim, cut)


def _per_token(x: Tensor, dim: int) -> int:
    return math.prod([size for d, size in enumerate(x.shape) if d != dim % x.dim()])


class _Arriving:
    """A CP chunk whose other pieces are on their way to this TP rank."""

    def __init__(self, x: Tensor, dim: int, layout: TokenLayout) -> None:
        group, count = layout.axes.tp, _PARCELS_BETWEEN_TWO if layout.axes.tp.size == 2 else 1
        parcels = [Partition.balanced(size, count).sizes for size in layout.over_tp.sizes]
        (x,), self._dim = backends.autocast_inputs(x), dim
        self._pieces: dict[tuple[int, int], Pending] = {(group.rank, 0): lambda: x}
        for step in range(1, group.size):
            source = (group.rank - step) % group.size
            for i, parcel in enumerate(x.split(list(parcels[group.rank]), dim)):
                sizes = parcels[group.rank][i], parcels[source][i]
                exchange = shifting(dim, group, step, *sizes, "gather")
                self._pieces[source, i] = cache(exchange.start(parcel))

    def map(self, *functions: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Apply each token-wise function to the chunk, this rank's own piece first."""
        results = {place: [f(wait()) for f in functions] for place, wait in self._pieces.items()}
        in_order = (results[place] for place in sorted(results))
        return [_cat(pieces, self._dim) for pieces in zip(*in_order, strict=True)]


def _sum_own_last(
    parallel: ParallelContext, term: Callable[[int], Tensor], dim: int, cut: Partition
) -> Tensor:
    """Reduce-scatter, where `term(t)` computes what goes to TP rank t while earlier ones travel."""
    group, arriving = parallel.groups.tp, []
    for step in range(1, group.size):
        target = (group.rank + step) % group.size
        sizes = cut.sizes[target], cut.sizes[group.rank]
        arriving.append(shifting(dim, group, step, *sizes, "reduce_scatter").start(term(target)))
    terms = [term(group.rank), *(wait() for wait in arriving)]
    if len(terms) > 2:  # `sum` adds in float32, which matters from the third term on
        return torch.stack(terms).sum(0).to(terms[0].dtype)
    return reduce(torch.add, terms)


# Context parallelism: one group of heads travels while another is projected or attended.


def attend(plan: AttentionPlan, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return attention for this rank's chunk of the queries. All are [s/cp, b, h/tp, e]."""
    if plan.keys_are_whole and not _recomputes_groups(plan):
        return plan.attend_rows(plan.heads, plan.chunk, q, k, v)
    elements = plan.queries.total // len(plan.queries) * _per_token(q, 0)
    groups = _head_groups(plan, plan.heads.key_value.size, _overlaps(plan.parallel, q, elements))
    results = _pipeline(plan, groups, [_unchanged] * len(groups), _by_group(groups, q, k, v))
    return _cat([wait() for wait in results], 2)


def _recomputes_groups(plan: AttentionPlan) -> bool:
    return plan.parallel.settings.schedule.recompute_head_groups and torch.is_grad_enabled()


def _head_groups(plan: AttentionPlan, key_value_heads: int, overlap: bool) -> tuple[Heads, ...]:
    """Cut this rank's heads into groups, as many as suit a rank with `key_value_heads`."""
    recomputes = _recomputes_groups(plan)
    # Each kernel call with dropout draws a seed, and all ranks must draw equally often.
    if plan.kernel.dropout or not (recomputes or (overlap and plan.ulysses_size > 1)):
        return (plan.heads,)
    usual = _GROUPS_TO_RECOMPUTE if recomputes else _GROUPS_TO_OVERLAP
    wanted = plan.parallel.settings.schedule.head_groups or usual
    possible = max(math.ceil(key_value_heads / plan.ulysses_size), 1)
    return plan.heads.grouped(min(wanted, possible), plan.ulysses_size)


def _unchanged(q: Tensor, k: Tensor, v: Tensor) -> QKV:
    return q, k, v


def _by_group(groups: Sequence[Heads], q: Tensor, k: Tensor, v: Tensor) -> list[QKV]:
    if len(groups) == 1:
        return [(q, k, v)]
    query, key_value = [g.query.size for g in groups], [g.key_value.size for g in groups]
    return list(zip(q.split(query, 2), k.split(key_value, 2), v.split(key_value, 2), strict=True))


def _pipeline(
    plan: AttentionPlan,
    groups: Sequence[Heads],
    projections: Sequence[Callable[..., Iterable[Tensor]]],
    inputs: Sequence[Sequence[object]],
) -> list[Pending]:
    """Attend for each group g of heads to `projections[g](*inputs[g])`."""

    def send(g: int, *inputs: object) -> list[Pending]:
        return plan.send(groups[g], projections[g](*inputs))

    def attend(g: int, arriving: list[Pending]) -> Pending:
        return plan.attend_and_send_back(groups[g], *[wait() for wait in arriving])

    if not _recomputes_groups(plan):
        all_arriving = [send(g, *inputs[g]) for g in range(len(groups))]
        return [attend(g, all_arriving.pop(0)) for g in range(len(groups))]

    def start_to_end(g: int, *inputs: object) -> Tensor:
        return attend(g, send(g, *inputs))()

    outs = [
        recompute(start_to_end, g, *inputs[g], keep_attention=False) for g in range(len(groups))
    ]
    return [partial(lambda out: out, out) for out in outs]


# A whole attention layer, which lets its projections take part in both kinds of overlap.


def takes_whole_layer(plan: AttentionPlan, x: Tensor, queries: TokenLayout) -> bool:
    """Say whether `run_layer` has anything to gain over the layer's own three stages."""
    if _recomputes_groups(plan):
        return not torch.compiler.is_compiling()
    exchanges = plan.ulysses_size > 1 or queries.axes.tp.size > 1
    keeps = plan.parallel.settings.schedule.keep_gathered_input or queries.axes.tp.size == 1
    elements = queries.length // queries.axes.size * _per_token(x, 0)
    return exchanges and keeps and _overlaps(plan.parallel, x, elements)


def run_layer(
    plan: AttentionPlan,
    layer: Layer,
    x: Tensor,
    source: Tensor | None,
    queries: TokenLayout,
    keys: TokenLayout,
) -> Tensor:
    """Map this rank's tokens `x`, [s, b, d], to its tokens of the output, without the bias."""
    # All TP ranks make equally many groups, since each group may gather the input.
    groups = _head_groups(plan, math.ceil(layer.key_value_heads / plan.parallel.tp_size), True)
    parts, cut = layer.split(groups), queries.over_tp
    if _recomputes_groups(plan):
        outs = _attend_in_little_memory(plan, layer, groups, parts, x, source, queries, keys)
    else:
        inputs = _start_gathering(x, source, queries, keys)
        if plan.keys_are_whole and not plan.kernel.dropout:
            return _attend_by_receiver(plan, layer, *_project(layer, plan.heads, *inputs), cut)
        if layer.prepares_groups:
            projections = [
                partial(_project_in_turn, *pair) for pair in zip(parts, groups, strict=True)
            ]
            outs = _pipeline(plan, groups, projections, [inputs] * len(groups))
        else:
            qkv = _by_group(groups, *_project(layer, plan.heads, *inputs))
            outs = _pipeline(plan, groups, [_unchanged] * len(groups), qkv)
    return _project_out(plan.parallel, parts, outs, cut)


def _start_gathering(
    x: Tensor, source: Tensor | None, queries: TokenLayout, keys: TokenLayout
) -> tuple[_Arriving, _Arriving | None]:
    return _Arriving(x, 0, queries), None if source is None else _Arriving(source, 0, keys)


def _project(layer: Layer, heads: Heads, x: _Arriving, source: _Arriving | None) -> QKV:
    """Project each piece fully as it arrives, which hides most of the gather."""
    if source is None:
        q, k, v = x.map(layer.q, layer.k, layer.v)
    else:
        q, k, v = *x.map(layer.q), *source.map(layer.k, layer.v)
    return layer.prepared(heads, q, k, v)


def _project_in_turn(
    layer: Layer, heads: Heads, x: _Arriving, source: _Arriving | None
) -> Iterator[Tensor]:
    """Yield queries, keys and values one by one, so that each travels while the next is made."""
    yield layer.prepare(QUERY, heads, *x.map(layer.q))
    yield layer.prepare(KEY, heads, *(source or x).map(layer.k))
    yield layer.prepare(VALUE, heads, *(source or x).map(layer.v))


def _attend_by_receiver(
    plan: AttentionPlan, layer: Layer, q: Tensor, k: Tensor, v: Tensor, cut: Partition
) -> Tensor:
    """Attend for the other TP ranks' queries first, so that attention hides the reduce-scatter."""
    pieces = q.split(list(cut.sizes))

    def term(rank: int) -> Tensor:
        rows = cut.span(rank).shifted(plan.chunk.start)
        out = plan.attend_rows(plan.heads, rows, pieces[rank], k, v)
        return F.linear(out.flatten(2), layer.out)

    return _sum_own_last(plan.parallel, term, 0, cut)


def _attend_in_little_memory(
    plan: AttentionPlan,
    layer: Layer,
    groups: Sequence[Heads],
    parts: Sequence[Layer],
    x: Tensor,
    source: Tensor | None,
    queries: TokenLayout,
    keys: TokenLayout,
) -> list[Pending]:
    """Let one group's queries, keys and values exist at a time, in forward and in backward."""

    def project(part: Layer, heads: Heads, x: Tensor, source: Tensor | None) -> QKV:
        if not keeps:  # piece by piece, so that neither the chunk nor its gradient exists whole
            return _project(part, heads, *_start_gathering(x, source, queries, keys))
        source = x if source is None else source
        return part.prepared(heads, part.q(x), part.k(source), part.v(source))

    keeps = plan.parallel.settings.schedule.keep_gathered_input
    if keeps:
        x, source = gathered(x, 0, queries), None if source is None else gathered(source, 0, keys)
    if not layer.prepares_groups:
        qkv = regathering(plan.parallel, partial(project, layer, plan.heads))(x, source)
        return _pipeline(plan, groups, [_unchanged] * len(groups), _by_group(groups, *qkv))
    projections = [partial(project, *pair) for pair in zip(parts, groups, strict=True)]
    return _pipeline(plan, groups, projections, [(x, source)] * len(groups))


def _project_out(
    parallel: ParallelContext, parts: Sequence[Layer], outs: Sequence[Pending], cut: Partition
) -> Tensor:
    """Multiply each group's result as it arrives, and sum over the groups and the TP ranks."""

    @cache
    def pieces(g: int) -> Sequence[Tensor]:
        out = outs[g]().flatten(2)
        return out.split(list(cut.sizes)) if len(cut) > 1 else [out]

    def term(rank: int) -> Tensor:
        return sum_of_products((pieces(g)[rank], part.out) for g, part in enumerate(parts))

    if len(cut) == 1:
        return all_reduce(term(0), parallel.groups.tp)
    return _sum_own_last(parallel, term, 0, cut)
