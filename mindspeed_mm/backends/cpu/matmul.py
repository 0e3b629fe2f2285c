"""The matmul of a linear layer, in the form that is fastest for its number of rows.

With the few rows of a decoding step, a CPU spends its time reading the weight.

Internal.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends.torch_internals import unwrapped_operator, without_overrides

_SMALLEST_WEIGHT = 2**16
_MOST_ROWS = 128
# MKL's matmul first copies the weight into panels, which pays only for many rows. Its batched
# matmul of strips does not copy.
_NARROW_STRIP, _MOST_ROWS_FOR_NARROW = 16, 15


class _Pack(NamedTuple):
    multiply: Callable[[Tensor, Any], Tensor]
    weight: Any


_packs: ContextVar[dict[int, _Pack | None] | None] = ContextVar("packs", default=None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, in a faster form inside `FewRows.in_use`.

    That form is up to three times as fast on an x86 CPU. It applies to at most 128 rows, without
    autograd and outside compiled code.

    Args:
        x: `[..., in]`. The result is `[..., out]`.
        weight: `[out, in]`.
        bias: `[out]`, or None.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or (packs := _packs.get()) is None:
        return F.linear(x, weight, bias)
    width = x.shape[-1]
    if x.numel() > _MOST_ROWS * width or id(weight) not in packs:
        return F.linear(x, weight, bias)
    if (pack := packs[id(weight)]) is not None:
        # The search for overrides raises and catches an error for a packed weight, which is slow.
        with without_overrides():
            y = pack.multiply(x, pack.weight)
    elif x.numel():
        y = _in_strips(x.reshape(-1, width), weight).reshape(*x.shape[:-1], -1)
    else:
        return F.linear(x, weight, bias)
    return y if bias is None else y + bias


def _in_strips(x: Tensor, weight: Tensor) -> Tensor:
    features, width = weight.shape
    if len(x) <= _MOST_ROWS_FOR_NARROW:
        count = features // math.gcd(features, _NARROW_STRIP)
    else:
        count = math.gcd(features, torch.get_num_threads())
    strips = weight.view(count, -1, width).transpose(1, 2)
    return torch.bmm(x.expand(count, -1, -1), strips).transpose(0, 1)


class FewRows:
    """Weights that are prepared for the matmuls of decoding on a CPU, which have few rows.

    Build a new one whenever the weights change.

    Args:
        weights: The `[out, in]` matrices that `linear` will be given. Only contiguous float32 ones
            with at least 65,536 elements are prepared, and only on a CPU with MKL.
        pack: Whether a weight whose values fit into 16 bits gets a copy of half the size. That is
            so for weights from a bfloat16 file. The matmul still computes in float32.
    """

    def __init__(self, weights: Iterable[Tensor], *, pack: bool) -> None:
        self._weights = [weight for weight in weights if _suits_mkl(weight)]  # keeps the ids valid
        pack = pack and torch.backends.quantized.engine in ("x86", "fbgemm")
        self._packs = {id(weight): _packed(weight) if pack else None for weight in self._weights}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Let `linear` use the prepared weights inside a `with` block, unless autocast is on."""
        applies = self._packs and not torch.is_autocast_enabled("cpu")
        token = _packs.set(self._packs if applies else None)
        try:
            yield
        finally:
            _packs.reset(token)


def _suits_mkl(weight: Tensor) -> bool:
    return (
        torch.backends.mkl.is_available()
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= _SMALLEST_WEIGHT
        and weight.is_contiguous()
    )


def _packed(weight: Tensor) -> _Pack | None:
    """Return a float16 copy, unless that would move a row further than float32's rounding does."""
    if not hasattr(torch.ops.quantized, "linear_prepack_fp16"):
        return None
    for rows in weight.detach().split(256):
        if not ((rows - rows.half()).norm(dim=1) <= 2**-24 * rows.norm(dim=1)).all():
            return None
    multiply = unwrapped_operator(torch.ops.quantized.linear_dynamic_fp16)
    return _Pack(multiply, torch.ops.quantized.linear_prepack_fp16(weight.detach(), None))
