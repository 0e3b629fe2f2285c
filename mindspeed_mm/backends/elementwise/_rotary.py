"""The rotation of rotary position embeddings."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends import npu
from mindspeed_mm.backends.reads import note_read

from ._forms import fuses_on_npu, rounded, takes_own_derivative


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Apply rotary position embeddings, which rotate pairs of features by the tables' angles.

    It computes in the wider of the dtypes. The result has the shape and the dtype of `x`.

    Args:
        x: `[s, b, h, e]`, with an even `e`.
        cos: `[s, b or 1, 1, e]`. The cosine of a pair's angle stands at both of its features.
        sin: The sines, laid out like `cos`.
        interleaved: Whether feature `2i` pairs with `2i + 1`. Otherwise `i` pairs with `i + e/2`.
    """
    width = x.shape[-1]
    if width % 2 or cos.shape[-1] != width or sin.shape[-1] != width:
        raise ValueError(
            f"Rotation needs an even head width and tables of that full width, but x is "
            f"{list(x.shape)}, cos is {list(cos.shape)} and sin is {list(sin.shape)}."
        )
    if torch.is_grad_enabled():
        note_read(cos, sin)
    if fuses_on_npu(x) and (fused := npu.rotate(x, cos, sin, interleaved)) is not None:
        return fused
    trains_table = cos.requires_grad or sin.requires_grad
    if x.requires_grad and not trains_table and takes_own_derivative():
        return _Rotation.apply(x, cos, sin, interleaved, 1)
    turned = torch.addcmul(x * cos, _quarter_turn(x, interleaved), sin)
    return turned if turned.dtype == x.dtype else turned.to(x.dtype)


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    half = x.shape[-1] // 2
    if interleaved:
        first, second = x.unflatten(-1, (half, 2)).unbind(-1)
        return torch.stack((-second, first), -1).flatten(-2)
    first, second = x.split_with_sizes((half, half), -1)
    return torch.cat((-second, first), -1)


class _Rotation(torch.autograd.Function):
    """The gradient is turned back by the same angles, and only one pass is in the wide dtype."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: int
    ) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.direction = interleaved, direction
        turned = _quarter_turn(x, interleaved)
        return rounded(x.dtype, torch.addcmul, x * cos, turned, sin, value=direction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        # The adjoint takes the partner's sine, which differs in a table with another pairing.
        half = sin.shape[-1] // 2
        if ctx.interleaved:
            sin = sin.unflatten(-1, (half, 2)).flip(-1).flatten(-2)
        else:
            sin = sin.roll(half, -1)
        turned = _Rotation.apply(grad, cos, sin, ctx.interleaved, -ctx.direction)
        return turned, None, None, None, None
