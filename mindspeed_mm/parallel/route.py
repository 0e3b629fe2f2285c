"""The one route through attention: project, attend, project out.

This is where the parts' collectives are started and waited for. Their order follows from shapes,
settings and the layer's structure alone. A rank whose modules have hooks calls them on whole
tensors, so it multiplies at other times, but starts and waits exactly as the others do:

1. For each stream: start the steps of the all-gather, wait for each, and reduce for the QK norm.
2. For each group of heads: start the all-to-alls of its queries, keys and values.
3. For each group: wait for those, attend, and start the all-to-all back. Then wait for these.
4. For each stream: start the steps of the reduce-scatter, and wait for each.

Without overlap there is one step and one group. Matmuls are put off until a collective needs their
result, so that each runs while the collective before it is in flight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import schedule
from .agreement import true_on_all
from .heads import Heads
from .parts import KEY, QUERY, SIDE, VALUE, Core, Matmuls, Output, Projections
from .recompute import recompute
from .steps import Gathering, TokenWise, concatenated
from .transport import Pending

_ROLES = (QUERY, KEY, VALUE)


def run(inputs: Sequence[Projections], core: Core, outputs: Sequence[Output]) -> list[Tensor]:
    """Attend over the streams' tokens, laid end to end on each rank, and project each out."""
    if len(inputs) == 1 and _sends_nothing(inputs[0], core):
        # A decoding step would spend as long on the bookkeeping below as on its operators.
        out = core.attend(core.groups[0], *inputs[0].project(*inputs[0].tokens))
        return [outputs[0].project(out.flatten(2))]
    if core.recomputes:
        groups, sides = zip(*[_deferred(part, core.groups) for part in inputs], strict=True)
        return _project_out(outputs, core, _attend_one_by_one(core, groups), sides)
    streams = [_project(part, core.groups) for part in inputs]
    if len(streams) == 1 and _hides_the_scatter(core, outputs[0], inputs[0]):
        return [_attend_by_step(core, streams[0], outputs[0])]
    arriving = _send(core, streams)
    sides = tuple(stream.side() for stream in streams)
    streams.clear()  # what has been sent need not be kept
    return _project_out(outputs, core, _attend(core, arriving), sides)


def project(part: Projections) -> tuple[Tensor, Tensor, Tensor]:
    """The first stage alone: return queries, keys and values of all this rank's heads."""
    stream = _project(part, (part.heads,))
    return stream.heads(QUERY, 0), stream.heads(KEY, 0), stream.heads(VALUE, 0)


def attend(core: Core, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The second stage alone: map three of [s/cp, b, h/tp, e] to [s/cp, b, h/tp e]."""
    stream = _Projected(core.groups, (q, k, v))
    if core.recomputes:
        results = _attend_one_by_one(core, [_already_projected(stream, core.groups)])
    else:
        results = _attend(core, _send(core, [stream]))
    return concatenated([wait().flatten(2) for wait in results], 2)


def _sends_nothing(part: Projections, core: Core) -> bool:
    if core.recomputes or part.has_side or _gathers(part):
        return False
    return len(core.groups) == 1 and core.exchanges(core.groups[0]) is None


# Projecting


class _Projected:
    """A stream's queries, keys and values, by group of heads."""

    def __init__(self, groups: Sequence[Heads], whole: Sequence[Tensor] = ()) -> None:
        self._groups = groups
        self._ready = {role: self._by_group(role, x) for role, x in enumerate(whole)}

    def heads(self, role: int, group: int) -> Tensor:
        return self._ready[role][group]

    def side(self) -> Tensor | None:
        return self._ready[SIDE][0] if SIDE in self._ready else None

    def _by_group(self, role: int, x: Tensor) -> Sequence[Tensor]:
        if len(self._groups) == 1 or role == SIDE:
            return [x]
        return x.split([(g.query if role == QUERY else g.key_value).size for g in self._groups], 2)


class _ProjectedOnDemand(_Projected):
    """Multiplies what has arrived while it waits for the rest, and the last step when asked."""

    def __init__(
        self,
        part: Projections,
        groups: Sequence[Heads],
        gatherings: Sequence[Gathering],
        matmuls: Sequence[Sequence[TokenWise]],
    ) -> None:
        super().__init__(groups)
        self._part, self._early = part, dict[int, Tensor]()
        queries, keys = gatherings[0], gatherings[-1]
        self._readers = [
            [(keys if role in (KEY, VALUE) else queries).reader(matmul) for matmul in pieces]
            for role, pieces in enumerate(matmuls)
        ]
        keys.wait()
        if queries is not keys:
            self._multiply_early(KEY)
            queries.wait()
        if part.reduces():
            self._prepare_all(KEY, meanwhile=partial(self._multiply_early, QUERY))
            self._prepare_all(QUERY, meanwhile=partial(self._multiply_early, VALUE))

    def heads(self, role: int, group: int) -> Tensor:
        if len(self._readers[role]) > 1:
            return self._part.prepare(role, self._groups[group], self._multiplied(role, group))
        if role not in self._ready:
            self._prepare_all(role)
        return self._ready[role][group]

    def side(self) -> Tensor | None:
        return self.heads(SIDE, 0) if self._part.has_side else None

    def _multiply_early(self, role: int) -> None:
        self._early[role] = self._readers[role][0]()

    def _multiplied(self, role: int, group: int) -> Tensor:
        early = group == 0 and role in self._early
        return self._early.pop(role) if early else self._readers[role][group]()

    def _prepare_all(self, role: int, meanwhile: Callable[[], None] | None = None) -> None:
        heads = self._part.prepare(role, self._part.heads, self._multiplied(role, 0), meanwhile)
        self._ready[role] = self._by_group(role, heads)


def _project(part: Projections, groups: Sequence[Heads]) -> _Projected:
    if not _regathers(part):
        return _gather_and_project(part, groups, *part.tokens)

    def whole(*tokens: Tensor) -> list[Tensor]:
        stream = _gather_and_project(part, (part.heads,), *tokens)
        return [stream.heads(role, 0) for role in range(len(_ROLES) + part.has_side)]

    return _Projected(groups, recompute(whole, *part.tokens, keep_attention=False))


def _regathers(part: Projections) -> bool:
    return schedule.regathers(part.parallel) and _gathers(part)


def _gathers(part: Projections) -> bool:
    return any(layout.axes.tp.size > 1 for layout in part.layouts)


def _gather_and_project(part: Projections, groups: Sequence[Heads], *tokens: Tensor) -> _Projected:
    gatherings = _start_gathering(part, tokens)
    in_flight = any(gathering.steps.overlaps for gathering in gatherings)
    matmuls = Matmuls(part.project, None)
    if in_flight or (len(groups) > 1 and not torch.compiler.is_compiling()):
        matmuls = part.matmuls(groups, in_flight)
    if matmuls.pieces is None:
        return _Projected(groups, matmuls.whole(*_whole(gatherings)))
    return _ProjectedOnDemand(part, groups, gatherings, matmuls.pieces)


def _start_gathering(part: Projections, tokens: Sequence[Tensor]) -> list[Gathering]:
    """The keys go first, since they are often few, and their projection then hides the queries."""
    pairs = list(zip(tokens, part.layouts, strict=True))
    return [schedule.start_gathering(part.parallel, x, 0, at) for x, at in pairs[::-1]][::-1]


def _whole(gatherings: Sequence[Gathering]) -> list[Tensor]:
    return [gathering.whole() for gathering in gatherings[::-1]][::-1]


# Attending


def _send(core: Core, streams: Sequence[_Projected]) -> list[list[Pending]]:
    return [
        [
            _start(core, heads, role, [stream.heads(role, group) for stream in streams])
            for role in _ROLES
        ]
        for group, heads in enumerate(core.groups)
    ]


def _start(core: Core, heads: Heads, role: int, by_stream: Sequence[Tensor]) -> Pending:
    x, exchanges = concatenated(by_stream, 0), core.exchanges(heads)
    return (lambda: x) if exchanges is None else exchanges[role != QUERY].start(x)


def _send_back(core: Core, heads: Heads, out: Tensor) -> Pending:
    exchanges = core.exchanges(heads)
    return (lambda: out) if exchanges is None else exchanges[0].adjoint().start(out)


def _attend(core: Core, arriving: list[list[Pending]]) -> list[Pending]:
    return [
        _send_back(core, heads, core.attend(heads, *[wait() for wait in arriving.pop(0)]))
        for heads in core.groups
    ]


# Attending with `recompute_head_groups`


class _Deferred(NamedTuple):
    """A group's queries, keys and values as a function of what its checkpoint keeps."""

    project: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Tensor]


def _already_projected(stream: _Projected, groups: Sequence[Heads]) -> list[_Deferred]:
    return [
        _Deferred(lambda *qkv: qkv, [stream.heads(role, group) for role in _ROLES])
        for group in range(len(groups))
    ]


def _deferred(part: Projections, groups: Sequence[Heads]) -> tuple[list[_Deferred], Tensor | None]:
    """Leave each group's projection to its checkpoint, where it can be. Also return the side."""
    regathers = _regathers(part)
    by_group = not torch.compiler.is_compiling() and part.goes_by_group()
    if regathers and not torch.compiler.is_compiling():
        # The one case in which a hook changes what is sent: a gather for each group, or just one.
        (by_group,) = true_on_all(
            part.parallel.groups.replica_host, [by_group and not part.has_side]
        )

    def project_group(heads: Heads, matmuls: Sequence[TokenWise], *tokens: Tensor) -> list[Tensor]:
        if not regathers:
            inputs = tokens[0], tokens[-1], tokens[-1]
            return [part.prepare(role, heads, matmuls[role](inputs[role])) for role in _ROLES]
        gatherings = _start_gathering(part, tokens)
        readers = [gatherings[-(role != QUERY)].reader(matmuls[role]) for role in _ROLES]
        for gathering in gatherings[::-1]:
            gathering.wait()
        return [part.prepare(role, heads, readers[role]()) for role in _ROLES]

    if not by_group:
        stream = _project(part, groups)
        return _already_projected(stream, groups), stream.side()
    gatherings = [] if regathers else _start_gathering(part, part.tokens)
    pieces = part.matmuls(groups, False).pieces
    assert pieces is not None
    inputs = part.tokens if regathers else _whole(gatherings)
    deferred = [
        _Deferred(partial(project_group, heads, [pieces[role][group] for role in _ROLES]), inputs)
        for group, heads in enumerate(groups)
    ]
    side = part.prepare(SIDE, part.heads, pieces[SIDE][0](inputs[0])) if part.has_side else None
    return deferred, side


def _attend_one_by_one(core: Core, streams: Sequence[Sequence[_Deferred]]) -> list[Pending]:
    """Let one group's queries, keys and values exist at a time, in forward and in backward."""

    def attend_group(
        heads: Heads, calls: Sequence[tuple[Callable, int]], *inputs: Tensor
    ) -> Tensor:
        projected, start = [], 0
        for project, count in calls:
            projected.append(project(*inputs[start : start + count]))
            start += count
        arriving = [_start(core, heads, role, [qkv[role] for qkv in projected]) for role in _ROLES]
        projected.clear()
        return core.attend(heads, *[wait() for wait in arriving])

    results = []
    for heads, *deferred in zip(core.groups, *streams, strict=True):
        # Only tensors among its arguments are saved in a way that an outer checkpoint can drop.
        calls = [(each.project, len(each.inputs)) for each in deferred]
        inputs = [x for each in deferred for x in each.inputs]
        out = recompute(attend_group, heads, calls, *inputs, keep_attention=False)
        results.append(_send_back(core, heads, out))
    return results


# Projecting out


def _project_out(
    outputs: Sequence[Output], core: Core, results: list[Pending], sides: Sequence[Tensor | None]
) -> list[Tensor]:
    chunks = [output.layout.chunk.size for output in outputs] if len(outputs) > 1 else []
    arrived: list[Sequence[Tensor]] = []

    def features(stream: int, group: int) -> Tensor:
        if group == len(arrived):
            out = results.pop(0)().flatten(2)
            arrived.append(out.split(chunks) if chunks else [out])
        return arrived[group][stream]

    return [
        _sum_over_groups(output, core.groups, partial(features, stream), side)
        for stream, (output, side) in enumerate(zip(outputs, sides, strict=True))
    ]


def _sum_over_groups(
    output: Output, groups: Sequence[Heads], features: Callable[[int], Tensor], side: Tensor | None
) -> Tensor:
    """Multiply each group's result as it arrives, and sum over the groups and the TP ranks."""
    in_pieces = (len(groups) > 1 or side is not None) and not torch.compiler.is_compiling()
    if not (in_pieces and output.is_plain()):
        pieces = [features(group) for group in range(len(groups))]
        return output.project(concatenated(pieces if side is None else [*pieces, side], 2))
    matmuls = output.matmuls(groups)
    # The side is here already, so it comes first.
    order = [*([] if side is None else [len(groups)]), *range(len(groups))]
    first = features(0) if side is None else side
    steps = output.steps(first)
    by_step = {order[0]: steps.split(first.movedim(0, steps.dim))}

    def term(step: int) -> Tensor:
        total = None
        for index in order:
            if index not in by_step:
                by_step[index] = steps.split(features(index).movedim(0, steps.dim))
            total = matmuls[index](by_step[index][step], total)
        assert total is not None
        return total

    return output.complete(steps.reduce_scatter(term))


def _hides_the_scatter(core: Core, output: Output, part: Projections) -> bool:
    """Say whether attention can go by the steps of the reduce-scatter, and so overlap it."""
    if output.layout.axes.tp.size == 1 or part.has_side or not part.tokens:
        return False
    if torch.compiler.is_compiling() or not output.is_plain():
        return False
    steps = output.steps(part.tokens[0])
    return steps.overlaps and all(map(core.can_attend_rows, steps.rows))


def _attend_by_step(core: Core, stream: _Projected, output: Output) -> Tensor:
    q, k, v = (stream.heads(role, 0) for role in _ROLES)
    steps, matmuls = output.steps(q.flatten(2)), output.matmuls(core.groups)
    queries = steps.split(q)

    def term(step: int) -> Tensor:
        return matmuls[0](core.attend_rows(steps.rows[step], queries[step], k, v).flatten(2))

    return output.complete(steps.reduce_scatter(term))
