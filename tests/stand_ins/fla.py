"""flash-linear-attention's gated delta rule, with the interface and limits of fla-core 0.6.2."""

import sys
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise
from unittest.mock import patch

import torch

from mindspeed_mm.backends.delta_rule import _fla
from tests.delta_net.written_out import rule_written_out

from .common import HALF, Call, require


@contextmanager
def with_fla(calls, version="0.6.2"):
    """Let the package find `fla`, whose calls are added to `calls`. It needs a `stand_in`."""
    names = ("fla", "fla.ops", "fla.ops.gated_delta_rule")
    modules = {name: module_from_spec(ModuleSpec(name, None)) for name in names}
    modules["fla"].__version__ = version
    for kernel in (chunk_gated_delta_rule, fused_recurrent_gated_delta_rule):
        setattr(modules[names[-1]], kernel.__name__, recorded(kernel, calls))
    sys.modules.update(modules)
    try:
        with patch.object(_fla, "_kernels", cache(_fla._kernels.__wrapped__)):
            yield
    finally:
        for name in names:
            del sys.modules[name]


def recorded(kernel, calls):
    def call(q, k, v, **keywords):  # the two kernels order their other arguments differently
        calls.append(Call(op=kernel.__name__, q=q, k=k, v=v, **keywords))
        return kernel(q, k, v, **keywords)

    return call


def chunk_gated_delta_rule(q, k, v, *, cu_seqlens=None, cu_seqlens_cpu=None, **keywords):
    require(k.shape[3] <= 256, "a key is at most 256 wide")
    require(k.shape[3] % 2 == v.shape[3] % 2 == 0, "backward needs even widths")
    if cu_seqlens is not None:
        require(cu_seqlens_cpu is not None, "without cu_seqlens_cpu, the host waits for the device")
        require(torch.equal(cu_seqlens, cu_seqlens_cpu), "the two copies of the borders differ")
    return rule(q, k, v, cu_seqlens=cu_seqlens, **keywords)


def fused_recurrent_gated_delta_rule(q, k, v, **keywords):
    require(not (torch.is_grad_enabled() and v.requires_grad), "there is no backward")
    return rule(q, k, v, **keywords)


def rule(
    q,
    k,
    v,
    *,
    g,
    beta,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
):
    """Tensors are [B, T, heads, ...], and states are [sequences, HV, K, V]."""
    require(q.dtype == k.dtype == v.dtype in HALF, "float32 would be multiplied as TF32")
    require(q.shape == k.shape and q.shape[:2] == v.shape[:2], "q, k and v differ in shape")
    require(v.numel() > 0 and v.shape[2] % k.shape[2] == 0, "key heads must divide value heads")
    require(g.shape == beta.shape == v.shape[:3], "g and beta are [B, T, HV]")
    require(g.isfinite().all() and (g <= 0).all(), "g is a log, whose running sums are subtracted")
    require(use_qk_l2norm_in_kernel, "this stand-in always normalises")
    bounds = [0, v.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    if cu_seqlens is not None:
        require(len(v) == 1 and cu_seqlens.dtype == torch.int64, "documents need a batch of 1")
        require((bounds[0], bounds[-1]) == (0, v.shape[1]), "other rows would stay unwritten")
    starts = [None] * (len(bounds) - 1)
    if initial_state is not None:
        shape = (len(v) * len(starts), v.shape[2], k.shape[3], v.shape[3])
        require(initial_state.shape == shape, "there is one state for each sequence")
        starts = initial_state.double().chunk(len(starts))
    tokens = [x.double().transpose(0, 1) for x in (q, k, v, g, beta)]
    results = [
        rule_written_out(*(x[start:stop] for x in tokens), state)
        for (start, stop), state in zip(pairwise(bounds), starts, strict=True)
    ]
    out, last = map(torch.cat, zip(*results, strict=True))
    return out.transpose(0, 1).contiguous().to(
        q.dtype
    ), last.float() if output_final_state else None
