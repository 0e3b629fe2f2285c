"""The forms that the arguments of `ParallelAttention` may take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mindspeed_mm.parallel.exchanges.tokens import TokenLayout

from .call import LocalTokens

Rotary = Tensor | Sequence[Tensor | None] | None


@dataclass
class Call:
    """The tensors of a checked call as they were passed, and the layouts of their tokens."""

    query: Tensor
    key: Tensor | None
    layout: str
    rotary: Rotary
    queries: TokenLayout
    keys: TokenLayout

    @property
    def x(self) -> Tensor:
        """The query as [s, b, d]."""
        return swapped(self.query, self.layout)


def inspect_inputs(
    layer: Any, query: Tensor, key: Tensor | None, layout: str, rotary: Rotary
) -> list[LocalTokens]:
    """Check this rank's arguments to a `ParallelAttention`."""
    check_layout(layout)
    if key is not None and layer.is_qkv_concat:
        raise ValueError("A layer with is_qkv_concat takes no key. Build it without that flag.")
    if key is None and (layer.whole_key or not layer.split_kv_in_forward):
        raise ValueError(
            "A layer with whole_key=True or split_kv_in_forward=False needs a key, "
            "since its query is sharded over the ranks."
        )
    if rotary is not None and layer.rope is None:
        raise ValueError("rotary_pos_emb was given, but the layer was built without a rope.")
    _check_tokens("query", query, layer.query_dim, layout)
    if key is not None or (layer.key_dim != layer.query_dim and not layer.is_qkv_concat):
        _check_tokens("key", query if key is None else key, layer.key_dim, layout)
    (length, batch, _), (query_table, key_table) = swapped(query, layout).shape, rotary_pair(rotary)
    queries = LocalTokens(length, _rows(query_table))
    if key is None:
        return [queries, LocalTokens(length, _rows(key_table))]
    key_length, key_batch, _ = swapped(key, layout).shape
    if batch != key_batch:
        raise ValueError(
            f"The query has batch size {batch} and the key {key_batch}, read "
            f"as {layout!r}. Give both the same batch and layout."
        )
    return [queries, LocalTokens(key_length, _rows(key_table))]


def _check_tokens(name: str, x: Any, width: int, layout: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"The {name} is a {type(x).__name__}. Pass one {layout!r} tensor.")
    if x.dim() != 3 or x.shape[2] != width:
        raise ValueError(
            f"The {name} has the shape {list(x.shape)}, but the layer takes {layout!r} "
            f"tensors with {name}_dim={width}."
        )


def _rows(table: Any) -> int | None:
    return table.shape[0] if isinstance(table, Tensor) else None


def rotary_pair(rotary: Rotary) -> tuple[Tensor | None, Tensor | None]:
    if rotary is None or isinstance(rotary, Tensor):
        return rotary, rotary
    if len(rotary) != 2:
        raise ValueError(f"rotary_pos_emb has {len(rotary)} tables. Pass one, or (query, key).")
    return rotary[0], rotary[1]


def check_layout(layout: str) -> None:
    if layout not in ("sbh", "bsh"):
        raise ValueError(f"The layout {layout!r} must be 'sbh' or 'bsh'.")


def swapped(x: Tensor, layout: str) -> Tensor:
    """Convert between `layout` and [s, b, d], either way."""
    return x.transpose(0, 1) if layout == "bsh" else x
