"""Gathering a stream's tokens while its input projections run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import set_checkpoint_early_stop

from mindspeed_mm.parallel import schedule
from mindspeed_mm.parallel.attention.heads import Heads
from mindspeed_mm.parallel.attention.parts import (
    KEY,
    QUERY,
    ROLES,
    SIDE,
    VALUE,
    Input,
    Matmuls,
    Projections,
)
from mindspeed_mm.parallel.exchanges.steps import Gathering, TokenWise
from mindspeed_mm.parallel.recomputation import recompute


class Projected:
    """A stream's queries, keys and values, by group of heads."""

    def __init__(self, groups: Sequence[Heads], full: Sequence[Tensor] = ()) -> None:
        self._groups = groups
        self._ready = {role: self._by_group(role, x) for role, x in enumerate(full)}

    def heads(self, role: int, group: int) -> Tensor:
        return self._ready[role][group]

    def side(self) -> Tensor | None:
        return self._ready[SIDE][0] if SIDE in self._ready else None

    def _by_group(self, role: int, x: Tensor) -> Sequence[Tensor]:
        return [x] if role == SIDE else _split(x, role, self._groups)


def _split(x: Tensor, role: int, groups: Sequence[Heads]) -> Sequence[Tensor]:
    sizes = [(heads.query if role == QUERY else heads.key_value).size for heads in groups]
    return x.split(sizes, 2) if len(sizes) > 1 else [x]


def _first_and_rest(groups: Sequence[Heads]) -> Sequence[Heads]:
    """Only the first group has to leave early. One wide matmul is faster for the others."""
    return groups if len(groups) <= 2 else (groups[0], Heads.joined(groups[1:]))


class _ProjectedOnDemand(Projected):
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
        self._rest: dict[int, list[Tensor]] = {}  # the later groups, which are asked for in order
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
            if group == 0:
                return self._part.prepare(role, self._groups[0], self._multiplied(role, 0))
            if group == 1:
                rest = self._groups[1:]
                x = self._part.prepare(role, Heads.joined(rest), self._multiplied(role, 1))
                self._rest[role] = list(_split(x, role, rest))
            return self._rest[role].pop(0)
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


def project_stream(source: Input, groups: Sequence[Heads]) -> Projected:
    part = source.part
    if not gathers_again(part):
        return _gather_and_project(part, groups, *source.tokens)

    def full(*tokens: Tensor) -> list[Tensor]:
        stream = _gather_and_project(part, (part.heads,), *tokens)
        return [stream.heads(role, 0) for role in range(len(ROLES) + part.has_side)]

    # Gathers of tokens without a gradient save nothing, so an early stop could skip their waits.
    with nullcontext() if torch.compiler.is_compiling() else set_checkpoint_early_stop(False):
        return Projected(groups, recompute(full, *source.tokens, keep_attention=False))


def gathers_again(part: Projections) -> bool:
    return schedule.regathers(part.parallel) and gathers(part)


def gathers(part: Projections) -> bool:
    return any(layout.axes.tp.size > 1 for layout in part.layouts)


def _gather_and_project(part: Projections, groups: Sequence[Heads], *tokens: Tensor) -> Projected:
    gatherings = start_gathering(part, tokens)
    in_flight = any(gathering.steps.overlaps for gathering in gatherings)
    matmuls = Matmuls(part.project, None)
    # Wherever a rank without hooks reads the weights before the waits, all must.
    by_group = len(groups) > 1 or schedule.recomputes_head_groups(part.parallel)
    if in_flight or (by_group and not torch.compiler.is_compiling()):
        matmuls = part.matmuls(_first_and_rest(groups), in_flight)
    if matmuls.pieces is None:
        return Projected(groups, matmuls.full(*full_chunks(gatherings)))
    return _ProjectedOnDemand(part, groups, gatherings, matmuls.pieces)


def start_gathering(
    part: Projections, tokens: Sequence[Tensor], in_steps: bool = False
) -> list[Gathering]:
    """The keys go first, since they are often few, and their projection then hides the queries."""
    pairs = list(zip(tokens, part.layouts, strict=True))[::-1]
    return [schedule.start_gathering(part.parallel, x, 0, at, in_steps) for x, at in pairs][::-1]


def full_chunks(gatherings: Sequence[Gathering]) -> list[Tensor]:
    return [gathering.whole() for gathering in gatherings[::-1]][::-1]
