"""Which kernel a case takes, and what that kernel is told."""

import warnings
from contextlib import nullcontext

import pytest
import torch

from mindspeed_mm.backends import (
    KERNEL_LAYOUTS,
    AttentionMask,
    FallbackError,
    FallbackWarning,
    attention,
    forbid_fallback,
    kernel_for,
    registry,
)
from tests.backends.cases import assert_matches
from tests.backends.targets import KERNELS, Target, on, short_strips
from tests.reference import attention_written_out
from tests.stand_ins import stand_in

CPU = Target("cpu", torch.float32)
NPU = Target("npu", torch.float32, real=False)
CUDA = Target("cuda", torch.float16, real=False)
PADDING = AttentionMask(torch.tensor([[[[False] * 7 + [True] * 2]]]))
PACKED = AttentionMask(after=0, segments=((0, 3, 4, 9),) * 2)


@pytest.mark.parametrize(
    ("case", "variant", "name"),
    [
        (("cpu", torch.float64, 8, PADDING), {}, "cpu_flash"),
        (("cpu", torch.float32, 8, None, 0.1), {}, "quadratic (the fused CPU kernel has no drop"),
        (("npu:1", torch.float32, 768, PADDING, 0.1), {}, "npu_fusion_attention"),
        (("npu", torch.float16, 769), {}, "quadratic (npu_fusion_attention takes heads at most"),
        (("npu", torch.float64, 8), {}, "quadratic (npu_fusion_attention does not take"),
        (("cuda", torch.bfloat16, 256, PACKED, 0.1), {}, "cuda_flash"),
        (("cuda", torch.bfloat16, 264), {}, "cuda_efficient"),
        (("cuda", torch.bfloat16, 256), {"capability": (8, 9)}, "cuda_efficient"),
        (("cuda", torch.float16, 64), {"capability": (7, 5)}, "cuda_efficient"),
        (("cuda", torch.bfloat16, 64), {"capability": (7, 5)}, "quadratic"),
        (("cuda", torch.bfloat16, 64, PADDING), {}, "cuda_efficient"),
        (("cuda", torch.bfloat16, 64, AttentionMask(PADDING.tensor, after=0)), {}, "cuda_flash"),
        (("cuda", torch.float32, 64), {}, "cuda_efficient"),
        (("cuda", torch.bfloat16, 64), {"flash": "FA4"}, "cuda_flash"),
        (("cuda", torch.bfloat16, 64, None, 0.1), {"flash": "FA3"}, "cuda_efficient"),
        (("mps", torch.float32, 64), {}, "quadratic (there is no fused kernel for mps"),
    ],
)
def test_kernel_for(case, variant, name):
    with stand_in("cuda", **variant) if case[0] == "cuda" else nullcontext():
        assert kernel_for(*case).startswith(name)


@on(KERNELS)
@pytest.mark.parametrize("sq", [0, 5])
def test_a_trained_mask_gets_its_gradient_after_one_warning(target, sq):
    forbid_fallback(False)
    inputs, bias = target.inputs(sq, 7), target.randn(1, 4, sq, 7).requires_grad_()
    mask, upstream = AttentionMask(bias, after=-3), target.randn(sq, 2, 4, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        attention(*inputs, mask)
        out = attention(*inputs, mask)
    assert [warning.category for warning in caught] == [FallbackWarning]
    assert "mask requires a gradient" in str(caught[0].message)
    assert caught[0].filename == __file__
    ours = torch.autograd.grad(out, [*inputs, bias], upstream)
    expected = attention_written_out(*inputs, mask)
    wanted = torch.autograd.grad(expected, [*inputs, bias], upstream.cpu().double())
    for actual, theirs in zip((out, *ours), (expected, *wanted), strict=True):
        target.assert_close(actual, theirs)


@pytest.mark.parametrize("sq", [0, 3])
def test_the_environment_can_forbid_the_fall_on_every_rank(monkeypatch, sq):
    forbid_fallback(None)
    monkeypatch.setenv("MINDSPEED_MM_FORBID_FALLBACK", "1")
    with pytest.raises(FallbackError, match=r"no dropout.*forbid_fallback\(False\)"):
        attention(*CPU.inputs(sq, 3), dropout=0.1)


@on([NPU])
@pytest.mark.parametrize("layout", KERNEL_LAYOUTS)
def test_the_npu_is_told_the_layout_and_the_local_heads(target, layout):
    assert_matches(target, target.inputs(5, 9, heads=6), AttentionMask(after=0), layout=layout)
    told = [(c.op, c.input_layout, c.head_num, c.sparse_mode) for c in target.calls]
    names = "npu_fusion_attention", "npu_fusion_attention_grad"
    assert told == [(name, layout.upper(), 6, 3) for name in names]


@on([NPU, CUDA])
@pytest.mark.parametrize("mask", [PACKED, AttentionMask(before=2, after=1)], ids=["packed", "band"])
def test_devices_take_segments_and_windows_in_one_call(target, mask):
    with short_strips():
        assert_matches(target, target.inputs(9, 9), mask)
    assert len(target.calls) == 2  # forward and backward


@on([NPU])
def test_the_npu_gets_key_padding_in_strips(target):
    with short_strips(3):
        assert_matches(target, target.inputs(12, 9), PADDING)
    assert {call.atten_mask.shape for call in target.calls} == {(1, 1, 3, 9)}


@on([NPU])
@pytest.mark.parametrize("mask", [None, AttentionMask(segments=((0, 1, 3),) * 2)])
def test_the_npu_packs_no_more_sequences_than_it_can(target, mask):
    assert_matches(target, target.inputs(3, 3, 1025, 1, 1), mask, layout="tnd")
    assert {call.input_layout for call in target.calls} == {"BSND"}


def test_a_stand_in_refuses_wrong_calls_and_leaves_no_trace():
    x = torch.randn(2, 3, 4, 8)
    with stand_in("npu"):
        with pytest.raises(RuntimeError, match="head_num=8 for 4 heads"):
            torch.ops.npu.npu_fusion_attention(x, x, x, 8, "BSND")
        with pytest.raises(RuntimeError, match="scale_value"):
            torch.ops.npu.npu_fusion_attention(x, x, x, 4, "BSND", scale_value=1.0)
    with stand_in("cuda"), pytest.raises(RuntimeError, match="half dtype"):
        torch.ops.aten._flash_attention_forward(x, x, x, None, None, 3, 3, 0.0, False, False)
    assert registry.BACKENDS["cpu"] is registry.cpu
    with pytest.raises(NotImplementedError):
        torch.ops.aten._flash_attention_forward(x, x, x, None, None, 3, 3, 0.0, False, False)
