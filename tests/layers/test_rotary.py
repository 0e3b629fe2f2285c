import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb, get_1d_rotary_pos_embed
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from mindspeed_mm.models.common.rotary import RotaryEmbedding
from tests.stand_ins import stand_in

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.5},
    YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    YARN,
    YARN | {"truncate": False, "beta_fast": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5},
    YARN | {"attention_factor": 1.3, "beta_slow": 2.0},
]


def turned(x, first, second, angles):
    """Multiply the complex numbers x[first] + i x[second] by exp(i angles)."""
    product = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles[:, :, None])
    result = torch.empty_like(x)
    result[..., first], result[..., second] = product.real, product.imag
    return result


def frequencies(width, theta=1e4):
    return theta ** -(torch.arange(0, width, 2).double() / width)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_scaled_frequencies_match_transformers(scaling):
    parameters = scaling | {"rope_theta": 5e3}
    config = LlamaConfig(head_dim=32, max_position_embeddings=1024, rope_parameters=parameters)
    x, positions = torch.randn(2, 9, 3, 32), torch.randint(200, (2, 9))
    expected, _ = apply_rotary_pos_emb(x, x, *LlamaRotaryEmbedding(config)(x, positions), 2)
    rope = RotaryEmbedding(32, 5e3, scaling=scaling)
    actual = rope.apply_rotary_pos_emb(x.transpose(0, 1), rope.table(positions.T))
    assert_close(actual.transpose(0, 1), expected, atol=1e-4, rtol=0)


def test_three_interleaved_axes_match_diffusers_at_large_positions():
    dims, ids, x = (4, 6, 6), torch.randint(10**6, (7, 3)), torch.randn(7, 2, 3, 16)
    axes = [
        get_1d_rotary_pos_embed(width, along, use_real=True, freqs_dtype=torch.float64)
        for width, along in zip(dims, ids.T, strict=True)
    ]
    cos_sin = [torch.cat(part, -1) for part in zip(*axes, strict=True)]
    expected = apply_rotary_emb(x.transpose(0, 1), cos_sin, sequence_dim=1).transpose(0, 1)
    rope = RotaryEmbedding(dims, interleaved=True, float64_angles=True)
    assert_close(rope.apply_rotary_pos_emb(x, rope.table(ids)), expected)


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({}, [0, 1, 2, 3, 4], [5, 6, 7, 8, 9]),
        ({"interleaved": True}, [0, 2, 4, 6, 8], [1, 3, 5, 7, 9]),
        ({"halves_per_axis": True}, [0, 1, 4, 5, 6], [2, 3, 7, 8, 9]),
    ],
)
def test_each_pairing_on_a_grid_is_a_complex_product(options, first, second):
    rope, x = RotaryEmbedding((4, 6), **options), torch.randn(6, 2, 3, 10).double()
    row, column = torch.arange(6)[:, None, None] // 3, torch.arange(6)[:, None, None] % 3
    angles = torch.cat([row * frequencies(4), column * frequencies(6)], -1)
    actual = rope.apply_rotary_pos_emb(x, rope.grid_table((2, 3), torch.float64))
    assert_close(actual, turned(x, first, second, angles))


def test_mrope_cuts_one_ladder_among_the_axes():
    rope, x = RotaryEmbedding(12, sections=(1, 3, 2)), torch.randn(5, 2, 3, 12).double()
    positions = torch.rand(5, 2, 3).double() * 50
    angles = positions[..., [0, 1, 1, 1, 2, 2]] * frequencies(12)
    actual = rope.apply_rotary_pos_emb(x, rope.table(positions, torch.float64))
    assert_close(actual, turned(x, slice(6), slice(6, 12), angles))


def test_alternating_sections_leave_the_spare_turns_to_the_first_axis():
    rope = RotaryEmbedding(16, sections=(4, 3, 1), alternate_sections=True)
    x, positions = torch.randn(5, 2, 3, 16).double(), torch.rand(5, 2, 3).double() * 50
    with torch.inference_mode():  # what it keeps must still serve a backward pass
        rope.table(positions, torch.float64)
    angles = positions.requires_grad_()[..., [0, 1, 2, 0, 1, 0, 0, 1]] * frequencies(16)
    actual = rope.apply_rotary_pos_emb(x, rope.table(positions, torch.float64))
    assert_close(actual, turned(x, slice(8), slice(8, 16), angles))


@pytest.mark.parametrize("float64_angles", [False, True])
def test_no_float64_or_complex_tensor_reaches_the_device(float64_angles):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_meta:
                seen.add(result.dtype)
            return result

    rope = RotaryEmbedding((4, 4), interleaved=True, float64_angles=float64_angles)
    with Watch():
        table = rope.grid_table((2, 3), device="meta")
        rope.apply_rotary_pos_emb(torch.empty(6, 1, 2, 8, device="meta"), table)
    assert seen - {torch.int64} == {torch.float32}


def test_a_traced_call_leaves_nothing_behind():
    rope = RotaryEmbedding(8)
    with FakeTensorMode():
        rope.table(torch.arange(3))
    assert_close(rope.table(torch.arange(3)), RotaryEmbedding(8).table(torch.arange(3)))


@pytest.mark.parametrize(
    ("options", "count"), [({}, 1), ({"interleaved": True}, 1), ({"halves_per_axis": True}, 2)]
)
def test_rotation_uses_the_fused_npu_operator(options, count):
    rope, x = RotaryEmbedding((4, 8), **options), torch.randn(6, 2, 3, 12)
    table = rope.grid_table((2, 3))
    with stand_in("npu") as calls:
        fused = rope.apply_rotary_pos_emb(x, table)
    assert [call.op for call in calls] == ["npu_rotary_mul"] * count
    assert_close(fused, rope.apply_rotary_pos_emb(x, table))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RotaryEmbedding(7), "dims=7 must be even"),
        (lambda: RotaryEmbedding(8, sections=(1, 2)), r"sections=\[1, 2\]"),
        (lambda: RotaryEmbedding(8, alternate_sections=True), "needs sections"),
        (lambda: RotaryEmbedding(8, sections=(1, 3), alternate_sections=True), "cannot alternate"),
        (lambda: RotaryEmbedding(8, scaling={"type": "dynamic"}), "'dynamic' is not implemented"),
        (lambda: RotaryEmbedding(8, scaling={"type": "linear"}), "missing.*'factor'"),
        (lambda: RotaryEmbedding(8, scaling=YARN | {"beta": 2}), "unexpected.*'beta'"),
        (lambda: RotaryEmbedding((4, 4)).table(torch.zeros(2, 5)), r"\[2, 5\].*\[tokens, 2\]"),
        (
            lambda: RotaryEmbedding(8).apply_rotary_pos_emb(torch.ones(3, 1, 2, 8), torch.ones(3)),
            r"need \[3, 1, 2, 8\]",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
