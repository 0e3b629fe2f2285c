"""Find how the tokens of a `ParallelAttention` call are sharded.

A wrong call on one rank raises on all ranks, if they have to gather their lengths.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes, TokenLayout
from mindspeed_mm.parallel.mesh.topology import ALONE

from ._inputs import Call, Rotary, inspect_inputs, rotary_pair, swapped
from ._masks import has_rows, note_masks
from .argument_types import CumulativeLengths, KeyValueCache, Mask
from .call import (
    LocalTokens,
    Replicated,
    Stream,
    common_facts,
    inspect_heads,
    kernel_settings,
    layouts_of,
    table_facts,
)


def check_call(
    layer: Any,
    query: Tensor,
    key: Tensor | None,
    layout: str,
    rotary: Rotary,
    partition: Partition | None,
    key_partition: Partition | None,
    mask: Mask | None = None,
    cu_seqlens: CumulativeLengths | None = None,
    cache: KeyValueCache | None = None,
    *,
    method: str = "forward",
    replicated: Mapping[str, Any] | None = None,
    grid: Sequence[int] | None = None,
) -> Call:
    """Check a call on all ranks, and find the layouts of its queries and keys.

    Args:
        replicated: further inputs that must be the same on all ranks.
        grid: the frames, height and width that the caller states for the queries.
    """
    if cache is not None and (mask is not None or cu_seqlens is not None or layer.cp_size > 1):
        raise ValueError("A cache takes no mask, no cu_seqlens and no context parallelism.")
    if cache is not None and layer._has_sinks:
        raise ValueError("A cache has no sinks. Call a layer with learned_sinks without cache=.")
    if cache is not None and layer._replaces("core_attention_flash"):
        raise ValueError(
            "This layer's core_attention_flash is overridden, but a cache takes the place of "
            "the core. Call the layer without cache=, or move the change into "
            "function_before_core_attention or function_after_core_attention."
        )
    note_masks(layer, "forward", mask, cu_seqlens)
    axes = layer.token_axes
    if key is None:
        keys = Stream("key", axes, partition if key_partition is None else key_partition)
    else:
        keys = Stream("key", _key_axes(layer), key_partition)

    def inspect() -> list[LocalTokens]:
        held = inspect_inputs(layer, query, key, layout, rotary)
        return held if grid is None else [held[0]._replace(grid=grid), held[1]]

    def common(shared: Replicated) -> dict[str, Any]:
        batch, tables = swapped(query, layout).shape[1], rotary_pair(rotary)
        _add_mask_and_settings(shared, layer, mask)
        shared.everywhere.update(replicated or {})
        shared.add("query", query, axes)
        shared.add("key", key, keys.axes)
        facts = common_facts(query, batch, mask, cu_seqlens, layer._uses_dropout) | {
            "presence of a key": key is not None,
            "key's dtype": None if key is None else str(key.dtype),
            "input_layout": layout,
        }
        facts |= table_facts("query", tables[0], layer.rope, axes, shared)
        if tables[1] is tables[0]:
            return facts
        return facts | table_facts("key", tables[1], layer.rope, keys.axes, shared)

    streams = [Stream("query", axes, partition), keys]
    layouts = layouts_of(layer, method, streams, inspect, common if cache is None else None)
    if axes.tp.size > 1 and not torch.compiler.is_compiling():
        layer._last_partition = layouts[0].partition
    return Call(query, key, layout, rotary, *layouts)


def check_core_call(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | None,
    cu_seqlens: CumulativeLengths | None,
    partition: Partition | None,
    key_partition: Partition | None,
) -> list[TokenLayout]:
    """Check a call of `core_attention_flash`, and return the layouts of its queries and keys."""

    def inspect() -> list[LocalTokens]:
        held = inspect_heads(query, key, value)
        expected = layer.local_heads.query.size, layer.local_heads.key_value.size
        if (query.shape[2], key.shape[2]) != expected:
            raise ValueError(
                f"Query and key have {query.shape[2]} and {key.shape[2]} heads, but this rank "
                f"holds {expected}. Pass the results of function_before_core_attention."
            )
        return held

    def common(shared: Replicated) -> dict[str, Any]:
        _add_mask_and_settings(shared, layer, mask)
        return common_facts(query, query.shape[1], mask, cu_seqlens, layer._uses_dropout)

    note_masks(layer, "core", mask, cu_seqlens)
    query_axes, key_axes = (TokenAxes(a.cp, ALONE) for a in (layer.token_axes, _key_axes(layer)))
    return layouts_of(
        layer,
        "core_attention_flash",
        [Stream("query", query_axes, partition), Stream("key", key_axes, key_partition)],
        inspect,
        common,
    )


def recall_partition(layer: Any, chunk: Tensor) -> Partition:
    """Return the partition of the tokens whose CP chunks the ranks hold now."""
    chunks, last = layer.parallel.partition_of(chunk, 0, over="cp"), layer._last_partition
    tp = layer.parallel.tp_size
    return last if last is not None and last.merged(tp) == chunks else chunks.subdivided(tp)


def _add_mask_and_settings(shared: Replicated, layer: Any, mask: Mask | None) -> None:
    shared.everywhere.update(kernel_settings(layer))
    reads_own_rows = not layer.split_kv_in_forward and has_rows(mask)
    (shared.along_tp if reads_own_rows else shared.everywhere)["mask"] = mask


def _key_axes(layer: Any) -> TokenAxes:
    if layer.whole_key:
        return TokenAxes(ALONE, ALONE)
    axes = layer.token_axes
    return axes if layer.split_kv_in_forward else TokenAxes(ALONE, axes.tp)
