"""Key padding under a band stays on the fast kernels, and changes no row's value."""

import random

import pytest
import torch
from torch._subclasses import FakeTensorMode

from mindspeed_mm.backends import KERNEL_LAYOUTS, AttentionMask, attention
from mindspeed_mm.backends.padding import read_padding
from tests.backends.cases import assert_matches, assert_no_mask_tensor, random_bounds
from tests.backends.targets import Target, both, on
from tests.backends.test_blocks import assert_ring_matches
from tests.backends.test_tracing import compiled

NPU = Target("npu", torch.float32, real=False)
CUDA = Target("cuda", torch.float16, real=False)
FAST = [
    *both("npu", torch.float32),
    *both("cuda", torch.float16),
    Target("npu", torch.bfloat16),
    Target("cuda", torch.bfloat16),
    Target("cuda", torch.bfloat16, real=False, variant={"capability": (9, 0)}),
]


def padded(*rows, device="cpu"):
    """Return a [B, 1, 1, Sk] mask from a string for each sample, with a dot for padding."""
    return torch.tensor([[c == "." for c in row] for row in rows], device=device)[:, None, None]


def random_padded_problem(rng, target):
    sq, batch = rng.randint(2, 12), rng.choice([1, 2, 3, 6])
    sk = rng.choice([sq, sq, rng.randint(1, 12)])
    keys, samples = torch.arange(sk), rng.choice([1, batch, batch, batch])
    spans = torch.tensor([random_bounds(rng, sk, 3)[1:3] for _ in range(samples)])
    left, right = keys < spans[:, :1], keys >= spans[:, 1:]
    hidden = rng.choice([left, right, left | right, torch.rand(samples, sk) < 0.4])
    bounds = random_bounds(rng, sq, 3)
    segments = (bounds, bounds) if sq == sk and rng.random() < 0.2 else None
    band = rng.choice([(None, 0), (None, 0), (rng.randint(0, 5), 0), (2, 2)])
    mask = AttentionMask(hidden[:, None, None].to(target.device), *band, segments)
    inputs = target.inputs(sq, sk, batch, head_dim=rng.choice([6, 16]))
    return inputs, read_padding(mask, sq) if rng.random() < 0.8 else mask


@on(FAST)
def test_any_padding_matches_attention_written_out(target):
    rng = random.Random(str(target))
    for _ in range(40):
        options = {"layout": rng.choice(KERNEL_LAYOUTS), "scale": rng.choice([None, 0.01, 0.3])}
        assert_matches(target, *random_padded_problem(rng, target), **options)
    assert_no_mask_tensor(target.calls or [])


@on(FAST)
def test_the_blocks_of_a_padded_ring_match_attention_written_out(target):
    rng = random.Random(str(target))
    for _ in range(20):
        assert_ring_matches(target, rng, random_padded_problem)
    assert_no_mask_tensor(target.calls or [])


@on([NPU, CUDA])
@pytest.mark.parametrize(
    ("rows", "before", "calls", "head_dim"),
    [
        (["xxxxxxxx", "xxxxxxxx"], None, 1, 8),
        (["xxxxx...", "xxxxx..."], None, 2, 8),
        (["xxxxxxxx", "...xxxxx"], None, 2, 8),
        (["xxx.....", "........"], 3, 3, 8),
        (["xx..xxxx", "xxxxxxxx"], 3, 1, 16),
        (["x" * n + "." * (8 - n) for n in range(3, 8)], None, 1, 16),
    ],
    ids=["none", "right", "left", "window", "hole", "many lengths"],
)
def test_the_calls_do_not_grow_with_the_length(target, rows, before, calls, head_dim):
    for stretch in (2, 30):
        tensor, length = padded(*rows).repeat_interleave(stretch, -1), 8 * stretch
        mask = read_padding(AttentionMask(tensor, before and before * stretch + 1, 0), length)
        target.calls.clear()
        attention(*target.inputs(length, length, len(rows), 1, 1), mask)
        assert [call.query.shape[-1] for call in target.calls] == [head_dim] * calls


@on(FAST)
@pytest.mark.parametrize("rows", [["..xxxx..", "xxxxxxx."], ["..x..xx.", "x.xxxx.x"]])
def test_dropout_is_repeated_in_backward(target, rows):
    q, k, v = target.inputs(8, 8)
    mask = read_padding(AttentionMask(padded(*rows, device=target.device), after=0), 8)
    out = attention(q, k, v, mask, dropout=0.5)
    upstream = target.randn(*out.shape)
    # The output is linear in v, with the weights that were kept.
    [dv] = torch.autograd.grad(out, v, upstream)
    target.assert_close((dv.float() * v).sum((0, 2, 3)), (upstream.float() * out).sum((0, 2, 3)))
    assert not torch.allclose(out, attention(q, k, v, mask), atol=0.1)


@on(FAST)
def test_real_keys_win_over_padding_however_low_their_scores(target):
    q, k, v = target.inputs(8, 8, 1)
    low = [(q * 0 + 32).detach(), (k * 0 - 128).detach(), v.detach()]
    mask = AttentionMask(padded(".x..xx.x", device=target.device), after=0)
    even = attention(q * 0, k, v, mask)
    target.assert_close(attention(*low, mask, scale=1.0), even)


@on([CUDA])
@pytest.mark.parametrize(("sq", "head_dim", "scale"), [(1, 8, None), (8, 256, None), (8, 8, 0.0)])
def test_holes_keep_their_tensor_where_heads_cannot_or_should_not_widen(
    target, sq, head_dim, scale
):
    mask = read_padding(AttentionMask(padded("x..xxxx."), after=0), sq)
    assert_matches(target, target.inputs(sq, 8, head_dim=head_dim), mask, scale=scale)
    assert all("efficient" in call.op for call in target.calls)


@on([Target("npu", torch.float32, real=False, variant={"version": "2.13"})])
@pytest.mark.slow
def test_one_graph_serves_every_length_and_padding(target):
    def attend(q, k, v, tensor):
        return attention(q, k, v, read_padding(AttentionMask(tensor, after=0), len(q)))

    function, graphs = compiled(attend)
    for rows in (["xxxxx..", ".xx.xxx"], ["x" * 9, "....xxxxx"]):
        mask = AttentionMask(padded(*rows), after=0)
        inputs = target.inputs(len(rows[0]), len(rows[0]))
        assert_matches(target, inputs, mask, lambda q, k, v, m: function(q, k, v, m.tensor))
    assert len(graphs) == 1
    assert_no_mask_tensor(target.calls)


@on([NPU, CUDA])
def test_tensors_without_values_are_not_read(target):
    assert read_padding(AttentionMask(padded("xx.").to("meta"), after=0), 3).padding is None
    with FakeTensorMode():
        inputs = target.inputs(5, 5)
        mask = read_padding(AttentionMask(torch.zeros(2, 1, 1, 5).bool(), after=0), 5)
        assert attention(*inputs, mask).shape == inputs[0].shape
