import random
from itertools import accumulate

import pytest
import torch

from mindspeed_mm.backends import KERNEL_LAYOUTS, AttentionMask, attention, cpu, npu
from mindspeed_mm.backends import _tiling as tiling
from mindspeed_mm.backends import mask as masks
from tests.backends.cases import Operators, assert_matches, random_bounds, random_problem
from tests.backends.targets import KERNELS, TARGETS, Target, both, on, short_strips
from tests.reference import attention_written_out

CPU = Target("cpu", torch.float32)
NPU = Target("npu", torch.float32, real=False)


@on(TARGETS)
def test_any_mask_matches_attention_written_out(target):
    rng = random.Random(str(target))
    for case in range(100 if target in KERNELS else 30):
        inputs, mask = random_problem(rng, target)
        options = {"layout": rng.choice(KERNEL_LAYOUTS), "scale": rng.choice([None, 0.5])}
        with short_strips(4 if case % 2 else 64):
            assert_matches(target, inputs, mask, **options)


@on([target for target in KERNELS if target.real])
@pytest.mark.parametrize("before", [None, 70])
def test_sequences_longer_than_the_kernels_own_blocks(target, before):
    padding = (torch.arange(640) < torch.tensor([[0], [530]]))[:, None, None].to(target.device)
    for tensor in (None, padding):
        inputs = target.inputs(600, 640, heads=1, kv_heads=1)
        assert_matches(target, inputs, AttentionMask(tensor, before, after=0))


@on(KERNELS)
@pytest.mark.parametrize("mask", [None, AttentionMask(after=0)], ids=["full", "causal"])
def test_any_strides(target, mask):
    views = [
        lambda s: target.randn(2, s, 4, 8).transpose(0, 1),
        lambda s: target.randn(s, 2, 4, 3, 8)[:, :, :, 1],
        lambda s: target.randn(s, 2, 8, 4).mT,
        lambda s: target.randn(s, 2, 4, 11)[..., 3:],
        lambda s: target.randn(1, 1, 4, 8).expand(s, 2, 4, 8),
    ]
    for view in views:
        assert_matches(target, [view(s).requires_grad_() for s in (5, 7, 7)], mask)
    transposed = AttentionMask(target.randn(2, 1, 7, 5).mT)
    assert_matches(target, target.inputs(5, 7), transposed)


@on(TARGETS)
@pytest.mark.parametrize("after", [None, 0])
def test_huge_values_in_padded_slots_change_nothing(target, after):
    padding = (torch.arange(7) >= torch.tensor([[7], [3]])).to(target.device)
    mask = AttentionMask(padding[:, None, None], after=after)
    q, k, v = target.inputs(7, 7)
    dirty = (x.masked_fill(padding.T[..., None, None], 1e4) for x in (k, v))
    outs = attention(q, k, v, mask), attention(q, *dirty, mask)
    upstream = target.randn(*q.shape)
    clean, soiled = ([out, *torch.autograd.grad(out, (q, k, v), upstream)] for out in outs)
    torch.testing.assert_close(soiled, clean)


@on(TARGETS)
@pytest.mark.parametrize("hide", [True, -1e4, torch.finfo(torch.float32).min, -torch.inf])
def test_boolean_and_additive_masks_hide_the_same_keys(target, hide):
    q, k = target.randn(1, 1, 1, 8) * 0, target.randn(4, 1, 1, 8)
    v = torch.tensor([1, 3, 100, 100]).view(4, 1, 1, 1).expand(4, 1, 1, 8).to(k)
    tensor = torch.tensor([[[[False, False, hide, hide]]]], device=target.device)
    target.assert_close(attention(q, k, v, AttentionMask(tensor)), torch.full(q.shape, 2))


@on(TARGETS)
def test_a_row_of_finite_minima_is_not_hidden(target):
    q, k, v = target.inputs(2, 4)
    lowest = torch.full((1, 1, 1, 4), torch.finfo(torch.float32).min, device=target.device)
    mask = AttentionMask(lowest)
    target.assert_close(attention(q * 0, k, v, mask), attention_written_out(q * 0, k, v))


@on(KERNELS)
@pytest.mark.parametrize(
    "sizes", [(0, 5, 2, 4, 2), (3, 0, 2, 4, 2), (3, 5, 0, 4, 2), (3, 5, 2, 0, 0), (3, 5, 2, 0, 1)]
)
def test_empty_axes_give_zeros_and_save_and_unpack_like_any_other_rank(target, sizes):
    inputs, events = target.inputs(*sizes), []
    bias = target.randn(1, 1, 1, sizes[1])
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: events.append("save") or x, lambda x: events.append("unpack") or x
    ):
        out = attention(*inputs, AttentionMask(bias, after=0))
    assert set(events) == {"save"}
    grads = torch.autograd.grad(out.sum(), inputs)
    assert "unpack" in events
    for actual, like in zip((out, *grads), (inputs[0], *inputs), strict=True):
        assert torch.equal(actual, torch.zeros_like(like))


@on([CPU, *both("npu", torch.float32), *both("cuda", torch.float32)])
@pytest.mark.parametrize("sk", [5, 7])
def test_autocast_casts_mixed_inputs(target, sk):
    q, k, v = target.inputs(5, sk)
    mask = AttentionMask(after=0)
    with torch.autocast(q.device.type, torch.bfloat16):
        out = attention(q, k.bfloat16(), v, mask)
    assert torch.equal(out, attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("sq", "parts"),
    [
        (2048, {}),
        (2048, {"after": 0}),
        (1500, {"after": 0}),
        (2500, {"after": 0}),
        (2048, {"before": 64, "after": 0}),
        (2048, {"after": 0, "segments": ((0, 900, 901, 2048),) * 2}),
    ],
)
def test_the_cpu_builds_nothing_quadratic(sq, parts, padded):
    padding = (torch.arange(2048) >= 2000).view(1, 1, 1, -1) if padded else None
    inputs = CPU.inputs(sq, 2048, batch=1, heads=1, kv_heads=1)
    with Operators() as seen:
        attention(*inputs, AttentionMask(padding, **parts)).sum().backward()
    assert seen.largest <= 256 * (256 + 64)  # one strip of the window


@pytest.mark.parametrize("mask", [None, AttentionMask(after=0)], ids=["full", "causal"])
def test_the_plain_cpu_path_is_one_operator_and_no_copy(mask):
    q, k, v = CPU.randn(2, 9, 3, 4, 8).transpose(0, 1).unbind(2)
    with Operators() as seen:
        attention(q, k, v, mask)
    assert seen.names == ["_scaled_dot_product_flash_attention_for_cpu.default"]


@on([NPU])
@pytest.mark.parametrize("after", [None, 0])
@pytest.mark.parametrize(("windows", "batch", "packs"), [(2500, 1, 3), (600, 2, 2)])
def test_the_npu_gets_many_sequences_in_packs(target, after, windows, batch, packs):
    bounds = (0, *accumulate(1 + index % 2 for index in range(windows)))
    q, k, v = target.inputs(bounds[-1], bounds[-1], batch, 1, 1)
    out = attention(q, k, v, AttentionMask(after=after, segments=(bounds, bounds)))
    assert [call.input_layout for call in target.calls] == ["TND"] * packs
    # Every three tokens are two windows. As samples, they are quick to write out.
    triples = (x.unflatten(0, (-1, 3)).transpose(0, 1).flatten(1, 2) for x in (out, q, k, v))
    mask = AttentionMask(after=after, segments=((0, 1, 3),) * 2)
    target.assert_close(next(triples), attention_written_out(*triples, mask))


@on([NPU])
@pytest.mark.parametrize("limits", [(6, 1000), (1000, 14)], ids=["sequences", "tokens"])
def test_packs_of_any_segments_keep_the_npus_limits(target, monkeypatch, limits):
    monkeypatch.setattr(npu.FUSION, "pack_limits", limits)
    rng = random.Random(0)
    for _ in range(20):
        queries = random_bounds(rng, 30, 12)
        keys = rng.choice([queries, random_bounds(rng, 30, 12)])
        band = rng.choice([(None, None), (None, 0), (2, 0), (1, 3)])
        assert_matches(target, target.inputs(30, 30), AttentionMask(None, *band, (queries, keys)))
    packed = [call for call in target.calls if call.input_layout == "TND"]
    assert max(len(call.actual_seq_qlen) for call in packed) <= limits[0]
    assert max(len(x) for call in packed for x in (call.query, call.key)) <= limits[1]


@pytest.mark.parametrize("kernel", [npu.FUSION, cpu.FLASH], ids=["npu", "cpu"])
def test_planning_visits_each_segment_a_few_times(monkeypatch, kernel):
    visits, check = [], masks._check_segments
    monkeypatch.setattr(masks, "_check_segments", lambda *s: visits.append(len(s[0])) or check(*s))
    bounds = tuple(range(0, 10_001, 2))
    mask = AttentionMask(after=0, segments=(bounds, bounds))
    crop = tiling.crop
    monkeypatch.setattr(
        tiling, "crop", lambda m, *box: visits.append(len((m.segments or [()])[0])) or crop(m, *box)
    )
    tiling.plan_strips(kernel, mask, 10_000, 10_000, 1)
    assert sum(visits) < 10 * len(bounds)


def test_the_profiler_shows_the_kernel():
    with torch.autograd.profiler.profile() as profile:
        attention(*CPU.inputs(3, 5), AttentionMask(after=0)).sum().backward()
    assert {"cpu_flash", "cpu_flash_backward"} <= {event.name for event in profile.function_events}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.zeros(5, 2, 3, 8), "v": torch.zeros(5, 2, 3, 8)}, r"Nk dividing N.*2, 3, 8"),
        ({"v": torch.zeros(4, 2, 2, 8)}, r"\[5, 2, 2, 8\] and \[4, 2, 2, 8\]"),
        ({"q": torch.zeros(3, 2, 32)}, r"\[3, 2, 32\]"),
        ({"q": torch.zeros(3, 2, 4, 8).half()}, "torch.float16, torch.float32"),
        ({"mask": AttentionMask(torch.zeros(2, 1, 1, 4))}, r"\[2, 1, 1, 4\].*3 or 1, 5\]"),
        ({"mask": AttentionMask(segments=((0, 3), (0, 4)))}, "key 4.*5 keys"),
        ({"mask": torch.zeros(2, 1, 1, 5)}, r"AttentionMask\(tensor\)"),
        ({"layout": "bsh"}, "'bsh' is unknown"),
        ({"dropout": 1.0}, "below 1"),
    ],
)
def test_wrong_calls_name_the_values(change, message):
    arguments = dict(zip("qkv", CPU.inputs(3, 5), strict=True)) | change
    with pytest.raises((ValueError, TypeError), match=message):
        attention(**arguments)
