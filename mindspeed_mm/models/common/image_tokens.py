"""Turn a vision tower's patches into tokens of a text. All tensors here are replicated."""

from __future__ import annotations

from einops import rearrange
from torch import Tensor

from mindspeed_mm.backends.tracing import has_values

__all__ = ["pixel_shuffle", "place_features"]


def pixel_shuffle(x: Tensor, factor: int, grid: tuple[int, ...]) -> Tensor:
    """Join each square of `factor` x `factor` patches into one token.

    Args:
        x: `[b, rows * columns, d]`, the full sequence of patches in row-major order.
        factor: the side of a square. It must divide `rows` and `columns`.
        grid: `(rows, columns)`.

    Returns:
        `[b, rows * columns / factor², factor² * d]`. A token holds its patches in row-major order.
    """
    rows, columns = grid
    if x.dim() != 3 or x.shape[1] != rows * columns:
        raise ValueError(
            f"{list(x.shape)} is no [batch, patches, width] of {rows} x {columns} patches. "
            "Gather a sharded sequence first."
        )
    if factor < 1 or rows % factor or columns % factor:
        raise ValueError(
            f"{rows} x {columns} patches do not divide into squares of {factor} x {factor}. "
            f"Resize the image to a multiple of {factor} patches each way."
        )
    sizes = {"h": rows // factor, "i": factor, "j": factor}
    return rearrange(x, "b (h i w j) d -> b (h w) (i j d)", **sizes)


def place_features(
    embeddings: Tensor, slots: Tensor, features: Tensor, what: str = "image"
) -> Tensor:
    """Write `features` over the placeholder tokens of a text, in row-major order.

    Args:
        embeddings: `[b, s, d]`, or packed as `[s, d]`. It is the full sequence.
        slots: `[b, s]` or `[s]`, True at a placeholder.
        features: `[n, d]`, with one row for each placeholder.
        what: the kind of the features, for error messages.

    Returns:
        A new tensor with the shape and dtype of `embeddings`.
    """
    if slots.shape != embeddings.shape[:-1] or features.shape[1:] != embeddings.shape[-1:]:
        raise ValueError(
            f"Embeddings {list(embeddings.shape)}, slots {list(slots.shape)} and {what} features "
            f"{list(features.shape)} must be [b, s, d], [b, s] and [n, d]."
        )
    if has_values(slots) and (count := int(slots.sum())) != len(features):
        raise ValueError(
            f"The text has {count} {what} tokens, but the {what}s give {len(features)} features. "
            f"Make both with one call of the processor, and do not truncate {what} tokens."
        )
    return embeddings.masked_scatter(slots[..., None], features.to(embeddings.dtype))
