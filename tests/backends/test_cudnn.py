"""When CUDA takes cuDNN's attention, and the faults that the call steers round."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mindspeed_mm.backends import (
    AttentionMask,
    attention,
    block_backward,
    block_forward,
    kernel_for,
    merge_blocks,
)
from tests.backends.cases import assert_matches, expected_of
from tests.backends.targets import HOPPER, Target, on
from tests.backends.test_tracing import compiled
from tests.stand_ins import stand_in

GPU = Target("cuda", torch.bfloat16)
OLD_CUDNN = Target("cuda", torch.bfloat16, False, HOPPER.variant | {"cudnn": 91900})
CUDNN, FLASH = "_scaled_dot_product_cudnn_attention", "_flash_attention_forward"
EFFICIENT = "_scaled_dot_product_efficient_attention"
CAUSAL = AttentionMask(after=0)
PADDING = torch.tensor([[[[False] * 7 + [True] * 2]]])


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@on([HOPPER])
@pytest.mark.parametrize(
    ("sq", "sk", "mask", "operator"),
    [
        (9, 9, None, CUDNN),
        (5, 9, None, CUDNN),
        (9, 9, CAUSAL, CUDNN),
        (9, 9, AttentionMask(PADDING), CUDNN),
        (5, 9, CAUSAL, FLASH),
        (9, 9, AttentionMask(before=2, after=0), FLASH),
        (9, 9, AttentionMask(segments=((0, 3, 9),) * 2), FLASH),
        (1, 9, None, FLASH),
        (9, 1, None, FLASH),
        (1, 9, AttentionMask(PADDING), EFFICIENT),
    ],
)
def test_each_mask_takes_one_call_of_the_fastest_kernel_that_has_it(target, sq, sk, mask, operator):
    assert_matches(target, target.inputs(sq, sk), mask)
    forward, _ = target.calls
    assert forward.op == operator


@pytest.mark.parametrize(
    ("variant", "case", "name"),
    [
        ({}, (torch.bfloat16, 128), "cuda_cudnn"),
        ({}, (torch.float16, 64, CAUSAL), "cuda_cudnn"),
        ({}, (torch.float16, 64, AttentionMask(PADDING)), "cuda_cudnn"),
        ({}, (torch.float16, 64, AttentionMask(before=3)), "cuda_flash"),
        ({}, (torch.float16, 64, None, 0.1), "cuda_flash"),
        ({}, (torch.float16, 160), "cuda_flash"),
        ({}, (torch.float32, 64), "cuda_efficient"),
        ({"capability": (10, 0)}, (torch.float16, 64), "cuda_cudnn"),
        ({"capability": (12, 0)}, (torch.float16, 64), "cuda_flash"),
        ({"cudnn": 91002}, (torch.float16, 64), "cuda_flash"),
        ({"flash": "FA3"}, (torch.float16, 64), "cuda_flash"),
    ],
)
def test_kernel_for(variant, case, name):
    with stand_in("cuda", **HOPPER.variant | variant):
        assert kernel_for("cuda", *case) == name


@on([HOPPER, GPU])
def test_torchs_switches_are_followed(target):
    def kernel():
        return kernel_for(target.device, target.dtype, 64)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert kernel() == "cuda_cudnn"
        with deterministic():
            assert kernel() == "cuda_flash"
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert kernel() == "cuda_flash"


@on([GPU])
@pytest.mark.parametrize("head_dim", [60, 64, 72, 128, 160, 256])
def test_a_gpu_takes_cudnn_where_torch_does(target, head_dim):
    inputs = target.inputs(130, 130, kv_heads=4, head_dim=head_dim)
    theirs = F.scaled_dot_product_attention(*(x.permute(1, 2, 0, 3) for x in inputs))
    ours = kernel_for(target.device, target.dtype, head_dim)
    assert (ours == "cuda_cudnn") == ("Cudnn" in theirs.grad_fn.name())
    assert_matches(target, inputs, CAUSAL)


@on([HOPPER, GPU])
@pytest.mark.parametrize("form", ["eager", "blocks", "compiled"])
def test_gradients_of_changing_strides_do_not_meet_a_stale_plan(target, form):
    inputs = target.inputs(10, 10)
    attend = compiled(attention)[0] if form == "compiled" else attention
    for order in ((0, 1, 2, 3), (1, 2, 0, 3), (1, 0, 2, 3)):
        upstream = torch.empty_permuted((10, 2, 4, 8), order, device=target.device)
        upstream = upstream.normal_().to(target.dtype)
        if form == "blocks":
            out, lse = block_forward(*inputs, None, scale=None)
            out = torch.empty_like(upstream).copy_(out)
            grads = block_backward(upstream, *inputs, out, lse, None, scale=None)
        else:
            grads = torch.autograd.grad(attend(*inputs), inputs, upstream)
        for ours, theirs in zip(grads, expected_of(inputs, None, upstream)[1:], strict=True):
            target.assert_close(ours, theirs)


@on([OLD_CUDNN, GPU])
@pytest.mark.parametrize("masked", [False, True])
def test_very_low_scores_and_half_a_tile_of_keys_give_finite_gradients(target, masked):
    q, k, v = (x.detach() for x in target.inputs(192, 192, 1, 1, 1, 64))
    q[..., 0], k[..., 0] = 32, -32  # every score is near -128
    nothing_hidden = torch.zeros(1, 1, 1, 192, dtype=torch.bool, device=target.device)
    out = attention(q.requires_grad_(), k, v, AttentionMask(nothing_hidden if masked else None))
    assert torch.autograd.grad(out, q, torch.randn_like(out))[0].isfinite().all()


@on([HOPPER, GPU])
def test_a_causal_ring_of_long_blocks(target):
    q, k, v = target.inputs(200, 400, head_dim=64)
    blocks = [(k[:200], v[:200], None), (k[200:], v[200:], CAUSAL)]
    first, second = (block_forward(q, *block, scale=None) for block in blocks)
    (out, lse), upstream = merge_blocks(*first, *second), target.randn(*q.shape)
    grads = [block_backward(upstream, q, *kv, out, lse, mask, scale=None) for *kv, mask in blocks]
    dq, dk, dv = zip(*grads, strict=True)
    actual = out, sum(dq), torch.cat(dk), torch.cat(dv)
    for ours, theirs in zip(actual, expected_of((q, k, v), CAUSAL, upstream), strict=True):
        target.assert_close(ours, theirs)
    if not target.real:
        assert [call.op for call in target.calls] == [CUDNN] * 2 + [f"{CUDNN}_backward"] * 2


@on([HOPPER, GPU])
@pytest.mark.parametrize("after", [None, 0])
def test_blind_rows_in_long_sequences(target, after):
    hidden = torch.rand(2, 1, 300, 300) < 0.5
    hidden[0, 0, 5], hidden[1, 0, 120:270], hidden[..., :140] = True, True, True
    mask = AttentionMask(hidden.to(target.device), after=after)
    assert_matches(target, target.inputs(300, 300, head_dim=64), mask)


@on([HOPPER, Target("cuda", torch.float32, real=False)])
def test_the_lse_is_computed_only_for_a_backward_pass(target):
    inputs = target.inputs(5, 5)
    attention(*inputs)
    attention(*(x.detach() for x in inputs))
    with torch.no_grad():
        attention(*inputs)
    assert [call.compute_log_sumexp for call in target.calls] == [True, False, False]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="Dynamo 2.9 cannot trace this")
@on([HOPPER, GPU])
@pytest.mark.parametrize("padded", [False, True])
def test_one_compiled_graph_serves_every_length(target, padded):
    function, graphs = compiled(attention)
    for length in (11, 16, 5):
        padding = (torch.rand(2, 1, 1, length) < 0.4).to(target.device)
        mask = AttentionMask(padding) if padded else CAUSAL
        assert_matches(target, target.inputs(length, length), mask, function)
    (graph,) = graphs
    assert ("cudnn" in graph.code) == ("cudnn" in kernel_for(target.device, target.dtype, 8))
