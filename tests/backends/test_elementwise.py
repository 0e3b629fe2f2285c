import pytest
import torch

from mindspeed_mm.backends import rms_norm, rotate, swiglu
from mindspeed_mm.backends.elementwise import add_gated
from tests.backends.targets import Target, both, on

TARGETS = [
    Target("cpu", torch.float64),
    Target("cpu", torch.float32),
    Target("cpu", torch.bfloat16),
    Target("cuda", torch.float16),
    *both("npu", torch.float32),
    *both("npu", torch.bfloat16),
]


def assert_matches(target, function, written_out, inputs, fused):
    """`fused` says whether an NPU's operator should have taken the call."""
    inputs = [x.requires_grad_() for x in inputs]
    leaves = [x.detach().cpu().double().requires_grad_() for x in inputs]
    out, expected = function(*inputs), written_out(*leaves)
    assert out.dtype == target.dtype
    upstream = target.randn(*out.shape)
    ours = torch.autograd.grad(out, inputs, upstream)
    wanted = torch.autograd.grad(expected, leaves, upstream.cpu().double())
    for actual, theirs in zip((out, *ours), (expected, *wanted), strict=True):
        target.assert_close(actual, theirs)
    if not target.real:
        assert len(target.calls) == fused


@on(TARGETS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("shape", "fused"), [((5, 2, 6), True), ((0, 2, 6), False), ((6,), False)])
def test_rms_norm(target, shape, fused, weighted):
    def written_out(x, weight=1):
        return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight

    inputs = [target.randn(*shape), target.randn(6)][: 1 + weighted]
    assert_matches(target, lambda x, w=None: rms_norm(x, w, 0.1), written_out, inputs, fused)


def test_rms_norm_keeps_its_statistics_in_float32_and_rounds_before_the_weight():
    x, weight = (torch.randn(9, 64) * 1000).half(), torch.randn(64).half()
    normed = x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    assert torch.equal(rms_norm(x, weight, 1e-6), normed.half() * weight)


@on(TARGETS)
@pytest.mark.parametrize(
    ("shape", "table_batch", "interleaved", "fused"),
    [
        ((5, 2, 3, 6), 1, False, True),
        ((5, 2, 3, 6), 1, True, True),
        ((5, 2, 3, 6), 2, False, True),
        ((5, 2, 3, 6), 2, True, False),
        ((2, 40, 25, 2), 1, True, False),
        ((2, 1, 1, 896), 1, False, False),
        ((0, 2, 3, 6), 1, True, False),
        ((5, 2, 0, 6), 1, False, False),
    ],
)
def test_rotate(target, shape, table_batch, interleaved, fused):
    half = shape[3] // 2
    pair_of = torch.arange(shape[3]) // 2 if interleaved else torch.arange(shape[3]) % half
    members = pair_of.argsort(stable=True).view(half, 2)
    angles = torch.randn(shape[0], table_batch, 1, half, dtype=torch.float64)

    def written_out(x):
        turned = torch.view_as_complex(x[..., members].contiguous()) * (1j * angles).exp()
        return torch.view_as_real(turned).flatten(-2)[..., members.flatten().argsort()]

    dtype = torch.promote_types(target.dtype, torch.float32)
    cos, sin = (t[..., pair_of].to(target.device, dtype) for t in (angles.cos(), angles.sin()))
    inputs = [target.randn(*shape)]
    assert_matches(target, lambda x: rotate(x, cos, sin, interleaved), written_out, inputs, fused)


def test_rotate_refuses_half_width_tables():
    table = torch.ones(5, 1, 1, 4)
    with pytest.raises(ValueError, match=r"full width.*\[5, 1, 1, 4\]"):
        rotate(torch.ones(5, 2, 3, 8), table, table, False)


@on(TARGETS)
@pytest.mark.parametrize(("shape", "fused"), [((5, 2, 3), True), ((5, 2, 0), False)])
def test_swiglu(target, shape, fused):
    inputs = [target.randn(*shape), target.randn(*shape)]
    assert_matches(target, swiglu, lambda gate, up: gate / (1 + (-gate).exp()) * up, inputs, fused)


@on(TARGETS)
@pytest.mark.parametrize("gate_shape", [(1, 2, 3), (5, 2, 3)], ids=["per sample", "per token"])
def test_a_gated_sum_with_a_wider_gate(target, gate_shape):
    gate = target.randn(*gate_shape).to(torch.promote_types(target.dtype, torch.float32))
    inputs = [target.randn(5, 2, 3), target.randn(5, 2, 3), gate]
    assert_matches(target, add_gated, lambda x, update, gate: x + gate * update, inputs, False)


def test_hand_written_derivatives_leave_autograd_whole():
    x, update, gate = (torch.randn(n, 1, 1, 4).double().requires_grad_() for n in (3, 3, 1))
    angles = torch.randn(3, 1, 1, 2).double().repeat(1, 1, 1, 2)

    def function(x, update, gate):
        return rotate(add_gated(x, update, gate), angles.cos(), angles.sin(), False)

    assert torch.autograd.gradcheck(function, (x, update, gate), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, update, gate))
    by_transform = torch.func.grad(lambda *inputs: function(*inputs).square().sum(), 2)
    (by_autograd,) = torch.autograd.grad(function(x, update, gate).square().sum(), gate)
    torch.testing.assert_close(by_transform(x, update, gate), by_autograd)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_gradient_of_a_rotation_is_right_for_any_table(interleaved):
    x, (cos, sin) = torch.randn(3, 1, 2, 6).double(), torch.randn(2, 3, 1, 1, 6).double()
    assert torch.autograd.gradcheck(lambda x: rotate(x, cos, sin, interleaved), x.requires_grad_())
