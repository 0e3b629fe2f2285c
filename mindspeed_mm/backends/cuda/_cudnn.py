"""cuDNN's attention kernel. It is the fastest one on Hopper and Blackwell."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from mindspeed_mm.backends.derivatives import first_order_only
from mindspeed_mm.backends.kernel import HALF_DTYPES, Case, Gradients, Kernel, Options, Result
from mindspeed_mm.backends.mask import AttentionMask, blind_rows
from mindspeed_mm.backends.torch_internals import without_dispatch_modes
from mindspeed_mm.backends.tracing import run_when_traced

from ._alignment import ALIGNMENT, aligned, aligned_bias

_MOST_ELEMENTS = 2**31  # backward addresses the output with 32 bits, before cuDNN 9.28.1
_MOST_SAMPLES = 65535
_KEY_TAIL_FIXED = 92600


class CudnnKernel(Kernel):
    """Takes full and top-left causal attention, and builds a plan for each new shape."""

    name = "cuda_cudnn"

    def suits(self, case: Case) -> bool:
        """Say whether torch prefers cuDNN for a call, and no known fault speaks against it."""
        # cuDNN rounds a dropout rate to sixteenths, and draws its own pattern from a seed.
        if case.scores is None or case.has_dropout or case.dtype not in HALF_DTYPES:
            return False
        head_dim = operator.index(case.head_dim)  # a constant under torch.compile
        if not torch_prefers_cudnn(case.device, case.dtype, head_dim, case.has_mask_tensor):
            return False
        mask, sq, sk, batch = case.scores
        # One key is not supported. One query is decoding, where each step would build a plan.
        if sq == 1 or sk == 1 or not self.takes(mask, sq, sk, batch):
            return False
        if batch > _MOST_SAMPLES or sq * batch * case.num_heads * head_dim > _MOST_ELEMENTS:
            return False
        # Older versions leave a half-filled last tile of keys unmasked in backward, which makes
        # dq NaN in rows whose scores are all below -88.
        only_causal = mask.after is not None and mask.tensor is None
        return only_causal or cudnn_version() >= _KEY_TAIL_FIXED or sk % 128 != 64

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *(_to_cudnn(x) for x in (q, k, v)),
            aligned_bias(mask.tensor, q.dtype),
            options.needs_lse,
            0.0,
            mask.after is not None,
            scale=options.scale,
        )[:2]
        if out.requires_grad:
            out = _GradientLaidOutAlike.apply(first_order_only(out))
        out = out.permute(2, 0, 1, 3)
        return Result(out, lse[..., 0].permute(2, 0, 1) if options.needs_lse else lse)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        options: Options,
        result: Result,
    ) -> Gradients:
        query = _to_cudnn(q)
        grad, out = (
            _laid_out_like(torch.empty_like(query), x.permute(1, 2, 0, 3))
            for x in (grad, result.out)
        )
        unused = q.new_empty((), dtype=torch.int64)
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            grad,
            query,
            _to_cudnn(k),
            _to_cudnn(v),
            out,
            result.lse.permute(1, 2, 0).contiguous()[..., None],
            unused,
            unused,
            aligned_bias(mask.tensor, q.dtype),
            None,
            None,
            q.shape[0],
            k.shape[0],
            0.0,
            mask.after is not None,
            scale=options.scale,
        )
        dq, dk, dv = (x.permute(2, 0, 1, 3) for x in grads)
        return dq, dk, dv


class MaskedCudnnKernel(CudnnKernel):
    """For a mask tensor, which may hide whole rows. cuDNN promises nothing about those."""

    marks_blind_rows = True
    has_derivative = False  # it would read what the operator left in such rows

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        out, lse, _ = super().forward(q, k, v, mask, options)
        blind = blind_rows(mask, q.shape[0], k.shape[0])
        return Result(out.masked_fill_(blind[..., None], 0), lse.masked_fill_(blind, -torch.inf))


def _to_cudnn(x: Tensor) -> Tensor:
    """Return [B, N, S, D]."""
    return aligned(x).permute(1, 2, 0, 3)


def _laid_out_like(empty: Tensor, x: Tensor) -> Tensor:
    """Return `x` if it has the strides of `empty`, which are the output's, else copy it there.

    torch looks up a backward plan by the strides of q, k and v alone, but the plan also holds
    those of the output and of its gradient. Others than the first call's would be misread.
    """
    if not torch.compiler.is_compiling() and x.storage_offset() % ALIGNMENT == 0:
        steps = zip(x.shape, x.stride(), empty.stride(), strict=True)
        if all(size == 1 or step == other for size, step, other in steps):
            return x
    return empty.copy_(x)


class _GradientLaidOutAlike(torch.autograd.Function):
    """Passes the output on, and gives its gradient the same strides. See `_laid_out_like`."""

    @staticmethod
    def forward(ctx: Any, out: Tensor) -> Tensor:
        ctx.strides = out.stride()
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _laid_out_like(grad.new_empty_strided(grad.shape, ctx.strides), grad)


@run_when_traced
def cudnn_version() -> int:
    return torch.backends.cudnn.version() or 0


@run_when_traced
def torch_prefers_cudnn(
    device: torch.device | str, dtype: torch.dtype, head_dim: int, has_mask: bool
) -> bool:
    """Ask which kernel `scaled_dot_product_attention` would train with.

    Its rule changes with each release, and reads the chip, cuDNN's version, the environment,
    `sdpa_kernel` and deterministic mode.
    """
    if not torch.cuda.is_available():  # a dry run on fake tensors
        return False
    # The question is no part of the model, so fake tensors and checkpoint policies do not see it.
    with without_dispatch_modes(), torch.enable_grad():
        x, mask = _example(device, dtype, head_dim, has_mask)
        call = torch.backends.cuda.SDPAParams(x, x, x, mask, 0.0, False, False)
        # The choice raises if no enabled kernel is left.
        usable = torch.backends.cuda.can_use_cudnn_attention(call)
        return usable and torch._fused_sdp_choice(x, x, x, mask) == SDPBackend.CUDNN_ATTENTION.value


@functools.cache
def _example(
    device: torch.device | str, dtype: torch.dtype, head_dim: int, has_mask: bool
) -> tuple[Tensor, Tensor | None]:
    with torch.inference_mode(False):
        x = torch.empty(1, 1, 8, head_dim, dtype=dtype, device=device, requires_grad=True)
        return x, x.new_empty(1, 1, 8, 8) if has_mask else None
