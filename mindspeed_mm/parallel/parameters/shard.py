"""The one description of a parameter that differs between tensor- or expert-parallel ranks.

Initialisation, loading, export, clipping and gradient reduction all read it. It lives on the
owning module, not on the tensor, so it survives `deepcopy`, `to_empty` and FSDP.

Internal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel.exchanges.collectives import all_gather, all_reduce
from mindspeed_mm.parallel.exchanges.linear_maps import identity, linear_map
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Partition, Span

Part = Partition | Sequence[Span]  # a span per rank; the spans of neighbours may overlap

# By the id of a parameter, what `Shard.used` returns for it inside `FixedUses.call`.
fixed_uses: ContextVar[dict[int, Tensor] | None] = ContextVar("uses", default=None)


class Run(NamedTuple):
    """Consecutive indices of a shard that the same ranks hold."""

    local: Span
    full: Span
    holders: tuple[int, ...]  # indices in the shard's group; the first one counts and saves them


@dataclass(frozen=True)
class Shard:
    """Rank t holds the spans `spans[t]` along `dim`, one per part of a fused weight, end to end."""

    dim: int
    length: int
    spans: tuple[tuple[Span, ...], ...]
    group: Group
    runs: tuple[Run, ...]  # this rank's spans, split where their holders change
    shared: tuple[Span, ...]  # every slice that several ranks hold, on any rank
    of_experts: bool = False  # whether `group` is the EP group, and not the TP group

    @classmethod
    def over_experts(cls, experts: Partition, group: Group) -> Shard:
        """Describe a weight that has an entry for each expert along dim 0."""
        return replace(cls.of(0, [experts], group), of_experts=True)

    @classmethod
    def of(cls, dim: int, parts: Sequence[Part], group: Group) -> Shard:
        """Describe a weight that stacks `parts` along `dim`. Each is sharded over `group`."""
        stacked, length = [], 0
        for part in parts:
            spans = part.spans if isinstance(part, Partition) else [Span(*span) for span in part]
            if len(spans) != group.size:
                raise ValueError(
                    f"{part} has {len(spans)} pieces, but tensor_model_parallel_size={group.size}. "
                    "Give one piece per tensor-parallel rank."
                )
            stacked.append([span.shifted(length) for span in spans])
            length += max(span.stop for span in spans)
        by_rank = tuple(zip(*stacked, strict=True))
        runs, shared, held = [], [], 0
        for full, holders in _holders(by_rank):
            if len(holders) > 1:
                shared.append(full)
            if group.rank in holders:
                runs.append(Run(Span(held, held + full.size), full, holders))
                held += full.size
        return cls(dim, length, by_rank, group, tuple(runs), tuple(shared))

    @property
    def kind(self) -> str:
        """What an error calls the ranks of `group`."""
        return "expert-parallel" if self.of_experts else "tensor-parallel"

    @property
    def local_spans(self) -> tuple[Span, ...]:
        return self.spans[self.group.rank]

    @property
    def local_length(self) -> int:
        return sum(span.size for span in self.local_spans)

    @property
    def owned_runs(self) -> tuple[Run, ...]:
        """The slices that this rank counts and saves. Over all ranks they cover each index once."""
        return tuple(run for run in self.runs if run.holders[0] == self.group.rank)

    def on_one_rank(self) -> Shard:
        """Describe the same weight, with the same parts, as one device holds it."""
        lengths = (
            max(span.stop for span in part) - min(span.start for span in part)
            for part in zip(*self.spans, strict=True)
        )
        return Shard.of(self.dim, [Partition((length,)) for length in lengths], Group())

    def full_shape(self, local_shape: Sequence[int]) -> torch.Size:
        return torch.Size(self.length if d == self.dim else n for d, n in enumerate(local_shape))

    def cut(self, full: Tensor, dim: int | None = None) -> Tensor:
        """Return a copy of this rank's shard of a full tensor."""
        dim = self.dim if dim is None else dim
        return torch.cat([span.of(full, dim) for span in self.local_spans], dim)

    def gather(self, local: Tensor, dim: int | None = None) -> Tensor:
        """Return the full tensor on every rank. A collective, with a gradient."""
        dim = self.dim if dim is None else dim
        sizes = Partition(tuple(sum(span.size for span in spans) for spans in self.spans))
        gathered = all_gather(local, dim, self.group, sizes)
        if len(self.local_spans) == 1 and not self.shared:
            return gathered
        spans = [span for spans in self.spans for span in spans]
        pieces = zip(spans, gathered.split([span.size for span in spans], dim), strict=True)
        in_order, done = [], 0
        for span, piece in sorted(pieces, key=lambda pair: pair[0]):
            in_order.append(Span(done, self.length).within(span).of(piece, dim))
            done = max(done, span.stop)
        return torch.cat(in_order, dim)

    def used(self, parameter: Tensor) -> Tensor:
        """Return `parameter` for use in a forward pass, so that it gets its true gradient.

        The objective is the mean of all ranks' losses, so a gradient is the sum over the copies
        divided by the number of ranks. This does the part of that which concerns `group`.
        """
        if self.group.size == 1 or not (parameter.requires_grad and torch.is_grad_enabled()):
            return parameter
        uses = fixed_uses.get() if self.shared and not torch.compiler.is_compiling() else None
        if uses is not None and id(parameter) in uses:
            return uses[id(parameter)]
        return linear_map(parameter, identity, self._true_gradient)

    def _true_gradient(self, grad: Tensor) -> Tensor:
        grad = grad / self.group.size
        return self._sum_shared_slices(grad) if self.shared else grad

    def _sum_shared_slices(self, grad: Tensor) -> Tensor:
        mine = {run.full: run.local.of(grad, self.dim) for run in self.runs}
        shapes = [
            [s.size if d == self.dim else n for d, n in enumerate(grad.shape)] for s in self.shared
        ]
        terms = [
            mine[span] if span in mine else grad.new_zeros(shape)
            for span, shape in zip(self.shared, shapes, strict=True)
        ]
        total = all_reduce(torch.cat(terms, self.dim), self.group)
        sums = dict(
            zip(self.shared, total.split([s.size for s in self.shared], self.dim), strict=True)
        )
        pieces = [sums.get(span, piece) for span, piece in mine.items()]
        return torch.cat(pieces, self.dim) if pieces else grad


def _holders(by_rank: Sequence[Sequence[Span]]) -> Iterator[tuple[Span, tuple[int, ...]]]:
    borders = sorted({0, *(i for spans in by_rank for span in spans for i in span)})
    for start, stop in pairwise(borders):
        holders = tuple(
            rank
            for rank, spans in enumerate(by_rank)
            if any(span.start <= start < span.stop for span in spans)
        )
        if not holders:
            raise ValueError(f"No rank holds indices {start} to {stop - 1}. Cover the whole axis.")
        yield Span(start, stop), holders


def shards_of(module: nn.Module) -> dict[str, Shard]:
    """Return the shards of `module`'s own parameters, by name."""
    return module.__dict__.get("_shards", {})


def named_shards(model: nn.Module) -> dict[str, Shard]:
    """Return the shards of all parameters below `model`, by their full names."""
    return {
        f"{prefix}.{name}" if prefix else name: shard
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, shard in shards_of(module).items()
    }


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, got {type(model).__name__}. Pass the model itself: "
            "only modules know which of their tensors are shards."
        )
