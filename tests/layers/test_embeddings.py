"""The ported embeddings against their formulas, under MindSpeed-MM's state-dict keys."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mindspeed_mm.models.common import embeddings as e
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.communications import (
    cal_split_sizes,
    split_forward_gather_backward,
)
from mindspeed_mm.models.common.embeddings.patch_embeddings import VideoPatch2D, VideoPatch3D
from mindspeed_mm.models.common.embeddings.pos_embeddings import (
    PositionEmbedding,
    RoPE3DSORA,
    RoPE3DStepVideo,
    Rotary3DPositionEmbedding,
)
from mindspeed_mm.models.common.embeddings.time_embeddings import timestep_embedding
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.random import set_random_seed
from mindspeed_mm.testing import assert_matches_one_device, run_ranks
from tests.devices import EXACT

assert_close = partial(torch.testing.assert_close, rtol=1e-10, atol=1e-10)
randn = partial(torch.randn, dtype=torch.float64)
doubles = partial(torch.tensor, dtype=torch.float64)
TIMES = doubles([17.5, 937])


def points(*sizes):
    return list(itertools.product(*map(range, sizes)))


def waves(position, width, order=(math.sin, math.cos), base=1e4):
    return [f(position / base ** (i / width)) for f in order for i in range(0, width, 2)]


def features(times, width, base=1e4):
    return doubles([waves(t, width, (math.cos, math.sin), base) for t in times.tolist()])


def keys(*layers):
    return {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def two(w, first, second, x, activation=F.silu):
    return linear(w, second, activation(linear(w, first, x)))


def same_gradients(actual, expected, leaves):
    assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in (actual, expected)))


def check(layer, expected_keys, call, formula, *inputs):
    layer.double()
    assert set(layer.state_dict()) == expected_keys
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.4)
    inputs = [x.requires_grad_() for x in inputs]
    expected = formula(layer.state_dict(keep_vars=True), *inputs)
    same_gradients(call(layer, *inputs), expected, [*inputs, *layer.parameters()])


def by_frame(w, x):
    frames = [F.conv2d(frame, w["proj.weight"], w["proj.bias"], 2) for frame in x.unbind(2)]
    return torch.stack(frames, 1).flatten(3).transpose(2, 3)


def test_patches_of_frames_are_a_convolution():
    x, proj = randn(2, 3, 4, 7, 11), keys("proj")

    def formula(w, x):
        return by_frame(w, x).flatten(1, 2)

    check(e.PatchEmbed2D(2, 3, 9), proj, lambda m, x: m(x), formula, x)
    check(VideoPatch2D(3, 9, 2), proj, lambda m, x: m(x, None, rope_T=4)[0], formula, x)


@pytest.mark.parametrize("flatten", [True, False])
def test_3d_patches_are_a_padded_convolution(flatten):
    def formula(w, x):
        y = F.conv3d(F.pad(x, (0, 1, 0, 2, 0, 1)), w["proj.weight"], w["proj.bias"], (2, 3, 4))
        y = F.layer_norm(y.movedim(1, -1), [9], w["norm.weight"], w["norm.bias"])
        return y.flatten(1, 3) if flatten else y.movedim(-1, 1)

    layer = e.PatchEmbed3D((2, 3, 4), 3, 9, nn.LayerNorm, flatten)
    check(layer, keys("proj", "norm"), lambda m, x: m(x), formula, randn(2, 3, 5, 10, 19))


def test_linear_3d_patches_are_a_convolution():
    def formula(w, x):
        y = F.conv3d(x, w["proj.weight"].view(9, 3, 2, 3, 4), w["proj.bias"], (2, 3, 4))
        return y.flatten(2).transpose(1, 2)

    layer, x = VideoPatch3D(3, 9, (2, 3, 4)), randn(2, 3, 4, 9, 20)
    check(layer, keys("proj"), lambda m, x: m(x, 0, rope_T=2, rope_W=5)[0], formula, x)


def video_layer():
    options = {"interpolation_scale": (2, 3), "interpolation_scale_t": 1.5, "layer_norm": True}
    return e.VideoPatchEmbed2D(13, 8, 12, 2, 2, 3, 8, **options)


@pytest.mark.parametrize("part", [0, 1], ids=["video", "images"])
def test_positions_of_a_video_are_stretched_to_the_base_size(part):
    def formula(w, x):
        plane = [waves(c * 6 / 5 / 3, 4) + waves(r * 4 / 3 / 2, 4) for r, c in points(3, 5)]
        times = doubles([waves(t * 7 / 4 / 1.5, 8) for t in (0, 1, 2, 3, 0, 0)])
        y = F.layer_norm(by_frame(w, x), [8], eps=1e-6) + doubles(plane) + times[:, None]
        return y[:, 4:].flatten(0, 1) if part else y[:, :4].flatten(1, 2)

    check(video_layer(), keys("proj"), lambda m, x: m(x, 4)[part], formula, randn(2, 3, 6, 6, 10))


def test_a_lone_frame_is_an_image_unless_it_is_a_shard():
    layer, x = video_layer().double(), randn(2, 3, 4, 6, 10)
    video, image = layer(x[:, :, :1], 1)
    assert video is None
    assert_close(image, layer(x, 4)[0][:, :15])
    video, image = layer(x[:, :, 2:3], 1, first_frame=2, total_frames=4)
    assert image is None
    assert_close(video, layer(x, 4)[0][:, 30:45])


@pytest.mark.parametrize("frames", [4, 6], ids=["stored", "computed"])
def test_patches_with_one_table_for_the_video(frames):
    def formula(w, x):
        table = [
            waves(t / 3, 4) + waves(c / 2, 6) + waves(r / 2, 6) for t, r, c in points(frames, 5, 3)
        ]
        return (by_frame(w, x.transpose(1, 2)) + doubles(table).view(frames, 15, 16)).flatten(0, 1)

    scales = {"interpolation_scale": 2, "time_interpolation_scale": 3}
    parallel = ParallelContext.single_device(params_dtype=torch.float64)
    layer = e.PatchEmbed2D_3DsincosPE(6, 10, 4, 1, 2, 3, 16, **scales, parallel=parallel)
    x = randn(2, frames, 3, 6, 10)
    check(layer, keys("proj") | {"pos_embed"}, lambda m, x: m(x), formula, x)


def test_sincos_tables():
    line = [[0] * 6] * 2 + [waves(i * 7 / 5 / 2, 6) for i in range(5)]
    assert_close(doubles(e.get_1d_sincos_pos_embed(6, 5, True, 2, 2.0, 7)), doubles(line))
    plane = doubles([waves(c * 7 / 5 / 2, 4) + waves(r * 7 / 3 / 2, 4) for r, c in points(3, 5)])
    assert_close(doubles(e.get_2d_sincos_pos_embed(8, (3, 5), False, 0, (2, 2), (7, 7))), plane)
    assert_close(e.PositionEmbedding2D(8)(randn(1), 3, 5, 2.0, 7), plane[None])
    cube = [waves(c / 4, 4) + waves(r / 3, 4) + waves(t / 2, 4) for r, c, t in points(3, 5, 2)]
    table = e.get_3d_sincos_pos_embed(12, (2, 3, 5), interpolation_scale=(2, 3, 4))
    assert_close(doubles(table), doubles(cube))
    stored = PositionEmbedding(3, 8)
    assert set(stored.state_dict()) == {"pos_embed"}
    assert_close(stored(torch.tensor([5])), torch.tensor([waves(2, 4) + waves(1, 4)]))


def rotated(x, positions, widths, interleaved=False, base=1e4):
    """Rotate `[s, b, h, e]` by one explicit matrix for each position."""
    matrices = torch.zeros(len(x), sum(widths), sum(widths), dtype=x.dtype)
    for matrix, position in zip(matrices, positions, strict=True):
        for axis, width in enumerate(widths):
            for pair in range(width // 2):
                i = sum(widths[:axis]) + (2 * pair if interleaved else pair)
                j = i + (1 if interleaved else width // 2)
                angle = position[axis] / base ** (2 * pair / width)
                matrix[i, i] = matrix[j, j] = math.cos(angle)
                matrix[i, j], matrix[j, i] = -math.sin(angle), math.sin(angle)
    return torch.einsum("sij,sbhj->sbhi", matrices, x)


def rope_case(name):
    """Return a rope, its table for two samples, and its formula."""
    grid, size = points(3, 3, 5), (2, torch.tensor(3), 3, 5, "cpu")
    if name == "cogvideox":
        rope = Rotary3DPositionEmbedding(4, 6, 3, 7, 16, 2, theta=50).double()
        return rope, rope(3, 3, 5), ([(0, 0, 0)] * 2 + grid, (4, 6, 6), True, 50)
    if name == "stepvideo":
        rope = RoPE3DStepVideo([8, 4, 2], 50)
        return rope, rope(*size, dtype=torch.float64), (grid, (8, 4, 2), False, 50)
    rope, grid = RoPE3DSORA(12, 50, (2, 3, 4)), [(t / 2, r / 3, c / 4) for t, r, c in grid]
    return rope, rope(*size, dtype=torch.float64), (grid, (4, 4, 4), False, 50)


ROPES = ["cogvideox", "stepvideo", "sora"]


@pytest.mark.parametrize("name", ROPES)
def test_ropes_rotate_by_their_formula(name):
    rope, table, formula = rope_case(name)
    x = randn(len(table), 2, 3, table.shape[-1], requires_grad=True)
    same_gradients(rope.apply_rotary_pos_emb(x, table), rotated(x, *formula), x)
    assert not rope.state_dict()


def attend_with_each_rope(parallel):
    for name in ROPES:
        torch.manual_seed(0)
        rope, table, formula = rope_case(name)
        width = table.shape[-1]
        layer = ParallelAttention(7, None, 4, 4 * width, rope=rope).double()
        shapes = {f"proj_{role}.weight": (4 * width, 7) for role in "qkv"}
        w = {key: randn(shape) / 2 for key, shape in shapes.items()}
        w["proj_out.weight"] = randn(7, 4 * width)
        layer.load_state_dict(w)
        x = randn(len(table), 2, 7, requires_grad=True)
        q, k, v = ((x @ w[key].T).unflatten(2, (4, width)) for key in shapes)
        scores = torch.einsum("sbhe,tbhe->bhst", rotated(q, *formula), rotated(k, *formula))
        mixed = torch.einsum("bhst,tbhe->sbhe", (scores / width**0.5).softmax(-1), v)
        sizes = cal_split_sizes(len(table), parallel.cp_size)
        table = split_forward_gather_backward(table, parallel.cp_pg, 0, split_sizes=sizes)
        y = layer(parallel.split_sequence(parallel.replicated_input(x), 0), rotary_pos_emb=table)
        same_gradients(parallel.gather_sequence(y, 0), mixed.flatten(2) @ w["proj_out.weight"].T, x)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_ropes_serve_attention_with_a_table_split_over_cp(tp):
    run_ranks(attend_with_each_rope, tp=tp, cp=2)


def test_cogvideox_learns_positions_and_keeps_its_angles_wide():
    rope = Rotary3DPositionEmbedding(4, 6, 3, 7, 16, 2, learnable_pos_embed=True).bfloat16()
    assert {k: v.shape for k, v in rope.state_dict().items()} == {"pos_embedding": (1, 74, 7)}
    assert rope.position_embedding_forward(None, seq_length=9).shape == (1, 11, 7)
    assert rope(1, 2, 3).dtype == torch.float32
    with pytest.raises(ValueError, match="75 tokens exceed the 74"):
        rope.position_embedding_forward(None, seq_length=73)


def test_nd_tables():
    cos, sin = e.get_nd_rotary_pos_embed([4, 6], (3, 5), 50, [2, 3], 0.5, dtype=torch.float64)
    angles = [
        [r / 2 / (50 * 2**2) ** (i // 2 / 2) for i in range(4)]
        + [c / 2 / (50 * 3**1.5) ** (i // 2 / 3) for i in range(6)]
        for r, c in points(3, 5)
    ]
    assert_close((cos, sin), (doubles(angles).cos(), doubles(angles).sin()))


@pytest.mark.parametrize("layout", ["SBH", "BSH"])
def test_rope3d_rotates_a_video_at_its_drawn_place(layout):
    torch.manual_seed(0)
    getter = e.PositionGetter3D(2, 40, 50, True, layout)
    assert getter(6, 2, 3, 5, "cpu", training=False)[1:] == ((0, 0, 0), (2, 3, 5))
    positions = getter(6, 2, 3, 5, "cpu")
    first, top, left = positions[1]
    assert (first, top > 0, left > 0) == (0, True, True)
    tables = e.RoPE3D(50, interpolation_scale_thw=(2, 3, 4))(16, positions, "cpu", torch.float64)
    x, dim = randn(30, 6, 3, 16, requires_grad=True), layout.index("S")
    grid = [(t / 2, (top + r) / 3, (left + c) / 4) for t, r, c in points(2, 3, 5)]
    actual = e.apply_rotary_emb(x.movedim(0, dim), tables).movedim(dim, 0)
    same_gradients(actual, rotated(x, grid, (4, 6, 6), base=50), x)


def test_timestep_embedders():
    odd = timestep_embedding(TIMES, 7, 50, dtype=torch.float64)
    assert_close(odd, F.pad(features(TIMES, 6, 50), (0, 1)))
    assert timestep_embedding(TIMES, 3, repeat_only=True).tolist() == [[17.5] * 3, [937] * 3]
    names = ("time_embed.0", "time_embed.2")
    formula = lambda w: two(w, *names, features(TIMES, 6, 50))  # noqa: E731
    check(e.TimeStepEmbedding(6, 9, 50), keys(*names), lambda m: m(TIMES), formula)
    mlp = ("mlp.0", "mlp.2")
    check(
        e.TimestepEmbedder(9, 6),
        keys(*mlp),
        lambda m: m(TIMES, time_factor=3),
        lambda w: two(w, *mlp, features(3 * TIMES, 6)),
    )
    check(
        e.SizeEmbedder(9, 6),
        keys(*mlp),
        lambda m: m(torch.tensor([[3, 5], [7, 11]]), 4),
        lambda w: two(w, *mlp, features(doubles([3, 5, 7, 11] * 2), 6)).view(4, 18),
    )


def test_text_embedders():
    pair = ("linear_1", "linear_2")
    formula = lambda w, x: two(w, *pair, x, torch.tanh)  # noqa: E731
    check(e.TextProjection(5, 9, nn.Tanh), keys(*pair), lambda m, x: m(x), formula, randn(2, 3, 5))
    time, text = ([f"{part}_embedder.{name}" for name in pair] for part in ("timestep", "text"))
    check(
        e.CombinedTimestepTextProjEmbeddings(6, 9, 5),
        keys(*time, *text),
        lambda m, x: m(TIMES, x),
        lambda w, x: two(w, *time, features(TIMES, 6)) + two(w, *text, x),
        randn(2, 5),
    )


def test_forced_drops_replace_the_condition():
    forced, pair = torch.tensor([0, 1]), ("y_proj.fc1", "y_proj.fc2")

    def formula(w, x):
        x = torch.stack([x[0], w["y_embedding"][None]])
        return two(w, *pair, x, partial(F.gelu, approximate="tanh"))

    layer, names = e.CaptionEmbedder(5, 9, 0.0, token_num=3), keys(*pair) | {"y_embedding"}
    check(layer, names, lambda m, x: m(x, False, forced), formula, randn(2, 1, 3, 5))
    check(
        e.LabelEmbedder(7, 9, 0.1),
        {"embedding_table.weight"},
        lambda m: m(torch.tensor([3, 4]), False, forced),
        lambda w: w["embedding_table.weight"][[3, 7]],
    )


def test_random_drops_are_those_of_the_global_batch():
    def drop(parallel):
        set_random_seed(3)
        return e.LabelEmbedder(1, 2, 0.25).token_drop(torch.zeros(400 // parallel.dp_size).long())

    [whole] = run_ranks(drop)
    assert 70 < whole.sum() < 130
    assert torch.equal(torch.cat(run_ranks(drop, dp=2)), whole)


@pytest.mark.parametrize("lengths", [None, (5, 3)])
def test_the_token_refiner(lengths):
    real = torch.arange(5) < torch.tensor(lengths or (5, 5))[:, None]
    time = ("t_embedder.time_embed.0", "t_embedder.time_embed.2")
    text = ("c_embedder.linear_1", "c_embedder.linear_2")
    blocks = [f"individual_token_refiner.blocks.{i}." for i in range(2)]
    parts = ["adaLN_modulation.1", "norm1", "norm2", "mlp.fc1", "mlp.fc2"]
    parts += [f"self_attn_{name}" for name in ("qkv", "q_norm", "k_norm", "proj")]

    def formula(w, x):
        def norm(name, x):
            return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-6)

        mean = torch.stack([sample[kept].mean(0) for sample, kept in zip(x, real, strict=True)])
        condition = two(w, *time, features(TIMES, 6)) + two(w, *text, mean)
        seen = real[:, None, :, None] & real[:, None, None, :]
        seen[..., 0] = True
        x = linear(w, "input_embedder", x)
        for b in blocks:
            gates = linear(w, b + "adaLN_modulation.1", F.silu(condition)).view(2, 2, 1, 12)
            qkv = linear(w, b + "self_attn_qkv", norm(b + "norm1", x))
            q, k, v = qkv.view(2, 5, 3, 3, 4).permute(2, 0, 3, 1, 4)
            scores = norm(b + "self_attn_q_norm", q) @ norm(b + "self_attn_k_norm", k).mT / 2
            mixed = (scores.masked_fill(~seen, -math.inf).softmax(-1) @ v).transpose(1, 2)
            x = x + gates[:, 0] * linear(w, b + "self_attn_proj", mixed.flatten(2))
            x = x + gates[:, 1] * two(w, b + "mlp.fc1", b + "mlp.fc2", norm(b + "norm2", x))
        return x

    layer, x = e.SingleTokenRefiner(7, 12, 6, 3, 2, 1.5, qk_norm=True).double(), randn(2, 5, 7)
    assert_close(layer(x, TIMES), layer.input_embedder(x))  # the gates start shut
    names = keys("input_embedder", *time, *text, *(b + part for b in blocks for part in parts))
    check(layer, names, lambda m, x: m(x, TIMES, lengths and real.long()), formula, x)


@pytest.mark.slow
def test_the_refiners_dropout_is_that_of_one_device():
    build = partial(e.SingleTokenRefiner, 7, 12, 6, 3, 1, mlp_drop_rate=0.4)
    inputs = (torch.randn(2, 5, 7), torch.tensor([3, 9]))
    assert_matches_one_device(build, inputs, {}, **EXACT, tp=2, cp=2)


@pytest.mark.slow
def test_a_meta_build_is_filled():
    with torch.device("meta"):
        table = e.PatchEmbed2D_3DsincosPE(4, 4, embed_dim=16)
        rope = Rotary3DPositionEmbedding(2, 2, 2, 4, 16, 1, learnable_pos_embed=True)
        refiner, stored = e.SingleTokenRefiner(7, 12, 6, 3, 1), PositionEmbedding(3, 8)
        model = nn.ModuleList([table, rope, refiner, stored, e.CaptionEmbedder(5, 9, 0.1)])
    ParallelContext.single_device().materialize(model)
    assert_close(table.pos_embed, e.PatchEmbed2D_3DsincosPE(4, 4, embed_dim=16).pos_embed)
    assert_close(stored.pos_embed, PositionEmbedding(3, 8).pos_embed)
    assert not refiner.individual_token_refiner.blocks[0].adaLN_modulation[1].weight.any()
    assert rope(1, 2, 2).device.type == "cpu"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Rotary3DPositionEmbedding(2, 2, 2, 4, 16, 1, rot_v=True), "rot_v=True"),
        (lambda: RoPE3DSORA(9), "head_dim=9 .* multiple of 6"),
        (lambda: RoPE3DSORA(6).apply_rotary_pos_emb(randn(4, 1, 1, 6), randn(5, 1, 1, 6)), "shard"),
        (lambda: e.RoPE3D(F0=2), "F0=2"),
        (lambda: e.PositionGetter3D(2, 2, 2, True)(1, 3, 1, 1, "cpu"), "Raise max_t"),
        (lambda: e.apply_rotary_emb(randn(4, 1, 1, 6), [randn(5, 1, 1, 2)] * 6), "do not fit"),
        (lambda: e.get_1d_sincos_pos_embed(4, 3, cls_token=True), "disagree"),
        (lambda: e.get_nd_rotary_pos_embed([2, 2], [3, 3], 50, [1, 1, 1]), "each of 2 axes"),
        (lambda: e.VideoPatchEmbed2D(flatten=False), "flatten=False"),
        (lambda: video_layer()(torch.randn(1, 3, 2, 2, 2), 3), "input's 2 frames"),
        (lambda: VideoPatch3D(1, 2, (1, 1, 1))(randn(1, 1, 2, 3, 4), 0, rope_H=4), "rope_H=4"),
        (lambda: e.SizeEmbedder(4)(randn(2), 3), "batch of 3"),
        (lambda: e.CaptionEmbedder(5, 9, 0.1)(randn(2, 1, 3, 5), True), "token_num"),
        (lambda: e.LabelEmbedder(3, 4, 0)(TIMES.long(), False, TIMES), "dropout_prob=0"),
        (lambda: e.SingleTokenRefiner(7, 12, 6, 5, 1), "heads_num=5"),
        (lambda: e.SingleTokenRefiner(7, 6, 6, 3, 1)(randn(2, 5, 7), TIMES, TIMES), "its mask"),
    ],
)
def test_what_cannot_be_done_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
