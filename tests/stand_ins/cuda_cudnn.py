"""CPU kernels for torch's cuDNN attention operators, and torch's rule for choosing them.

They follow `MHA.cpp` and `sdp_utils.cpp` in ATen, with the faults of the releases that we support.
"""

import os
from functools import partial
from unittest.mock import patch

import torch

from mindspeed_mm.backends.cuda import _cudnn as cudnn

from .common import HALF, Block, check_aligned, register, require, scale_of


def install(stack, library, calls, capability, version):
    name = "_scaled_dot_product_cudnn_attention"
    register(library, name, forward, "CPU", calls)
    register(library, f"{name}_backward", partial(backward, version, {}), "CPU", calls)

    def prefers(device, dtype, head_dim, has_mask):
        return torch_prefers(capability, version, dtype, head_dim, has_mask)

    for name, function in {
        "torch_prefers_cudnn": prefers,
        "cudnn_version": lambda: version,
    }.items():
        stack.enter_context(patch.object(cudnn, name, cudnn.run_when_traced(function)))


def torch_prefers(capability, version, dtype, head_dim, has_mask):
    switches = torch.backends.cuda
    strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if not switches.cudnn_sdp_enabled() or (
        torch.are_deterministic_algorithms_enabled() and strict
    ):
        return False
    recent_chip = capability in ((9, 0), (10, 0), (10, 3))
    wide = head_dim == 256 and recent_chip and version > 92200
    if capability < (8, 0) or dtype not in HALF or head_dim % 8 or (head_dim > 128 and not wide):
        return False
    if recent_chip and version > 91500 and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1":
        return True
    flash = switches.flash_sdp_enabled() and not has_mask
    return not (flash or switches.mem_efficient_sdp_enabled() or switches.math_sdp_enabled())


def block_of(call):
    q, k, v, bias = call.query, call.key, call.value, call.attn_bias
    require(q.dtype in HALF and q.dtype == k.dtype == v.dtype, "cuDNN takes one half dtype")
    require(q.shape[3] % 8 == 0 and q.shape[3] <= 256, "heads are a multiple of 8, up to 256")
    require(k.shape[2] > 1, "cuDNN does not take a single key")
    require(call.dropout_p == 0, "the stand-in has no dropout")
    check_aligned(q, k, v)
    sq, sk = q.shape[2], k.shape[2]
    if bias is not None:
        require(bias.dtype == q.dtype, "a bias of another dtype is misread")
        require(bias.dim() == 4 and bias.shape[3] == sk, "the bias is [B|1, N|1, Sq|1, Sk]")
        require(bias.stride(3) == 1 and bias.storage_offset() % 8 == 0, "the bias is misaligned")
    hidden = torch.ones(sq, sk, dtype=torch.bool).triu(1) if call.is_causal else None
    return Block(q, k, v, scale_of(call), hidden=hidden, bias=bias)


def forward(call):
    out, row_max, row_sum = block_of(call).forward()
    out = torch.empty_like(call.query).copy_(out)  # nothing is promised for rows without a key
    lse = (row_max + row_sum.log())[..., None].contiguous()
    seed, lengths = torch.zeros((), dtype=torch.int64), (call.query.shape[2], call.key.shape[2])
    return out, lse if call.compute_log_sumexp else None, None, None, *lengths, seed, seed + 0, None


def backward(version, plans, call):
    inputs, lse = (call.query, call.key, call.value), call.logsumexp
    require(lse is not None, "forward did not compute the LSE")
    require(lse.dtype == torch.float32 and lse.is_contiguous(), "the LSE is contiguous float32")
    require(lse.shape == (*call.query.shape[:3], 1), "the LSE is [B, N, Sq, 1]")
    require(call.grad_out.dtype == call.out.dtype == call.query.dtype, "dtypes differ")
    check_aligned(call.out, call.grad_out)
    # A plan is found by the inputs' layouts, and keeps the output's and its gradient's.
    layouts = [layout(call.out), layout(call.grad_out)]
    planned = plans.setdefault((*map(layout, inputs), call.is_causal), layouts)
    grads = block_of(call).backward(call.grad_out, call.out, lse[..., 0])
    if layouts != planned:
        grads = [x * torch.nan for x in grads]
    only_causal = call.is_causal and call.attn_bias is None
    if version < 92600 and call.key.shape[2] % 128 == 64 and not only_causal:
        grads[0] = grads[0].masked_fill(lse < -88.7, torch.nan)
    return tuple(torch.empty_like(x).copy_(grad) for x, grad in zip(inputs, grads, strict=True))


def layout(x):
    return tuple((size, step * (size > 1)) for size, step in zip(x.shape, x.stride(), strict=True))
