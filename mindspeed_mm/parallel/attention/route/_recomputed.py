"""Attending with `recompute_head_groups`, where each group has a checkpoint of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import QUERY, ROLES, SIDE, Core, Input
from mindspeed_mm.parallel.exchanges.steps import TokenWise
from mindspeed_mm.parallel.exchanges.transport import Pending
from mindspeed_mm.parallel.mesh.agreement import true_on_all
from mindspeed_mm.parallel.recomputation import recompute

from ._core import attend_group, send_back, send_group
from ._inputs import Projected, full_chunks, gathers_again, project_stream, start_gathering


class _Deferred(NamedTuple):
    """A group's queries, keys and values as a function of what its checkpoint keeps."""

    project: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Tensor]


def already_projected(stream: Projected, groups: Sequence[Heads]) -> list[_Deferred]:
    return [
        _Deferred(lambda *qkv: qkv, [stream.heads(role, group) for role in ROLES])
        for group in range(len(groups))
    ]


def defer(source: Input, groups: Sequence[Heads]) -> tuple[list[_Deferred], Tensor | None]:
    """Leave each group's projection to its checkpoint, where it can be. Also return the side."""
    part = source.part
    regathers = gathers_again(part)
    by_group = not torch.compiler.is_compiling() and part.goes_by_group()
    if regathers and not torch.compiler.is_compiling():
        # The one case in which a hook changes what is sent: a gather for each group, or just one.
        by_group = true_on_all(part.parallel.groups.replica_host, by_group and not part.has_side)

    def project_group(heads: Heads, matmuls: Sequence[TokenWise], *tokens: Tensor) -> list[Tensor]:
        if not regathers:
            inputs = tokens[0], tokens[-1], tokens[-1]
            return [part.prepare(role, heads, matmuls[role](inputs[role])) for role in ROLES]
        # In steps, so that neither the chunk nor its gradient exists in full.
        gatherings = start_gathering(part, tokens, in_steps=True)
        readers = [gatherings[0 if role == QUERY else -1].reader(matmuls[role]) for role in ROLES]
        for gathering in gatherings[::-1]:
            gathering.wait()
        return [part.prepare(role, heads, readers[role]()) for role in ROLES]

    if not by_group:
        stream = project_stream(source, groups)
        return already_projected(stream, groups), stream.side()
    gatherings = [] if regathers else start_gathering(part, source.tokens)
    pieces = part.matmuls(groups, False).pieces
    assert pieces is not None
    inputs = source.tokens if regathers else full_chunks(gatherings)
    deferred = [
        _Deferred(partial(project_group, heads, [pieces[role][group] for role in ROLES]), inputs)
        for group, heads in enumerate(groups)
    ]
    side = part.prepare(SIDE, part.heads, pieces[SIDE][0](inputs[0])) if part.has_side else None
    return deferred, side


def attend_one_by_one(core: Core, streams: Sequence[Sequence[_Deferred]]) -> list[Pending]:
    """Let one group's queries, keys and values exist at a time, in forward and in backward."""

    def project_and_attend(
        heads: Heads, calls: Sequence[tuple[Callable, int]], *inputs: Tensor
    ) -> list[Tensor]:
        projected, first = [], 0
        for project, count in calls:
            projected.append(project(*inputs[first : first + count]))
            first += count
        arriving = send_group(core, heads, lambda role: [qkv[role] for qkv in projected])
        projected.clear()
        return attend_group(core, heads, arriving)

    results = []
    for heads, *deferred in zip(core.groups, *streams, strict=True):
        # Only tensors among its arguments are saved in a way that an outer checkpoint can drop.
        calls = [(each.project, len(each.inputs)) for each in deferred]
        inputs = [x for each in deferred for x in each.inputs]
        attended = recompute(project_and_attend, heads, calls, *inputs, keep_attention=False)
        results.append(send_back(core, heads, *attended))
    return results
