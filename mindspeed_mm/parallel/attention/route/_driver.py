"""The entry points of the route through attention."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from mindspeed_mm.parallel.attention.parts import (
    KEY,
    QUERY,
    VALUE,
    Core,
    Input,
    Output,
    Projections,
)
from mindspeed_mm.parallel.exchanges.steps import concatenated

from ._core import attend_at_once, attend_groups, send
from ._inputs import Projected, gathers, project_stream
from ._output import attend_by_step, hides_the_scatter, project_out
from ._recomputed import already_projected, attend_one_by_one, defer


def run(inputs: Sequence[Input], core: Core, outputs: Sequence[Output]) -> list[Tensor]:
    """Attend over the streams' tokens, laid end to end on each rank, and project each out."""
    if len(inputs) == 1 and _sends_nothing(inputs[0].part, core):
        # A decoding step would spend as long on the bookkeeping below as on its operators.
        out = attend_at_once(core, *inputs[0].part.project(*inputs[0].tokens))
        return [outputs[0].project(out.flatten(2))]
    if core.recomputes:
        groups, sides = zip(*[defer(each, core.groups) for each in inputs], strict=True)
        return project_out(outputs, core, attend_one_by_one(core, groups), sides)
    streams = [project_stream(each, core.groups) for each in inputs]
    if len(streams) == 1 and hides_the_scatter(core, outputs[0], inputs[0]):
        return [attend_by_step(core, streams[0], outputs[0])]
    arriving = send(core, streams)
    sides = tuple(stream.side() for stream in streams)
    streams.clear()  # what has been sent need not be kept
    return project_out(outputs, core, attend_groups(core, arriving), sides)


def project(source: Input) -> tuple[Tensor, Tensor, Tensor]:
    """The first stage alone: return queries, keys and values of all this rank's heads."""
    stream = project_stream(source, (source.part.heads,))
    return stream.heads(QUERY, 0), stream.heads(KEY, 0), stream.heads(VALUE, 0)


def attend(core: Core, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The second stage alone: map three of [s/cp, b, h/tp, e] to [s/cp, b, h/tp e]."""
    stream = Projected(core.groups, (q, k, v))
    if core.recomputes:
        results = attend_one_by_one(core, [already_projected(stream, core.groups)])
    else:
        results = attend_groups(core, send(core, [stream]))
    return concatenated([wait().flatten(2) for wait in results], 2)


def _sends_nothing(part: Projections, core: Core) -> bool:
    if core.recomputes or part.has_side or gathers(part):
        return False
    return len(core.groups) == 1 and core.exchanges(core.groups[0]) is None
