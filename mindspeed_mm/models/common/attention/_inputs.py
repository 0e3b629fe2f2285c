"""The forms that the arguments of `ParallelAttention` may take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mindspeed_mm.parallel.tokens import TokenLayout

from ._call import Held

Rotary = Tensor | Sequence[Tensor | None] | None


class Call(NamedTuple):
    """The tensors of a checked call as they were passed, and where their tokens are."""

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
) -> list[Held]:
    """Check this rank's arguments to a `ParallelAttention`."""
    check_layout(layout)
    if key is not None and layer.is_qkv_concat:
        raise ValueError("A layer with is_qkv_concat takes no key. Build it without that flag.")
    if key is None and (layer.whole_key or not layer.split_kv_in_forward):
        raise ValueError(
            "A layer with whole_key=True or split_kv_in_forward=False needs a key, "
            "since its query is cut over the ranks."
        )
    if rotary is not None and layer.rope is None:
        raise ValueError("rotary_pos_emb was given, but the layer was built without a rope.")
    source = query if key is None else key
    for name, x, width in (("query", query, layer.query_dim), ("key", source, layer.key_dim)):
        if not isinstance(x, Tensor):
            raise TypeError(f"The {name} is a {type(x).__name__}. Pass one {layout!r} tensor.")
        if (x.dim() != 3 or x.shape[2] != width) and not (name == "key" and layer.is_qkv_concat):
            raise ValueError(
                f"The {name} has the shape {list(x.shape)}, but the layer takes {layout!r} "
                f"tensors with {name}_dim={width}."
            )
    query, source = swapped(query, layout), swapped(source, layout)
    if query.shape[1] != source.shape[1]:
        raise ValueError(
            f"The query has batch size {query.shape[1]} and the key {source.shape[1]}, read "
            f"as {layout!r}. Give both the same batch and layout."
        )
    rows = [table.shape[0] if isinstance(table, Tensor) else None for table in rotary_pair(rotary)]
    return [Held(query.shape[0], rows[0]), Held(source.shape[0], rows[1])]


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
