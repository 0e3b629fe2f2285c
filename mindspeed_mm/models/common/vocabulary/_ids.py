"""Token ids as indices into a sharded vocabulary."""

from __future__ import annotations

import torch
from torch import Tensor

from mindspeed_mm.backends.devices import supports_async_assert
from mindspeed_mm.backends.tracing import has_values
from mindspeed_mm.parallel.partition import Span


def local_index(ids: Tensor, held: Span) -> tuple[Tensor, Tensor]:
    """Return each id's index among the `held` ones, and a mask of the others, whose index is 0."""
    foreign = (ids < held.start) | (ids >= held.stop)
    return (ids - held.start).masked_fill(foreign, 0), foreign


def check_ids(ids: Tensor, vocab_size: int, what: str, ignored: int | None = None) -> Tensor | None:
    """Raise for an id that no rank holds, which would quietly read as zeros.

    Compiled code on an NPU could raise only by waiting for the device. There this returns whether
    there is such an id, for `nan_if`.
    """
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"The {what} have the dtype {ids.dtype}, but must be int64 or int32.")
    outside = (ids < 0) | (ids >= vocab_size)
    if ignored is not None:
        outside &= ids != ignored
    if torch.compiler.is_compiling():
        if not supports_async_assert(ids.device):
            return outside.any()
        torch._assert_async(~outside.any(), f"The {what} lie outside the vocabulary.")
    elif has_values(ids) and outside.any():
        raise ValueError(
            f"The {what} include {int(ids[outside][0])}, but the vocabulary runs from 0 to "
            f"{vocab_size - 1}. Use the model's own tokenizer"
            + ("." if ignored is None else f", and {ignored} for a label that does not count.")
        )
    return None


def nan_if(invalid: Tensor | None, x: Tensor) -> Tensor:
    """Multiply, so that the gradients are NaN too."""
    return x if invalid is None else x * x.new_ones(()).masked_fill(invalid, torch.nan)
