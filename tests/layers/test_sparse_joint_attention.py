from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.models.common.attention import (
    MultiHeadSparseAttentionSBH,
    MultiHeadSparseMMAttentionSBH,
)
from mindspeed_mm.parallel import Schedule
from mindspeed_mm.testing import assert_matches_one_device, run_ranks
from tests.layers.diffusion_layouts import LAYOUTS
from tests.layers.test_sparse_attention import regrouped

HEADS, WIDTHS = 3, (4, 6, 6)


def build(n=2, grouped=False, **options):
    options = {"qk_norm": "rms_norm", "proj_qkv_bias": True} | options
    layer = MultiHeadSparseMMAttentionSBH(
        10, None, HEADS, 16, 7, sparse1d=n > 1, sparse_n=n, sparse_group=grouped, **options
    )
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer.double()


def draw(length, words):
    angles = [torch.randn(length, 2, 1, width // 2).double().tile(2) for width in WIDTHS]
    tables = [table for angle in angles for table in (angle.cos(), angle.sin())]
    return torch.randn(length, 2, 10).double(), torch.randn(words, 2, 7).double(), tables


def written_out(weights, video, text, tables, hidden, groups):
    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def heads(name, x):
        x = linear(name, x).unflatten(2, (HEADS, 16))
        if name.endswith("v"):
            return x
        x = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weights[f"norm_{name}.weight"]
        if name.startswith("added"):
            return x
        turned = []
        for part, cos, sin in zip(x.split(WIDTHS, -1), tables[::2], tables[1::2], strict=True):
            first, second = part.chunk(2, -1)
            turned.append(part * cos + torch.cat([-second, first], -1) * sin)
        return torch.cat(turned, -1)

    q, k, v = (
        torch.cat([heads(f"proj_{x}", video), heads(f"added_proj_{x}", text)]) for x in "qkv"
    )
    scores = (torch.einsum("sbhe,tbhe->bhst", q, k) / 4).masked_fill(hidden[:, None], -torch.inf)
    of_video, of_text = 0, 0
    for member in groups:
        seen = torch.cat([member, torch.ones(len(text), dtype=torch.bool)])
        probabilities = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        out = torch.einsum("bhst,tbhe->sbhe", probabilities, v).flatten(2)
        of_video = of_video + out[: len(video)] * member[:, None, None]
        of_text = of_text + out[len(video) :] / len(groups)
    if "added_proj_out.weight" in weights:
        of_text = linear("added_proj_out", of_text)
    return linear("proj_out", of_video), of_text


@pytest.mark.parametrize(
    ("length", "n", "grouped", "last"),
    [(11, 1, False, False), (16, 2, False, True), (23, 3, True, False), (3, 4, False, False)],
)
def test_it_follows_its_formula(length, n, grouped, last):
    torch.manual_seed(0)
    layer, (video, text, tables) = build(n, grouped, context_pre_only=last), draw(length, 5)
    weights = dict(layer.named_parameters())
    leaves = [video.requires_grad_(), text.requires_grad_(), *weights.values()]
    groups = torch.arange(length) // (n if grouped else 1) % n == torch.arange(n)[:, None]
    keys, pairs = torch.rand(2, length + 5) < 0.3, torch.rand(2, length + 5, length + 5) < 0.3
    keys[:, -1] = pairs[..., -1] = False
    by_group = torch.cat([regrouped(keys[:, :length], n, grouped), keys[:, length:].tile(n, 1)], 1)
    square = by_group[:, None, None].repeat(1, 1, by_group.shape[1], 1)  # as Open-Sora-Plan's
    keys = keys[:, None]
    for mask, hidden in [(None, keys & False), (keys, keys), (square, keys), (pairs, pairs)]:
        actual = layer(video, text, length, 1, 1, mask, tables)
        expected = written_out(weights, video, text, tables, hidden, groups)
        assert_close(actual, expected)
        upstream = [torch.randn_like(x) for x in expected]
        assert_close(*(torch.autograd.grad(out, leaves, upstream) for out in (actual, expected)))


class WithTables(nn.Module):
    def __init__(self, *args, **options):
        super().__init__()
        self.layer = build(*args, **options)

    def forward(self, video, text, table, mask, length):
        tables = table.split([width for width in WIDTHS for _ in "cs"], -1)
        return self.layer(video, text, length, 1, 1, mask, tables)


MORE = {
    "overlap": {"tp": 2, "cp": 2, "schedule": Schedule(overlap=True)},
    "recomputed": {"cp": 2, "schedule": Schedule(overlap=True, recompute_head_groups=True)},
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if x == "ring2" else pytest.mark.slow) for x in LAYOUTS | MORE],
)
def test_it_matches_one_device(name):
    def check():
        cases = [(23, 5, 2, True, True), (31, 7, 3, False, False), (3, 1, 2, True, False)]
        for length, words, n, grouped, last in [*cases, (11, 5, 1, False, True)]:
            video, text, tables = draw(length, words)
            mask = None if n == 3 else torch.rand(2, length + words, length + words) < 0.3
            assert_matches_one_device(
                partial(WithTables, n, grouped, context_pre_only=last, dropout=0.2),
                (video, text, torch.cat(tables, -1), mask, length),
                {0: 0, 1: 0, 2: (0, "cp")},
                constants=[2],
            )

    run_ranks(lambda _: check(), **(LAYOUTS | MORE)[name])


def test_it_has_upstreams_keys():
    linears = [f"{stream}proj_{x}" for stream in ("", "added_") for x in ("q", "k", "v", "out")]
    norms = [f"norm_{stream}proj_{x}" for stream in ("", "added_") for x in "qk"]
    keys = {f"{name}.{kind}" for name in linears + norms for kind in ("weight", "bias")}
    assert set(build(qk_norm="fp32_layer_norm").state_dict()) == keys
    bare = build(elementwise_affine=False, context_pre_only=True).state_dict()
    assert set(bare) == {key for key in keys if not key.startswith(("norm", "added_proj_out"))}


def test_it_refuses_what_it_cannot_do():
    layer, (video, text, tables) = build(), draw(8, 3)
    with pytest.raises(ValueError, match="is_cross_attn=True"):
        build(is_cross_attn=True)
    with pytest.raises(ValueError, match="sum to head_dim=16"):
        layer(video, text, 8, 1, 1, None, tables[:4])
    with pytest.raises(ValueError, match="frames=3"):
        layer(video, text, 3, 1, 1)
    with pytest.raises(ValueError, match="no stages"):
        layer.function_before_core_attention(video)
    layer.core_attention_flash = nn.Identity()
    with pytest.raises(ValueError, match="no stages"):
        layer(video, text, 8, 1, 1)


def test_the_stages_of_sparse_attention_take_upstreams_calls():
    def check(parallel):
        layer = MultiHeadSparseAttentionSBH(12, None, 3, 12, sparse1d=True, sparse_n=2).double()
        x = parallel.split_sequence(torch.randn(14, 2, 12).double(), 0)
        grid, mask = {"frames": 1, "height": 1, "width": 14}, torch.rand(4, 1, 8, 8) < 0.3
        qkv = layer.function_before_core_attention(x, **grid, rotary_pos_emb=None)
        out = layer.function_core_attention(*qkv, mask)
        out = layer.function_after_core_attention(out, **grid, dtype=x.dtype)
        assert_close(out, layer(x, mask=mask))
        assert layer._is_as_shipped()  # so forward still overlaps
        layer.function_core_attention = print
        with pytest.raises(ValueError, match="Override core_attention_flash"):
            layer(x)

    run_ranks(check, tp=2)


@pytest.mark.slow
def test_it_compiles_into_one_graph():
    layer, (video, text, tables) = build(), draw(7, 3)
    inputs = video, text, 7, 1, 1, None, tables
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(*inputs), layer(*inputs))
