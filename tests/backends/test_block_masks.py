"""Block masks and sinks on every kernel, against attention written out."""

import random
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from mindspeed_mm.backends import (
    AttentionMask,
    FallbackWarning,
    attention,
    block_backward,
    block_forward,
    cuda,
    forbid_fallback,
    kernel_for,
    merge_blocks,
    plain_operators,
)
from mindspeed_mm.backends.cuda import _flex
from mindspeed_mm.backends.mask import with_blocks
from mindspeed_mm.models.common.block_masks import (
    frame_causal_mask,
    neighborhood_mask,
    span_causal_mask,
)
from tests.backends.cases import Operators, random_mask, random_problem
from tests.backends.targets import KERNELS, Target, both, on, short_strips
from tests.block_masks import random_block_mask
from tests.reference import attention_written_out, visible_keys
from tests.stand_ins import stand_in

CPU = Target("cpu", torch.float64)
SPARSE_NPU = Target("npu", torch.bfloat16, real=False, variant={"version": "2.13"})
SPARSE_NPUS = [SPARSE_NPU, Target("npu", torch.bfloat16)]


def block_problem(rng, target, longest=14, head_dims=(8, 16), banded=True, **options):
    """Return inputs, a mask with blocks, and the same mask as a tensor."""
    sq = rng.randint(1, longest)
    sk = rng.choice([sq, rng.randint(1, longest)])
    batch, kv_heads = rng.randint(1, 2), rng.randint(1, 2)
    heads = kv_heads * rng.randint(1, 2)
    inputs = target.inputs(sq, sk, batch, heads, kv_heads, rng.choice(head_dims))
    blocks, hidden = random_block_mask(batch, heads, sq, sk, device=target.device, **options)
    symbolic = AttentionMask()
    if banded and rng.random() < 0.5:
        symbolic = random_mask(rng, sq, sk, tensors=False)
    dense = AttentionMask(hidden | ~visible_keys(symbolic, sq, sk))
    return inputs, with_blocks(symbolic, blocks, heads), dense


def assert_matches(target, inputs, mask, dense, with_sinks=False):
    sinks = [target.randn(inputs[0].shape[2]).requires_grad_()] if with_sinks else []
    out = attention(*inputs, mask, sinks=next(iter(sinks), None))
    upstream = target.randn(*out.shape)
    actual = [out, *torch.autograd.grad(out, [*inputs, *sinks], upstream)]
    leaves = [x.detach().cpu().double().requires_grad_() for x in (*inputs, *sinks)]
    out = attention_written_out(*leaves[:3], dense, None, *leaves[3:])
    expected = [out, *torch.autograd.grad(out, leaves, upstream.cpu().double())]
    for ours, theirs in zip(actual, expected, strict=True):
        target.assert_close(ours, theirs)


def assert_blocks_merge(rng, target, inputs, mask, dense, step=1):
    """Go through the scores in pieces, as the ring does, cut at multiples of `step`."""
    (q, k, v), grad = (x.detach() for x in inputs), target.randn(*inputs[0].shape)
    sq, sk = len(q), len(k)
    rows, columns = (
        [range(*x) for x in pairwise([0, rng.randint(0, n // step) * step, n])] for n in (sq, sk)
    )
    out, lse = torch.zeros_like(q).float(), torch.full_like(q[..., 0], -torch.inf).float()
    out, lse = (x.to(torch.promote_types(x.dtype, q.dtype)) for x in (out, lse))
    pieces = [
        (slice(r.start, r.stop), slice(c.start, c.stop), part)
        for r in rows
        for c in columns
        if (part := mask.block(r, c, sq, sk)) is not None
    ]
    for r, c, part in pieces:
        result = block_forward(q[r], k[c], v[c], part, scale=None)
        out[r], lse[r] = merge_blocks(out[r], lse[r], *result)
    grads = [torch.zeros_like(x, dtype=out.dtype) for x in inputs]
    for r, c, part in pieces:
        terms = block_backward(grad[r], q[r], k[c], v[c], out[r], lse[r], part, scale=None)
        for total, span, term in zip(grads, (r, c, c), terms, strict=True):
            total[span] += term
    leaves = [x.detach().cpu().double().requires_grad_() for x in inputs]
    expected = attention_written_out(*leaves, dense)
    expected = [expected, *torch.autograd.grad(expected, leaves, grad.cpu().double())]
    for ours, theirs in zip([out, *grads], expected, strict=True):
        target.assert_close(ours, theirs)


@on(KERNELS)
def test_any_block_mask_matches(target):
    rng = random.Random(0)
    with short_strips(), patch("mindspeed_mm.backends._block_tiles._USUAL_KEYS", 2):
        for _ in range(40 if target.kind == "cpu" else 8):
            problem = block_problem(rng, target)
            assert_matches(target, *problem, with_sinks=rng.random() < 0.5)
            assert_blocks_merge(rng, target, *problem)


@on(KERNELS)
def test_sinks_match_under_any_mask(target):
    rng = random.Random(1)
    for _ in range(25):
        inputs, mask = random_problem(rng, target)
        assert_matches(target, inputs, mask, mask, with_sinks=True)


@on([Target("npu", torch.bfloat16, real=False)])
def test_the_npu_takes_sinks_itself(target):
    mask = AttentionMask(after=0)
    assert_matches(target, target.inputs(9, 9), mask, mask, with_sinks=True)
    assert [call.sink is not None for call in target.calls] == [True, True]


@on(both("cuda", torch.bfloat16))
def test_flex_takes_masks_of_many_blocks(target):
    rng = random.Random(2)
    for sizes in ((128,), (128,), (64, 128, 200)) * 2:
        problem = block_problem(rng, target, 400, [16], sizes=sizes)
        assert kernel_for(target.device, target.dtype, 16, problem[1]) == "cuda_flex"
        assert_matches(target, *problem, with_sinks=rng.random() < 0.5)
        assert_blocks_merge(rng, target, *problem, step=rng.choice([1, 128]))


@pytest.mark.slow
def test_torch_traces_and_differentiates_the_masks_that_flex_is_given():
    """The real `flex_attention`, in its unfused form. That needs a mod that holds in all blocks."""
    target, rng = Target("cuda", torch.float32), random.Random(3)
    traced = torch.compile(flex.flex_attention, fullgraph=True, backend="aot_eager")
    with (
        stand_in("cuda"),
        patch.object(_flex, "compiled_flex", lambda: traced),
        patch.object(flex, "_validate_device", lambda *_: None),  # it refuses gradients on a CPU
    ):
        for _ in range(6):
            inputs, mask, dense = block_problem(rng, target, head_dims=[16], mod_disagrees=False)
            assert_matches(target, inputs, mask, dense, with_sinks=rng.random() < 0.5)
            assert_blocks_merge(rng, target, inputs, mask, dense)
        spans = span_causal_mask(torch.arange(24).view(2, 12) // 5)
        for built in (frame_causal_mask(4, 3, window=2), neighborhood_mask((3, 4), (2, 3)), spans):
            dense = AttentionMask(~flex.create_mask(built.mask_mod, 2, 1, 12, 12, "cpu"))
            mask = with_blocks(AttentionMask(), built, 4)
            assert_matches(target, target.inputs(12, 12, head_dim=16), mask, dense)


@pytest.mark.slow
def test_inductor_reads_a_part_of_a_mask_as_we_mean_it():
    """Its CPU kernel goes by the lists, as the GPU's does. It has only a forward pass."""
    q, k, v = (x.detach() for x in Target("cpu", torch.float32).inputs(290, 330, 2, 2, 2, 16))
    blocks, hidden = random_block_mask(2, 4, 500, 500, sizes=(100,))
    causal = AttentionMask(after=0)
    part = with_blocks(causal, blocks, 4).heads(range(1, 3))
    part = part.block(range(210, 500), range(70, 400), 500, 500)
    inputs = (x.permute(1, 2, 0, 3).contiguous() for x in (q, k, v))
    out = _flex.compiled_flex()(*inputs, block_mask=_flex.flex_mask(part.blocks))
    dense = AttentionMask((hidden | ~visible_keys(causal, 500, 500))[:, 1:3, 210:, 70:400])
    expected = attention_written_out(q, k, v, dense).float()
    torch.testing.assert_close(out.permute(2, 0, 1, 3), expected)


@on(SPARSE_NPUS)
def test_the_npu_takes_whole_blocks_in_one_call(target):
    rng = random.Random(4)
    for _ in range(6):
        problem = block_problem(rng, target, 400, [128], False, sizes=(128, 256), whole_blocks=True)
        name = kernel_for(target.device, target.dtype, 128, problem[1])
        assert name == "npu_block_sparse_attention"
        assert_matches(target, *problem, with_sinks=rng.random() < 0.5)
        assert_blocks_merge(rng, target, *problem, step=rng.choice([1, 128]))


@pytest.mark.parametrize(
    ("version", "dtype", "head_dim", "tokens_per_frame", "dropout", "expected"),
    [
        ("2.13", torch.float16, 128, 256, 0.0, "npu_block_sparse_attention"),
        ("2.13", torch.float16, 128, 200, 0.0, "npu_fusion_attention"),
        ("2.13", torch.float16, 64, 256, 0.0, "npu_fusion_attention"),
        ("2.13", torch.float32, 128, 256, 0.0, "npu_fusion_attention"),
        ("2.13", torch.float16, 128, 256, 0.1, "npu_fusion_attention"),
        ("2.9", torch.float16, 128, 256, 0.0, "npu_fusion_attention"),
    ],
)
def test_the_npu_tiles_what_is_past_the_operators_limits(
    version, dtype, head_dim, tokens_per_frame, dropout, expected
):
    mask = frame_causal_mask(3, tokens_per_frame)
    with Target("npu", dtype, real=False, variant={"version": version}).active():
        assert kernel_for("cpu", dtype, head_dim, mask, dropout) == expected


@on([*both("cuda", torch.float32), *both("npu", torch.float32)])
def test_dropout_drops_the_same_in_backward(target):
    """The result is linear in the values, so their gradient predicts it."""
    (q, k, v), mask, _ = block_problem(random.Random(5), target, head_dims=[16], banded=False)
    out = attention(q, k, v, mask, dropout=0.4)
    assert not out.allclose(attention(q, k, v, mask))
    upstream = torch.randn_like(out)
    (grad,) = torch.autograd.grad(out, v, upstream)
    target.assert_close((grad * v).sum(), (upstream * out).sum())


@on([CPU])
def test_plain_operators_give_the_same_and_a_second_derivative(target):
    rng = random.Random(6)
    for _ in range(10):
        problem = block_problem(rng, target)
        with plain_operators():
            assert_matches(target, *problem, with_sinks=True)
    inputs, mask, _ = block_problem(rng, target, 4, [2])
    sinks = target.randn(inputs[0].shape[2]).requires_grad_()
    with plain_operators():
        torch.autograd.gradgradcheck(
            lambda q, k, v, sinks: attention(q, k, v, mask, sinks=sinks), (*inputs, sinks)
        )


def test_float64_on_a_gpu_falls_back_with_a_warning():
    forbid_fallback(False)
    target, rng = Target("cuda", torch.float64), random.Random(7)
    with stand_in("cuda"), pytest.warns(FallbackWarning, match="float64"):
        assert_blocks_merge(rng, target, *block_problem(rng, target))


def test_without_triton_a_gpu_tiles():
    mask = with_blocks(AttentionMask(), frame_causal_mask(3, 4), 1)
    with stand_in("cuda"), patch.object(_flex, "has_triton", lambda: False):
        assert kernel_for("cpu", torch.float16, 64, mask) == cuda.EFFICIENT.name


@on([CPU, Target("npu", torch.float32, real=False)])
def test_hidden_blocks_take_no_memory(target):
    frames, size = 40, 50
    inputs = target.inputs(frames * size, frames * size, batch=1, heads=1, kv_heads=1)
    with Operators() as operators:
        blocks = frame_causal_mask(frames, size, window=2, keep_first=1, block_size=32)
        attention(*inputs, with_blocks(AttentionMask(), blocks, 1)).sum().backward()
    assert operators.largest <= inputs[0].numel()


def test_a_sink_of_minus_infinity_is_no_sink_even_in_a_blind_row():
    inputs, mask = CPU.inputs(4, 2), AttentionMask(after=0)
    sinks = torch.full((4,), -torch.inf, requires_grad=True)
    out = attention(*inputs, mask, sinks=sinks)
    torch.testing.assert_close(out, attention_written_out(*inputs, mask))
    *grads, of_sinks = torch.autograd.grad(out.sum(), [*inputs, sinks])
    assert all(grad.isfinite().all() for grad in grads) and not of_sinks.any()


def test_the_sinks_must_fit_the_heads():
    with pytest.raises(ValueError, match=r"4 heads need as many sinks, not \[2\]"):
        attention(*CPU.inputs(3, 3), sinks=torch.zeros(2))
