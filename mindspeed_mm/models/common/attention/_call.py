"""Checks on an attention call, made so that a wrong call on one rank raises on all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.tokens import TokenAxes, TokenLayout
from mindspeed_mm.random._seeds import generator_fingerprint

from ._masks import CumulativeLengths, describe_mask, host_lengths


class Stream(NamedTuple):
    """The queries or the keys of a call: how they are cut, and what the caller says of it."""

    name: str
    axes: TokenAxes
    partition: Partition | None


class Held(NamedTuple):
    """What this rank has of a stream. `form` must be alike along CP, but may differ along TP."""

    tokens: int
    rotary_rows: int | None = None
    form: str = ""


def locate(
    parallel: ParallelContext,
    streams: Sequence[Stream],
    inspect: Callable[[], Sequence[Held]],
    common: Callable[[], dict[str, Any]] | None,
) -> list[TokenLayout]:
    """Check a call, and return where the tokens of each stream are.

    The ranks talk only if none was given a partition, or one that is needed is missing.

    Args:
        inspect: checks this rank's arguments, and returns what it has of each stream.
        common: returns what must be the same on all ranks. None if that is not worth a message.
    """
    tp = parallel.tp_size
    needed = any(s.partition is None and s.axes.size > 1 for s in streams)
    unchecked = all(s.partition is None for s in streams) and parallel.groups.replica_host.size > 1
    if not (needed or (unchecked and common is not None)):
        return _place_all(streams, inspect(), tp)

    def report() -> tuple[Sequence[Held], dict[str, Any]]:
        mine = inspect()
        for stream, held in zip(streams, mine, strict=True):
            if stream.partition is not None:
                _place(stream, held, tp)
        return mine, {} if common is None else common()

    layouts = []
    for stream, ranks in zip(streams, zip(*parallel.survey(report), strict=True), strict=True):
        tokens, rotary_rows, forms = zip(*ranks, strict=True)
        parallel.require_same_along_cp([{stream.name: form} for form in forms])
        layout = stream.axes.observed(tokens, tp, stream.name)
        for rank, rows in enumerate(rotary_rows):
            _check_rotary(rows, layout, rank // tp % stream.axes.cp.size, stream.name)
        layouts.append(layout)
    return layouts


def _place_all(streams: Sequence[Stream], held: Sequence[Held], tp_size: int) -> list[TokenLayout]:
    (first, second), layout = streams, _place(streams[0], held[0], tp_size)
    # Comparing symbolic sizes would specialise a graph.
    same = not torch.compiler.is_compiling() and (first[1:], held[0]) == (second[1:], held[1])
    return [layout, layout if same else _place(second, held[1], tp_size)]


def _place(stream: Stream, held: Held, tp_size: int) -> TokenLayout:
    if stream.partition is None:
        layout = stream.axes.balanced(held.tokens)
    else:
        layout = stream.axes.place(stream.partition, tp_size)
        layout.check(held.tokens, stream.name)
    _check_rotary(held.rotary_rows, layout, stream.axes.cp.rank, stream.name)
    return layout


def _check_rotary(rows: int | None, layout: TokenLayout, cp_rank: int, name: str) -> None:
    if rows is not None and rows != layout.over_cp.sizes[cp_rank]:
        raise ValueError(
            f"rotary_pos_emb for the {name} covers {rows} positions on CP rank {cp_rank}, whose "
            f"chunk has {layout.over_cp.sizes[cp_rank]} of {layout.length} tokens. Put positions "
            "on dim 0, and cut them with parallel.split_sequence(table, 0, over='cp')."
        )


def common_facts(
    query: Tensor, batch: int, mask: Any, cu_seqlens: CumulativeLengths | None, random: bool
) -> dict[str, Any]:
    """Return what all ranks' calls must have in common."""
    return {
        "batch size": batch,
        "dtype": str(query.dtype),
        "mask": describe_mask(mask),
        "cu_seqlens": host_lengths(cu_seqlens),
        "random state (call set_random_seed with one seed on all ranks)": (
            generator_fingerprint() if random else None
        ),
    }


def check_kernel_options(dropout: float, fa_layout: str, window: int | None) -> None:
    if not 0 <= dropout < 1:
        raise ValueError(f"The attention dropout {dropout} must be at least 0 and below 1.")
    if fa_layout not in backends.KERNEL_LAYOUTS:
        raise ValueError(f"fa_layout={fa_layout!r} must be one of {backends.KERNEL_LAYOUTS}.")
    if window is not None and window < 1:
        raise ValueError(f"sliding_window={window} must be 1 or more, or None for no window.")


def inspect_heads(q: Tensor, k: Tensor, v: Tensor) -> list[Held]:
    """Check projected queries, keys and values."""
    if not (q.dim() == k.dim() == 4 and k.shape == v.shape and q.shape[1::2] == k.shape[1::2]):
        raise ValueError(
            f"Query {list(q.shape)}, key {list(k.shape)} and value {list(v.shape)} must be "
            "[tokens, batch, heads, head size], with one batch size and one head size."
        )
    return [Held(q.shape[0], form=_form(q)), Held(k.shape[0], form=_form(k, v))]


def _form(*tensors: Tensor) -> str:
    if torch.compiler.is_compiling():
        return ""  # compiled ranks do not talk
    dtypes = ", ".join(str(x.dtype) for x in tensors)
    return f"{tensors[0].shape[2]} heads of {tensors[0].shape[3]} in {dtypes}"
