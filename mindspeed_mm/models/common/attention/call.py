"""Checks on an attention call, made so that a wrong call on one rank raises on all. Internal."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from mindspeed_mm import backends
from mindspeed_mm.backends.derivatives import plain_operators_enabled
from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.calls import InputChecks, Method, own_code, replicated_inputs
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes, TokenLayout
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.mesh.topology import ALONE
from mindspeed_mm.parallel.reports import RANDOM_STATE
from mindspeed_mm.random.seeds import generator_fingerprint

from ._masks import describe_mask, host_lengths
from .argument_types import CumulativeLengths


class Stream(NamedTuple):
    """The queries or the keys of a call: their axes, and the partition that the caller passed."""

    name: str
    axes: TokenAxes
    partition: Partition | None


class LocalTokens(NamedTuple):
    """What this rank has of a stream. `form` must be alike along CP, but may differ along TP."""

    tokens: int
    rotary_rows: int | None = None
    form: str = ""
    grid: Sequence[int] | None = None  # the frames, height and width that the caller states


@dataclass
class Replicated:
    """The inputs of a call that must be replicated, by name. See `ReplicatedInputs`."""

    everywhere: dict[str, Any] = field(default_factory=dict)
    along_cp: dict[str, Any] = field(default_factory=dict)
    along_tp: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, value: Any, sharded_over: TokenAxes) -> None:
        """Add tokens, which are replicated along each axis that does not shard them."""
        if sharded_over.size == 1:
            self.everywhere[name] = value
        elif sharded_over.cp.size == 1 or sharded_over.tp.size == 1:
            (self.along_cp if sharded_over.cp.size == 1 else self.along_tp)[name] = value


def attention_checks(layer: ParallelLayer, keywords: Mapping[str, Any]) -> InputChecks:
    """A decoding step sends no message that it can do without."""
    silent = keywords.get("cache") is not None and layer.token_axes.size == 1
    return InputChecks.NEVER if silent else InputChecks.ALWAYS


def uncompiled_under_block_masks(method: Method) -> Method:
    """Leave a call with a `BlockMask` out of a compiled graph, since the host plans its blocks.

    The graph must not break in the middle of the route, between the start of a collective and its
    wait.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and any(
            isinstance(value, BlockMask) for value in (*args, *kwargs.values())
        ):
            return torch.compiler.disable(method)(*args, **kwargs)
        return method(*args, **kwargs)

    return cast(Method, own_code(call, method))


def layouts_of(
    layer: ParallelLayer,
    method: str,
    streams: Sequence[Stream],
    inspect: Callable[[], Sequence[LocalTokens]],
    common: Callable[[Replicated], dict[str, Any]] | None,
) -> list[TokenLayout]:
    """Check a call of a layer's `method`, and return the layout of each stream.

    The ranks gather their lengths only if no partition was given, or a needed one is missing.

    Args:
        inspect: checks this rank's arguments, and returns what it has of each stream.
        common: returns the facts that must be the same on all ranks, and notes the inputs that
            must. None if that is not worth a message.
    """
    parallel = layer.parallel
    needed = any(s.partition is None and s.axes.size > 1 for s in streams)
    unchecked = all(s.partition is None for s in streams) and parallel.groups.replica_host.size > 1
    if not (needed or (unchecked and common is not None)):
        return _layouts_of(streams, inspect(), parallel.tp_size)
    return gather_layouts(layer, method, streams, inspect, common)


def gather_layouts(
    layer: ParallelLayer,
    method: str,
    streams: Sequence[Stream],
    inspect: Callable[[], Sequence[LocalTokens]],
    common: Callable[[Replicated], dict[str, Any]] | None,
    checks: InputChecks = InputChecks.ALWAYS,
) -> list[TokenLayout]:
    """Do `layouts_of` by a message between the hosts, which breaks a compiled graph."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(gather_layouts)(
            layer, method, streams, inspect, common, checks
        )
    parallel, tp, shared = layer.parallel, layer.parallel.tp_size, Replicated()
    layouts: list[TokenLayout] = []

    def report() -> tuple[Sequence[LocalTokens], dict[str, Any]]:
        mine = inspect()
        for stream, held in zip(streams, mine, strict=True):
            if stream.partition is not None:
                _layout_of(stream, held, tp)
        return mine, {} if common is None else common(shared)

    def find_layouts(reports: Sequence[Any]) -> None:
        for stream, ranks in zip(streams, zip(*reports, strict=True), strict=True):
            by_rank = [LocalTokens(*held) for held in ranks]
            parallel.require_same_along_cp([{stream.name: held.form} for held in by_rank])
            layouts.append(
                stream.axes.layout_of_lengths([held.tokens for held in by_rank], tp, stream.name)
            )
            for rank, held in enumerate(by_rank):
                _check_fit(held, layouts[-1], rank // tp % stream.axes.cp.size, stream.name)

    replicated_inputs(layer, method).compare(
        parallel,
        shared.everywhere,
        report,
        along_cp=shared.along_cp,
        along_tp=shared.along_tp,
        only_when_due=checks is InputChecks.WHEN_DUE,
        check=find_layouts,
    )
    return layouts


def _layouts_of(
    streams: Sequence[Stream], held: Sequence[LocalTokens], tp_size: int
) -> list[TokenLayout]:
    (first, second), layout = streams, _layout_of(streams[0], held[0], tp_size)
    # Comparing symbolic sizes would specialise a graph.
    same = not torch.compiler.is_compiling() and (first[1:], held[0]) == (second[1:], held[1])
    return [layout, layout if same else _layout_of(second, held[1], tp_size)]


def _layout_of(stream: Stream, held: LocalTokens, tp_size: int) -> TokenLayout:
    if stream.partition is None:
        layout = stream.axes.balanced(held.tokens)
    else:
        layout = stream.axes.layout_of(stream.partition, tp_size)
        layout.check(held.tokens, stream.name)
    _check_fit(held, layout, stream.axes.cp.rank, stream.name)
    return layout


def _check_fit(held: LocalTokens, layout: TokenLayout, cp_rank: int, name: str) -> None:
    rows = held.rotary_rows
    if rows is not None and rows != layout.over_cp.sizes[cp_rank]:
        raise ValueError(
            f"rotary_pos_emb for the {name} covers {rows} positions on CP rank {cp_rank}, whose "
            f"chunk has {layout.over_cp.sizes[cp_rank]} of {layout.length} tokens. Put positions "
            "on dim 0, and shard them with parallel.split_sequence(table, 0, over='cp'). For "
            "tokens of several streams, use JoinedStreams.join_tables."
        )
    if held.grid is not None and math.prod(held.grid) not in (layout.length, *layout.over_cp.sizes):
        frames, height, width = held.grid
        raise ValueError(
            f"frames={frames} x height={height} x width={width} is neither the sequence's "
            f"{layout.length} tokens nor one of its chunks, {layout.over_cp.sizes}."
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
        "use of plain_operators()": plain_operators_enabled(),
        RANDOM_STATE: generator_fingerprint() if random else None,
    }


def kernel_settings(layer: Any) -> dict[str, Any]:
    """Return the layer's settings that decide which keys count, and by how much."""
    return {name: getattr(layer, name) for name in ("causal", "sliding_window", "softmax_scale")}


def table_facts(
    name: str, table: Any, rope: Any, axes: TokenAxes, shared: Replicated
) -> dict[str, Any]:
    """Return what the rotary tables of a stream have in common. Note where one is replicated."""
    same = isinstance(table, Tensor) and getattr(rope, "same_for_all_heads", False)
    if same:
        shared.add(f"rotary_pos_emb of the {name}", table, TokenAxes(axes.cp, ALONE))
    form = f"{['*', *table.shape[1:]]} {table.dtype}".replace("'", "") if same else "given"
    return {f"form of the {name}'s rotary tables": None if table is None else form}


def check_kernel_options(dropout: float, fa_layout: str, window: int | None) -> None:
    if not 0 <= dropout < 1:
        raise ValueError(f"The attention dropout {dropout} must be at least 0 and below 1.")
    if fa_layout not in backends.KERNEL_LAYOUTS:
        raise ValueError(f"fa_layout={fa_layout!r} must be one of {backends.KERNEL_LAYOUTS}.")
    if window is not None and window < 1:
        raise ValueError(f"sliding_window={window} must be 1 or more, or None for no window.")


def inspect_heads(q: Tensor, k: Tensor, v: Tensor) -> list[LocalTokens]:
    """Check projected queries, keys and values."""
    if not (q.dim() == k.dim() == 4 and k.shape == v.shape and q.shape[1::2] == k.shape[1::2]):
        raise ValueError(
            f"Query {list(q.shape)}, key {list(k.shape)} and value {list(v.shape)} must be "
            "[tokens, batch, heads, head size], with one batch size and one head size."
        )
    return [LocalTokens(q.shape[0], form=_form(q)), LocalTokens(k.shape[0], form=_form(k, v))]


def _form(*tensors: Tensor) -> str:
    if torch.compiler.is_compiling():
        return ""  # compiled ranks gather no reports
    dtypes = ", ".join(str(x.dtype) for x in tensors)
    return f"{tensors[0].shape[2]} heads of {tensors[0].shape[3]} in {dtypes}"
