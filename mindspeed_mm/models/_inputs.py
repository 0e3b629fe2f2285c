"""Check a model's inputs, which are replicated on the ranks of a replica."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.host import keep_host_values
from mindspeed_mm.backends.tracing import has_values

Inputs = Mapping[str, tuple[Tensor | None, str]]


def check_shapes(inputs: Inputs) -> dict[str, int]:
    """Check each tensor against its pattern. Return the axes' sizes.

    In a pattern such as "b 3 h w | b s", a name stands for the same size in all inputs.
    """
    sizes: dict[str, int] = {}
    for name, (x, pattern) in inputs.items():
        if x is not None:
            sizes = _match(name, x, pattern, sizes)
    return sizes


def _match(name: str, x: Any, pattern: str, sizes: dict[str, int]) -> dict[str, int]:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor of the shape [{pattern}].")
    forms = [form.split() for form in pattern.split("|")]
    for axes in forms:
        bound = dict(sizes)
        if len(axes) == x.dim() and all(
            size == (int(axis) if axis.isdigit() else bound.setdefault(axis, size))
            for axis, size in zip(axes, x.shape, strict=True)
        ):
            return bound
    wanted = " or ".join(f"[{', '.join(axes)}]" for axes in forms)
    known = [f"{axis}={size}" for axis, size in sizes.items() if any(axis in f for f in forms)]
    others = f", with {', '.join(known)} as in the other inputs" if known else ""
    raise ValueError(
        f"{name} has the shape {list(x.shape)}, but must be {wanted}{others}. "
        "Pass whole tensors: the model splits them itself."
    )


def hidden_keys(attention_mask: Tensor | None) -> Tensor | None:
    """Turn a mask of transformers into one for our attention layers, or None if it hides nothing.

    It waits for the device once, so call it once for all layers.

    Args:
        attention_mask: [b, s] with 1 for a token and 0 for padding. Or 4-D: floats that are added
            to the scores, or False where a key is hidden.

    Returns:
        The same shape, with True where a key is hidden. Floats are returned as they are.
    """
    if attention_mask is None or (attention_mask.dim() == 4 and attention_mask.is_floating_point()):
        return attention_mask
    hidden = attention_mask == 0
    if not has_values(hidden):
        return hidden
    # One wait for the device here lets every layer use its kernel for no mask.
    if attention_mask.dim() == 2:  # causal layers also want to know where the padding is
        attention_mask = attention_mask.cpu()
        keep_host_values(hidden, attention_mask == 0)
    zeros, ones = attention_mask == 0, attention_mask == 1
    hides, strange = torch.stack([zeros.any(), (zeros == ones).any()]).tolist()
    if strange:
        raise ValueError(
            "attention_mask holds values other than 0 and 1. Pass 1 for a token and 0 for "
            "padding, or a 4-D float mask to add to the scores."
        )
    return hidden if hides else None
