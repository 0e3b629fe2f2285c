"""Check a call of a `GatedDeltaNet`, so that a wrong one raises on all ranks."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.models.common.attention.argument_types import CumulativeLengths
from mindspeed_mm.models.common.attention.call import (
    LocalTokens,
    Replicated,
    Stream,
    common_facts,
    layouts_of,
)
from mindspeed_mm.models.common.attention.for_other_layers import (
    Call,
    check_layout,
    checked_bounds,
    note_masks,
    swapped,
)
from mindspeed_mm.parallel import Partition

from .states import RecurrentCache, RecurrentStates


def check_call(
    layer: Any,
    x: Tensor,
    layout: str,
    mask: Tensor | None,
    cu_seqlens: CumulativeLengths | None,
    cache: RecurrentCache | None,
    partition: Partition | None,
) -> Call:
    """Check what each rank can see alone, and find the layout of the tokens."""
    has_others = mask is not None or cu_seqlens is not None or layer.parallel.cp_size > 1
    if cache is not None and has_others:
        raise ValueError("A cache takes no mask, no cu_seqlens and no context parallelism.")
    _check_kind_of_mask(mask)
    note_masks(layer, "forward", mask, cu_seqlens)

    def inspect() -> list[LocalTokens]:
        check_layout(layout)
        if not isinstance(x, Tensor):
            raise TypeError(f"The input is a {type(x).__name__}. Pass one {layout!r} tensor.")
        if x.dim() != 3 or x.shape[2] != layer.dim:
            raise ValueError(
                f"The input has the shape {list(x.shape)}, but the layer takes {layout!r} "
                f"tensors with dim={layer.dim}."
            )
        return [LocalTokens(swapped(x, layout).shape[0])] * 2

    def common(shared: Replicated) -> dict[str, Any]:
        shared.everywhere["mask"] = mask
        shared.add("input", x, layer.token_axes)
        batch = swapped(x, layout).shape[1]
        return common_facts(x, batch, mask, cu_seqlens, False) | {"input_layout": layout}

    streams = [Stream("input", layer.token_axes, partition)] * 2  # as queries, and as keys
    layouts = layouts_of(layer, "forward", streams, inspect, common if cache is None else None)
    return Call(x, None, layout, None, *layouts)


def _check_kind_of_mask(mask: Any) -> None:
    if mask is None or (isinstance(mask, Tensor) and mask.dtype == torch.bool):
        return
    found = (
        f"has the dtype {mask.dtype}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
    )
    raise TypeError(
        f"The mask {found}, but a delta net has no scores to mask. Pass [b, s] booleans, True on "
        "padding (for transformers' attention_mask that is `attention_mask == 0`)."
    )


def without_padding(call: Call, mask: Tensor | None) -> Tensor:
    """Return this rank's tokens as [s, b, d], with zeros for the padding."""
    if mask is None:
        return call.x
    batch, length = call.x.shape[1], call.queries.length
    rows = mask[:, 0, 0] if mask.dim() == 4 and mask.shape[1:3] == (1, 1) else mask
    if rows.dim() != 2 or rows.shape[0] not in (1, batch) or rows.shape[1] != length:
        raise ValueError(
            f"The mask has the shape {list(mask.shape)}, but a delta net can only leave out "
            f"padding. Pass [{batch}, {length}] for the full sequence; a mask is never sharded. "
            "For packed documents, pass cu_seqlens."
        )
    return call.x.masked_fill(call.queries.span.of(rows, 1).T[..., None], 0)


def document_bounds(call: Call, cu_seqlens: CumulativeLengths | None) -> tuple[int, ...] | None:
    bounds = checked_bounds(cu_seqlens, call.queries.length, call.queries.length)
    return bounds if bounds is not None and len(bounds) > 2 else None


def states_in(cache: RecurrentCache, layer: Any, call: Call) -> RecurrentStates:
    if not hasattr(cache, "recurrent_states"):
        raise TypeError(
            f"The cache is a {type(cache).__name__}, which keeps no recurrent states. Generate "
            "with the inference engine, or give the cache a method recurrent_states(layer)."
        )
    states = cache.recurrent_states(layer)
    bounds, length, batch = states.bounds, call.queries.length, call.x.shape[1]
    rises = len(bounds) > 1 and all(start < stop for start, stop in pairwise(bounds))
    if batch != 1 or not rises or (bounds[0], bounds[-1]) != (0, length):
        raise ValueError(
            f"The cache has sequences with the borders {list(bounds)}, but the input has {length} "
            f"tokens in a batch of {batch}. Lay the sequences end to end in a batch of 1, with at "
            "least one token of each."
        )
    return states
