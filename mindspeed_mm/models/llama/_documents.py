"""Tell from their positions where packed documents start."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends.host import host_values, note_reader
from mindspeed_mm.backends.tracing import has_values


def document_borders(
    position_ids: Tensor, axes: int, batch: int, has_mask: bool, padding: Tensor | None
) -> list[int] | None:
    """Return the borders of packed documents, counted through all rows, if there are any.

    Args:
        position_ids: [b, s], or for M-RoPE also [axes, b, s], or [1 + axes, b, s] with the text's
            positions first. b may be 1.
        has_mask: whether the caller gave a [b, s] mask, even one that hides nothing.
        padding: [b, s], True where that mask hides a token.
    """
    if has_values(position_ids) and has_values(padding):
        position_ids = _on_host(position_ids)
        padding = None if padding is None else _on_host(padding)
    if position_ids.dim() == 3 and len(position_ids) == axes:
        # An image's positions jump about, but only a document's first token has 0 on all axes.
        starts = (position_ids == 0).all(0).expand(batch, -1)[:, 1:]
    else:
        positions = (position_ids[0] if position_ids.dim() == 3 else position_ids).expand(batch, -1)
        # Whether positions count padding is the caller's choice, so under a mask they may skip.
        starts = _restarts(positions, padding) if has_mask else positions.diff() != 1
    if padding is not None:
        is_real = ~padding
        starts = starts & is_real[:, 1:] & (is_real.cumsum(1)[:, :-1] > 0)
    if torch.compiler.is_compiling():
        torch._assert_async(~starts.any(), "Packed documents: compile the layers one by one.")
    if not has_values(starts) or not starts.any():
        return None
    starts = F.pad(starts, (1, 0), value=True).flatten()
    return [*starts.nonzero()[:, 0].tolist(), len(starts)]


def _restarts(positions: Tensor, padding: Tensor | None) -> Tensor:
    """Return [b, s - 1]: whether a position is below that of the last real token, or 0 again."""
    before = positions
    if padding is not None:
        index = torch.arange(positions.shape[1], device=padding.device).expand_as(padding)
        before = positions.gather(1, index.masked_fill(padding, 0).cummax(1).values)
    after, before = positions[:, 1:], before[:, :-1]
    repeats = after == before if padding is None else (after == before) & ~padding[:, 1:]
    # Two zeros are a document of one token, unless the row gives one position to several tokens.
    counts_up = ~(repeats & (after != 0)).any(1, keepdim=True) & (after > 0).any(1, keepdim=True)
    return (after < before) | (repeats & counts_up)


def _on_host(x: Tensor) -> Tensor:
    """Wait for the device only if the host does not know the values of this forward pass."""
    note_reader(document_borders, x)
    known = None if x.is_floating_point() else host_values(x)
    return x.cpu() if known is None else torch.from_numpy(known)
