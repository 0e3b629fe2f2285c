import random
from functools import reduce
from itertools import pairwise

import pytest
import torch

from mindspeed_mm.backends import (
    KERNEL_LAYOUTS,
    AttentionMask,
    FallbackWarning,
    attention,
    block_backward,
    block_forward,
    forbid_fallback,
    merge_blocks,
)
from tests.backends.cases import Operators, expected_of, random_bounds, random_problem
from tests.backends.targets import KERNELS, TARGETS, Target, on, short_strips
from tests.reference import scores_written_out


def assert_ring_matches(target, rng, problem=random_problem):
    """Attend to three blocks of keys in turn, some of them empty, as one rank of a ring does."""
    (q, k, v), mask = problem(rng, target)
    options = {"scale": 0.5, "layout": rng.choice(KERNEL_LAYOUTS)}
    sq, sk, blocks = len(q), len(k), []
    for a, b in pairwise(random_bounds(rng, sk, 3)):
        part = mask.block(range(sq), range(a, b), sq, sk)
        blocks.append((slice(a, b), part or AttentionMask(before=-1, after=0)))
    results = [block_forward(q, k[keys], v[keys], part, **options) for keys, part in blocks]
    scores = scores_written_out(q, k, mask, 0.5)
    for (keys, _), (out, lse) in zip(blocks, results, strict=True):
        assert not out.requires_grad and lse.element_size() >= 4
        target.assert_close(lse, scores[..., keys].logsumexp(-1).permute(2, 0, 1))
    out, lse = reduce(lambda a, b: merge_blocks(*a, *b), results)
    upstream = target.randn(*q.shape)
    grads = [
        block_backward(upstream, q, k[keys], v[keys], out, lse, part, **options)
        for keys, part in blocks
    ]
    dq, dk, dv = zip(*grads, strict=True)
    actual = out, sum(dq), torch.cat(dk), torch.cat(dv)
    for ours, theirs in zip(actual, expected_of((q, k, v), mask, upstream, 0.5), strict=True):
        target.assert_close(ours, theirs)


@on(TARGETS)
def test_merged_blocks_match_attention_written_out(target):
    rng = random.Random(str(target))
    for case in range(60 if target in KERNELS else 15):
        with short_strips(4 if case % 2 else 64):
            assert_ring_matches(target, rng)


@on([Target("cuda", torch.float64, real=False)])
def test_the_quadratic_path_has_a_block_form(target):
    forbid_fallback(False)
    rng = random.Random(0)
    with pytest.warns(FallbackWarning, match="float64"):
        for _ in range(30):
            assert_ring_matches(target, rng)


@on(KERNELS)
@pytest.mark.parametrize("sizes", [(0, 5, 2, 4, 2), (3, 5, 0, 4, 2), (3, 5, 2, 0, 0)])
def test_blocks_without_queries(target, sizes):
    q, k, v = target.inputs(*sizes)
    out, lse = block_forward(q, k, v, None, scale=1.0)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])
    grads = block_backward(out, q, k, v, out, lse, None, scale=1.0)
    assert all(torch.equal(g, torch.zeros_like(x)) for g, x in zip(grads, (q, k, v), strict=True))


def test_merging_is_in_float32_and_safe_where_no_key_is_visible(monkeypatch):
    def unguarded(a, b):  # as CANN computes it, with NaN for two infinities
        return torch.maximum(a, b) + (a - b).abs().neg().exp().log1p()

    monkeypatch.setattr(torch, "logaddexp", unguarded)
    lse_a = torch.tensor([-torch.inf, -torch.inf, 0, 0, -3e38]).view(5, 1, 1)
    lse_b = torch.tensor([-torch.inf, 1, -torch.inf, 0, -3e38]).view(5, 1, 1)
    out_a = torch.tensor([0, 0, 1, 1, 2]).view(5, 1, 1, 1).bfloat16()
    out_b = torch.tensor([0, 5, 0, 256, 4]).view(5, 1, 1, 1).bfloat16()
    out, lse = merge_blocks(out_a, lse_a, out_b, lse_b)
    assert out.flatten().tolist() == [0, 5, 1, 128.5, 3]
    assert lse.flatten().tolist() == pytest.approx([-torch.inf, 1, 0, 0.693147, -3e38])
    rest = [x[[1, 3, 4]] for x in (out_a, lse_a, out_b, lse_b)]
    torch.testing.assert_close(merge_blocks(*rest, b_may_be_blind=False), merge_blocks(*rest))


@on([Target("npu", torch.float32, real=False)])
@pytest.mark.parametrize("mask", [None, AttentionMask(after=0)], ids=["full", "causal"])
def test_the_npu_launches_little_besides_attention(target, mask):
    inputs = target.inputs(6, 6)
    for _warm in range(2):
        with Operators() as plain:
            out = attention(*inputs, mask)
        with Operators() as forward:
            out, lse = block_forward(*inputs, mask, scale=1.0)
        with Operators() as backward:
            block_backward(out, *inputs, out, lse, mask, scale=1.0)
    assert plain.names == ["npu_fusion_attention.default"]
    assert forward.names == ["npu_fusion_attention.default", "log.default", "add.Tensor"]
    assert backward.names == ["clone.default", "npu_fusion_attention_grad.default"]
