"""CUDA's attention kernels: flash where it applies, else the memory-efficient one.

The operators are called directly, since `scaled_dot_product_attention` returns no log-sum-exp,
has no windows or packed sequences, and turns quadratic without a word.
"""

import functools
from itertools import pairwise
from typing import Any

import torch
import torch.nn.attention
import torch.nn.functional as F
from torch import Tensor

from .kernel import (
    HALF_DTYPES,
    Case,
    Gradients,
    Kernel,
    Options,
    Result,
    additive,
    clamp_finite,
    is_packed_window,
    packed_bounds,
    repeat_heads,
    sum_over_groups,
)
from .mask import AttentionMask
from .pages import PagedCache, PagedPlan
from .tracing import constant, run_when_traced, strides_are_hidden

PAGE_SIZE = 256  # FlashAttention 2 reads block tables only for multiples of this

_ALIGNMENT = 8  # elements; both kernels load 16 bytes at a time
_LSE_ALIGNMENT = 32


class FlashKernel(Kernel):
    """FlashAttention 2, or 3 or 4 once the user has activated it. Takes no mask tensor."""

    name = "cuda_flash"

    def takes(self, mask: AttentionMask, sq: int, sk: int, batch: int) -> bool:
        return is_packed_window(mask, sq, sk)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        sq, batch, heads, head_dim = q.shape
        causal, window = _window(mask.before, mask.after)
        out, lse, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            *(_to_flash(x, mask) for x in (q, k, v)),
            *_sequences(q, k, mask),
            options.dropout,
            causal,
            False,
            scale=options.scale,
            **window,
        )
        if mask.segments is not None:
            lse = lse.reshape(heads, batch, sq).transpose(0, 1)
        return Result(_from_flash(out, batch, head_dim), lse.permute(2, 0, 1), (rng_state, unused))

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
        causal, window = _window(mask.before, mask.after)
        lse = result.lse.permute(1, 2, 0)
        if mask.segments is not None:
            lse = lse.transpose(0, 1).flatten(1)
        state = result.state or (
            q.new_empty(2, dtype=torch.uint64),
            q.new_empty((), dtype=torch.uint64),
        )
        grads = torch.ops.aten._flash_attention_backward(
            *(_to_flash(x, mask) for x in (grad, q, k, v, result.out)),
            lse.contiguous(),
            *_sequences(q, k, mask),
            options.dropout,
            causal,
            *state,
            scale=options.scale,
            **window,
        )
        dq, dk, dv = (_from_flash(x, q.shape[1], q.shape[3]) for x in grads)
        return dq, dk, dv


def _aligned(x: Tensor) -> Tensor:
    """Pad the last axis with zeros, or copy, until every row starts on a 16-byte boundary."""
    if padding := -x.shape[-1] % _ALIGNMENT:
        return F.pad(x, (0, padding)).contiguous()
    if strides_are_hidden():
        return x.contiguous()
    offset = 0 if torch.compiler.is_compiling() else x.storage_offset()
    if x.stride(-1) == 1 and all(step % _ALIGNMENT == 0 for step in (offset, *x.stride()[:-1])):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _unpadded(x: Tensor, head_dim: int) -> Tensor:
    return x if x.shape[-1] == head_dim else x[..., :head_dim]


def _to_flash(x: Tensor, mask: AttentionMask) -> Tensor:
    """Return [B, S, N, D], or [B * S, N, D] for packed sequences."""
    x = x.transpose(0, 1)
    return _aligned(x if mask.segments is None else x.flatten(0, 1))


def _from_flash(x: Tensor, batch: int, head_dim: int) -> Tensor:
    if x.dim() == 3:
        x = x.unflatten(0, (batch, -1))
    return _unpadded(x, head_dim).transpose(0, 1)


def _offsets(bounds: tuple[int, ...], batch: int, device: torch.device) -> Tensor:
    return torch.tensor(packed_bounds(bounds, batch), dtype=torch.int32, device=device)


def _sequences(q: Tensor, k: Tensor, mask: AttentionMask) -> tuple[Any, ...]:
    """Return the offsets of the query and key sequences, and the longest of each."""
    if mask.segments is None:
        return None, None, q.shape[0], k.shape[0]
    offsets = [constant(_offsets, q, tuple(bounds), q.shape[1]) for bounds in mask.segments]
    longest = [max(b - a for a, b in pairwise(bounds)) for bounds in mask.segments]
    return (*offsets, *longest)


def _window(before: int | None, after: int | None) -> tuple[bool, dict[str, int]]:
    """Return `is_causal`, which is bottom-right here, and the window's keywords."""
    left, right = (-1 if side is None else side for side in (before, after))
    return after == 0, {"window_size_left": left, "window_size_right": right}


class EfficientKernel(Kernel):
    """The memory-efficient kernel: mask tensors, float32 and GPUs before Ampere."""

    name = "cuda_efficient"
    strip_rows = 2048

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        out, lse, seed, offset = torch.ops.aten._scaled_dot_product_efficient_attention(
            *(_to_efficient(x, q) for x in (q, k, v)),
            _bias(mask.tensor, q),
            True,
            options.dropout,
            mask.after is not None,
            scale=options.scale,
        )
        out = _unpadded(out, q.shape[3]).permute(2, 0, 1, 3)
        return Result(out, lse[..., : q.shape[0]].permute(2, 0, 1), (seed, offset))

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
        lse = F.pad(result.lse.permute(1, 2, 0), (0, -q.shape[0] % _LSE_ALIGNMENT), value=torch.inf)
        # The kernel derives the token stride of `out` from its shape.
        out = _aligned(result.out.transpose(0, 1)).contiguous().transpose(1, 2)
        unused = q.new_empty((), dtype=torch.int64)
        grads = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            *(_to_efficient(x, q) for x in (grad, q, k, v)),
            _bias(mask.tensor, q),
            out,
            lse.contiguous(),
            *(result.state or (unused, unused)),
            options.dropout,
            [True, True, True, False],
            mask.after is not None,
            scale=options.scale,
        )
        dq, dk, dv = (_unpadded(x, q.shape[3]).permute(2, 0, 1, 3) for x in grads[:3])
        return dq, sum_over_groups(dk, k.shape[2]), sum_over_groups(dv, k.shape[2])


def _to_efficient(x: Tensor, q: Tensor) -> Tensor:
    """Return [B, N, S, D]. Before torch 2.14 the kernel has no grouped heads."""
    return _aligned(repeat_heads(x, q.shape[2])).permute(1, 2, 0, 3)


def _bias(tensor: Tensor | None, q: Tensor) -> Tensor | None:
    """Return the mask as a [B, N, Sq, Sk] view with aligned rows; broadcast axes stay unstored."""
    if tensor is None:
        return None
    if tensor.dtype != torch.bool:
        # The kernel multiplies by log2(e), which would turn the customary finfo.min into -inf.
        tensor = clamp_finite(tensor, torch.finfo(torch.float32).max / 2)
    sq, batch, heads, _ = q.shape
    sk = tensor.shape[3]
    # Padding even an aligned length spares torch.compile a guard on it.
    rows = (sk // _ALIGNMENT + 1) * _ALIGNMENT
    padded = F.pad(additive(tensor, q.dtype), (0, rows - sk)).contiguous()
    return padded[..., :sk].expand(batch, heads, sq, sk)


FLASH = FlashKernel()
EFFICIENT = EfficientKernel()


@run_when_traced
def _capability(device: torch.device | str) -> tuple[int, int]:
    # A dry run on fake tensors has no GPU to ask, and assumes a data-centre one.
    return torch.cuda.get_device_capability(device) if torch.cuda.is_available() else (8, 0)


@run_when_traced
def _flash_version() -> str:
    current = getattr(torch.nn.attention, "current_flash_attention_impl", None)
    return (current() if current else None) or "FA2"


def _flash_applies(case: Case) -> bool:
    capability, version = _capability(case.device), _flash_version()
    if case.has_mask_tensor or case.dtype not in HALF_DTYPES or capability < (8, 0):
        return False
    if version == "FA2":
        # Other chips lack the shared memory for the backward of wide heads.
        return case.head_dim <= (256 if capability in ((8, 0), (9, 0), (10, 0)) else 192)
    return not case.has_dropout and case.head_dim <= (256 if version == "FA3" else 128)


def choose_kernel(case: Case) -> Kernel | str:
    """Return the fused kernel for the case, or the reason why there is none."""
    if case.dtype == torch.float64:
        return "no fused CUDA kernel takes float64"
    if case.dtype == torch.bfloat16 and _capability(case.device) < (8, 0):
        return "no fused CUDA kernel takes bfloat16 before compute capability 8.0"
    return FLASH if _flash_applies(case) else EFFICIENT


@functools.cache
def _has_block_tables() -> bool:
    # The argument came to the operator before FlashAttention 2 accepted it, so go by the release.
    return torch.__version__ >= "2.13"


def attend_to_pages(
    q: Tensor, cache: PagedCache, plan: PagedPlan, scale: float, before: int | None
) -> Tensor | None:
    """Attend with one flash call for the whole step, or return None where flash does not apply."""
    _, heads, head_dim = q.shape
    if not _flash_applies(Case(q.device, q.dtype, heads, head_dim, False, False)):
        return None
    version = _flash_version()
    reads_pages = version == "FA3" or (version == "FA2" and cache.block_size % PAGE_SIZE == 0)
    key_offsets: Tensor | None = plan.key_offsets
    paging: dict[str, Any] = {}
    if reads_pages and _has_block_tables() and head_dim % _ALIGNMENT == 0:
        k, v = cache.keys, cache.values
        paging = {"block_table": plan.block_table, "seqused_k": plan.key_counts}
        if version == "FA3":  # it refuses the offsets that FlashAttention 2 demands
            key_offsets = None
        elif max(plan.new_tokens) > 1:  # its split over keys misplaces rows of unequal sequences
            paging["num_splits"] = 1
    else:
        k, v = (_aligned(x) for x in cache.read(plan.all_slots))
    causal, window = _window(before, 0)
    out = torch.ops.aten._flash_attention_forward(
        _aligned(q),
        k,
        v,
        plan.query_offsets,
        key_offsets,
        max(plan.new_tokens),
        max(plan.lengths),
        0.0,
        causal,
        False,
        scale=scale,
        **window,
        **paging,
    )[0]
    return _unpadded(out, head_dim)
