"""Projecting attention's result while the reduce-scatter of its first tokens is in flight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import ROLES, Core, Input, Output
from mindspeed_mm.parallel.exchanges.steps import concatenated
from mindspeed_mm.parallel.exchanges.transport import Pending

from ._core import gated, split_gate
from ._inputs import Projected


def project_out(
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
        _sum_over_groups(output, core, partial(features, stream), side)
        for stream, (output, side) in enumerate(zip(outputs, sides, strict=True))
    ]


def _sum_over_groups(
    output: Output, core: Core, features: Callable[[int], Tensor], side: Tensor | None
) -> Tensor:
    """Multiply each group's result as it arrives, and sum over the groups and the TP ranks."""
    groups = core.groups
    in_pieces = (len(groups) > 1 or side is not None) and not torch.compiler.is_compiling()
    if not (in_pieces and output.is_plain()):
        pieces = [features(group) for group in range(len(groups))]
        return output.project(concatenated(pieces if side is None else [*pieces, side], 2))
    if len(groups) > 2 and not core.recomputes:  # there the copy would raise the peak memory
        groups, features = _rest_and_last(groups, features)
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
            total = matmuls[index](by_step[index][step].flatten(0, 1), total)
        assert total is not None
        return total.unflatten(0, by_step[order[0]][step].shape[:2])

    return output.complete(steps.reduce_scatter(term))


def _rest_and_last(
    groups: Sequence[Heads], features: Callable[[int], Tensor]
) -> tuple[Sequence[Heads], Callable[[int], Tensor]]:
    """Only the last group is still in flight. One wide matmul is faster for the others."""
    last = len(groups) - 1

    def joined(index: int) -> Tensor:
        return features(last) if index else torch.cat([features(g) for g in range(last)], 2)

    return (Heads.joined(groups[:last]), groups[last]), joined


def hides_the_scatter(core: Core, output: Output, source: Input) -> bool:
    """Say whether attention can go by the steps of the reduce-scatter, and so overlap it."""
    if output.layout.axes.tp.size == 1 or source.part.has_side or not source.tokens:
        return False
    if torch.compiler.is_compiling() or not output.is_plain():
        return False
    steps = output.steps(source.tokens[0])
    return steps.overlaps and all(map(core.can_attend_rows, steps.rows))


def attend_by_step(core: Core, stream: Projected, output: Output) -> Tensor:
    q, k, v = (stream.heads(role, 0) for role in ROLES)
    steps, matmuls = output.steps(q.flatten(2)), output.matmuls(core.groups)
    queries = steps.split(q)

    def term(step: int) -> Tensor:
        query, *gate = split_gate(core, queries[step])
        out = core.attend_rows(steps.rows[step], query, k, v)
        return matmuls[0](gated(core, out, *gate).flatten(2))

    return output.complete(steps.reduce_scatter(term))
