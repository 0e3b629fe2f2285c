"""The entry points of fused attention over dense tensors."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ._autocast import autocast_inputs
from ._block_tiles import plan_blocks
from ._dispatch import choose_kernel, fused_kernel
from ._quadratic import QUADRATIC
from ._tiling import Strip, only_tile, plan_strips, tiled_backward, tiled_forward
from .block_sparse.pattern import BlockPattern
from .derivatives import final_gradients, may_fuse
from .generators import forked_generator
from .kernel import KERNEL_LAYOUTS, Case, Gradients, Kernel, Options, Result, Scores
from .mask import AttentionMask, check_fits, has_tensor, restored, saved_for_backward
from .padding import plan_padded
from .profiling import profiler_range
from .sinks import sink_gradient, with_sinks

_NO_MASK = AttentionMask()
_STREAM_STEP = 0x9E3779B97F4A7C15  # odd, so streams differ in the 32 bits that a CPU seed keeps


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask | None = None,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    layout: str = "sbh",
    dropout_stream: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return `softmax(scale * q @ k.T + mask) @ v`, computed by the device's fused kernel.

    The result is `[sq, b, h, e]`. A query that sees no key gives zeros. Any dim but the last may be
    empty. Nothing is sent to other ranks. Where no fused kernel applies, plain operators compute
    the same result and a `FallbackWarning` says why.

    Args:
        q: `[sq, b, h, e]`, with any strides.
        k: `[sk, b, hk, e]`, where `hk` divides `h`. Query head `i` reads key head `i // (h / hk)`.
        v: Shaped like `k`.
        mask: Which keys each query sees. With None, it sees all.
        scale: The factor of the scores. The default is `1 / sqrt(e)`.
        dropout: The probability of dropping an attention weight, below 1. Dropout takes one draw
            from the default CPU generator, whatever the shapes. It changes no other generator.
        layout: The layout that the NPU's kernel uses internally, one of `KERNEL_LAYOUTS`. It does
            not change the shapes here.
        dropout_stream: Calls with the same generator state drop different weights if this number
            differs. Give each rank, and each group of heads, its own.
        sinks: `[h]`, a further score for each head. It takes part in the softmax but has no value,
            and is not scaled.
    """
    q, k, v = autocast_inputs(q, k, v)
    mask = _as_mask(mask)
    trains_mask = mask.tensor is not None and mask.tensor.requires_grad and torch.is_grad_enabled()
    kernel, strips, options = _prepare(q, k, v, mask, scale, dropout, layout, trains_mask)
    if sinks is not None:
        if sinks.shape != q.shape[2:3]:
            raise ValueError(f"{q.shape[2]} heads need as many sinks, not {list(sinks.shape)}.")
        options = Options(options.scale, dropout, layout, sinks=sinks)
    if not dropout:
        return _run(kernel, strips, options, q, k, v, mask)
    with _dropout_state(q.device, dropout_stream):
        return _run(kernel, strips, options, q, k, v, mask)


def block_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask | None,
    *,
    scale: float | None,
    layout: str = "sbh",
) -> tuple[Tensor, Tensor]:
    """Attend to one block of keys, as a step of ring attention does.

    It returns the output and the log-sum-exp of the scores. The output is `[sq, b, h, e]` in the
    dtype of `q`. The log-sum-exp is `[sq, b, h]` in at least float32. They are zero and -inf where
    a query sees no key. `merge_blocks` combines the results of two blocks. Neither autograd nor
    autocast applies.

    Args:
        q: `[sq, b, h, e]`.
        k: `[sk, b, hk, e]`, the keys of this block.
        v: Shaped like `k`.
        mask: The mask of this block, as `AttentionMask.block` gives it. With None, every key is
            visible.
        scale: The factor of the scores. None means `1 / sqrt(e)`.
        layout: The layout that the NPU's kernel uses internally, one of `KERNEL_LAYOUTS`.
    """
    with torch.no_grad():
        kernel, strips, options = _prepare(q, k, v, _as_mask(mask), scale, 0.0, layout)
        out, lse, _ = tiled_forward(kernel, strips, q, k, v, options)
    return out, lse


def block_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: AttentionMask | None,
    *,
    scale: float | None,
    layout: str = "sbh",
) -> Gradients:
    """Return the gradients `(dq, dk, dv)` of one block of keys.

    They have the shapes and the dtype of `q`, `k` and `v`. `dq` is this block's term, so add it up
    over the blocks.

    Args:
        grad_out: `[sq, b, h, e]`, the gradient of the merged output.
        q: `[sq, b, h, e]`.
        k: `[sk, b, hk, e]`, the keys of this block.
        v: Shaped like `k`.
        out: `[sq, b, h, e]`, the output of these queries, merged over all blocks.
        lse: `[sq, b, h]`, their log-sum-exp, merged over all blocks.
        mask: The mask that `block_forward` was given.
        scale: The scale that `block_forward` was given.
        layout: The layout that the NPU's kernel uses internally, one of `KERNEL_LAYOUTS`.
    """
    if grad_out.shape != q.shape or out.shape != q.shape or lse.shape != q.shape[:3]:
        raise ValueError(
            f"For queries {list(q.shape)}, grad_out and out have that shape and lse lacks the last "
            f"axis, but they are {list(grad_out.shape)}, {list(out.shape)} and {list(lse.shape)}."
        )
    with torch.no_grad():
        kernel, strips, options = _prepare(q, k, v, _as_mask(mask), scale, 0.0, layout)
        return tiled_backward(kernel, strips, grad_out, (q, k, v), options, Result(out, lse))


def _as_mask(mask: AttentionMask | None) -> AttentionMask:
    if mask is None:
        return _NO_MASK
    if not isinstance(mask, AttentionMask):
        raise TypeError(
            f"The mask is a {type(mask).__name__}, not an AttentionMask or None. Pass a tensor as "
            "AttentionMask(tensor), in which True hides a key."
        )
    return mask


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask,
    scale: float | None,
    dropout: float,
    layout: str,
    trains_mask: bool = False,
) -> tuple[Kernel, list[Strip], Options]:
    """Check a call, choose its kernel and plan its tiles."""
    _check_tensors(q, k, v)
    if layout not in KERNEL_LAYOUTS:
        raise ValueError(f"layout={layout!r} is unknown. Use one of {KERNEL_LAYOUTS}.")
    if not 0 <= dropout < 1:
        raise ValueError(f"Attention dropout must be at least 0 and below 1, but it is {dropout}.")
    (sq, batch, heads, head_dim), sk = q.shape, k.shape[0]
    check_fits(mask, batch, heads, sq, sk)
    # An empty rank chooses too, so that a forbidden fall raises on every rank.
    scores = Scores(mask, sq, sk, batch)
    case = Case(q.device, q.dtype, heads, head_dim, has_tensor(mask), dropout > 0, scores)
    if scale is None:
        scale = int(head_dim) ** -0.5  # kernels take no symbolic scale
    options = Options(scale, dropout, layout)
    empty = sq == 0 or sk == 0 or batch == 0 or heads == 0
    if not empty and (plan := plan_padded(case, scale, fused_kernel)) is not None:
        return *plan, options
    kernel = choose_kernel(case, trains_mask)
    if empty:
        return kernel, [], options
    if mask.blocks is not None and not kernel.takes_blocks:
        return kernel, plan_blocks(kernel, mask.blocks, batch), options
    return kernel, plan_strips(kernel, mask, sq, sk, batch), options


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Refuse what the raw kernels would answer with wrong numbers or a crash."""
    qs, ks = q.shape, k.shape
    if (
        len(qs) != 4
        or len(ks) != 4
        or ks != v.shape
        or qs[1] != ks[1]
        or qs[3] != ks[3]
        or qs[3] == 0
        or (qs[2] % ks[2] if ks[2] else qs[2]) != 0
    ):
        raise ValueError(
            "Attention takes q as [Sq, B, N, D], and k and v as [Sk, B, Nk, D] with Nk dividing N, "
            f"but they are {list(qs)}, {list(ks)} and {list(v.shape)}."
        )
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise TypeError(
            f"q, k and v need one floating dtype, but they are {q.dtype}, {k.dtype} and {v.dtype}. "
            "Cast them, or run under autocast."
        )


def _dropout_state(device: torch.device, stream: int) -> AbstractContextManager[None]:
    # Recomputation restores the default CPU generator, so it repeats this draw.
    draw = torch.randint(2**62, (), device="cpu")
    if type(draw) is not Tensor or device.type == "meta":  # a dry run has no values
        return nullcontext()
    return forked_generator(device, (int(draw) + stream * _STREAM_STEP) % 2**63)


def _run(
    kernel: Kernel,
    strips: list[Strip],
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask,
) -> Tensor:
    if not may_fuse():  # with no scores too, so that every rank has the same derivatives
        return kernel.forward(q, k, v, mask, options).out
    if not strips and torch.compiler.is_compiling():
        # The compiler drops a collective whose result is not read, though other ranks wait in it.
        return QUADRATIC.forward(q, k, v, mask, options).out
    tile, (scale, dropout, layout, _, sinks) = only_tile(strips, q.shape[0], k.shape[0]), options
    if tile is None or not kernel.has_derivative or not (sinks is None or kernel.takes_sinks):
        plan = kernel, strips, Options(scale, dropout, layout), mask.blocks
        return _TiledAttention.apply(q, k, v, saved_for_backward(mask), sinks, *plan)
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    options = Options(scale, dropout, layout, trains, sinks)
    with profiler_range(kernel.name):  # the operator's own derivative costs no Python
        return kernel.forward(q, k, v, tile.kernel_mask(q.device), options).out


class _TiledAttention(torch.autograd.Function):
    """Attention over any number of tiles, none included.

    With none it still saves and unpacks tensors. Recomputation starts at the first unpack and
    stops at the last save, so an empty rank has to do both where the others do.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask_tensor: Tensor | None,
        sinks: Tensor | None,
        kernel: Kernel,
        strips: list[Strip],
        options: Options,
        blocks: BlockPattern | None,
    ) -> Tensor:
        out, lse, states = tiled_forward(kernel, strips, q, k, v, options)
        if sinks is not None:
            out, lse = with_sinks(out, lse, sinks)
        ctx.save_for_backward(q, k, v, mask_tensor, sinks, out, lse)
        ctx.plan = kernel, strips, options, blocks, states
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask_tensor, sinks, out, lse = ctx.saved_tensors
        kernel, strips, options, blocks, states = ctx.plan
        if blocks is not None:
            blocks.captures.check_unchanged()
        if mask_tensor is not None and not torch.compiler.is_compiling():
            strips = [
                [replace(tile, mask=restored(tile.mask, mask_tensor, tile.box)) for tile in strip]
                for strip in strips
            ]
        result = Result(out, lse, states)
        with torch.no_grad():
            grads = tiled_backward(kernel, strips, grad, (q, k, v), options, result)
            grad_sinks = None if sinks is None else sink_gradient(grad, out, lse, sinks)
        # A mask that is trained takes the quadratic kernel, so it comes here only without scores.
        grad_mask = torch.zeros_like(mask_tensor) if ctx.needs_input_grad[3] else None
        sources = grad, q, k, v, mask_tensor, sinks
        return (*final_gradients((*grads, grad_mask, grad_sinks), sources), None, None, None, None)
