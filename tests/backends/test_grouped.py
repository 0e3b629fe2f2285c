from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode

from mindspeed_mm.backends import (
    FallbackError,
    FallbackWarning,
    forbid_fallback,
    grouped_matmul,
    plain_operators,
)
from mindspeed_mm.models.common.gmm import npu_group_gemm
from tests.backends.targets import HOPPER, Target, both, on
from tests.backends.test_tracing import compiled
from tests.cuda_counts import Counts, pretend_gpu

CPU = Target("cpu", torch.float64)
NPU = Target("npu", torch.bfloat16, real=False)
BLACKWELL = Target("cuda", torch.bfloat16, real=False, variant={"capability": (10, 0)})
FUSED = [NPU, HOPPER, BLACKWELL]
DEVICES = [Target("npu", torch.bfloat16), Target("cuda", torch.bfloat16)]
COUNTS = [0, 3, 0, 9, 1, 0]


@pytest.fixture(autouse=True)
def loops_on_older_gpus(request, fused_only):
    if "target" in request.fixturenames:
        target = request.getfixturevalue("target")
        is_gpu = target.real and target.kind == "cuda"
        if is_gpu and torch.cuda.get_device_capability()[0] not in (9, 10):
            forbid_fallback(False)


def written_out(x, weight, counts):
    expert_of_row = [expert for expert, count in enumerate(counts) for _ in range(count)]
    return (x[:, :, None] * weight[torch.tensor(expert_of_row, dtype=torch.long)]).sum(1)


def inputs(target, counts, widths=(16, 24), transposed=False):
    shape = len(counts), *(widths[::-1] if transposed else widths)
    weight = target.randn(*shape)
    return target.randn(sum(counts), widths[0]), weight.mT if transposed else weight


def assert_matches(target, x, weight, counts, function=grouped_matmul, upstream=None):
    """Compare the result and both gradients with float64, and return them."""
    leaves = [each.detach().requires_grad_() for each in (x, weight)]
    out = function(*leaves, torch.tensor(counts, dtype=torch.long, device=target.device))
    assert out.dtype == target.dtype
    upstream = target.randn(*out.shape) if upstream is None else upstream
    ours = out, *torch.autograd.grad(out, leaves, upstream)
    exact = [each.detach().cpu().double().requires_grad_() for each in (x, weight)]
    expected = written_out(*exact, counts)
    wanted = expected, *torch.autograd.grad(expected, exact, upstream.cpu().double())
    for actual, theirs in zip(ours, wanted, strict=True):
        target.assert_close(actual, theirs)
    assert not ours[2].cpu()[torch.tensor(counts) == 0].any()
    return ours


def assert_fused_calls(target, number):
    if not target.real:
        assert len(target.calls) == number
        assert all(getattr(call, "is_fused", True) for call in target.calls)


@on([CPU, *FUSED, *DEVICES])
@pytest.mark.parametrize("counts", [COUNTS, [2, 5, 4], [0, 1], [5], [0, 0, 0], [0], []], ids=str)
def test_results_and_gradients(target, counts):
    for transposed in (False, True):
        x, weight = inputs(target, counts, transposed=transposed)
        *_, gradient = assert_matches(target, x, weight, counts)
        assert (gradient.mT if transposed else gradient).is_contiguous()
    assert_fused_calls(target, 6 if len(counts) > 1 and sum(counts) else 0)


@on([CPU, *FUSED])
@pytest.mark.parametrize("widths", [(0, 8), (8, 0)])
def test_a_width_may_be_zero(target, widths):
    assert_matches(target, *inputs(target, COUNTS, widths), COUNTS)


@on([CPU, Target("cpu", torch.float16), *both("npu", torch.float16), *both("npu", torch.float32)])
def test_odd_widths_need_no_fallback(target):
    assert_matches(target, *inputs(target, COUNTS, (3, 5)), COUNTS)


LAYOUTS = {
    "a part of wider rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "unaligned rows": lambda x: torch.cat([x, x[..., :1]], -1)[..., :-1],
    "an unaligned start": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "every other element": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "columns": lambda x: x.mT.clone(memory_format=torch.contiguous_format).mT,
    "one row repeated": lambda x: x[..., :1, :].expand(x.shape),
    "one element repeated": lambda x: x.flatten()[0].expand(x.shape),
}


@on([CPU, NPU, HOPPER, *DEVICES])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides(target, layout):
    for counts in (COUNTS, [1, 0]):  # torch calls a single row contiguous, whatever its stride
        tensors = *inputs(target, counts), target.randn(sum(counts), 24)
        x, weight, upstream = map(layout, tensors)
        assert_matches(target, x, weight, counts, upstream=upstream)


@on([NPU, HOPPER])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_weight_is_not_copied(target, transposed):
    x, weight = inputs(target, COUNTS, transposed=transposed)
    assert_matches(target, x, weight, COUNTS)
    passed = [call.weight[0] if target is NPU else call.mat2 for call in target.calls[:2]]
    assert [each.data_ptr() for each in passed] == [weight.data_ptr()] * 2


@on([CPU, *FUSED])
def test_counts_may_be_int32_and_strided(target):
    def function(x, weight, counts):
        return grouped_matmul(x, weight, counts.int().repeat_interleave(2)[::2])

    assert_matches(target, *inputs(target, COUNTS), COUNTS, function)


@on([CPU, NPU, HOPPER])
@pytest.mark.parametrize("trained", [0, 1], ids=["x", "weight"])
def test_only_what_the_wanted_gradient_needs_is_kept(target, trained):
    tensors, kept = inputs(target, COUNTS), []
    tensors[trained].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        out = grouped_matmul(*tensors, torch.tensor(COUNTS))
    out.mul_(2).sum().backward()
    assert [each.shape for each in kept if each.is_floating_point()] == [tensors[1 - trained].shape]
    assert_fused_calls(target, 2)


@on([Target("cpu", torch.bfloat16), NPU, HOPPER, *DEVICES])
@pytest.mark.parametrize("counts", [COUNTS, [4], [0, 0]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_computes_in_its_dtype_and_returns_that_of_each_input(target, dtype, counts):
    x, weight = inputs(target, counts, transposed=True)
    function = torch.autocast(x.device.type, torch.bfloat16)(grouped_matmul)
    _, grad_x, grad_weight = assert_matches(target, x.to(dtype), weight.float(), counts, function)
    assert (grad_x.dtype, grad_weight.dtype) == (dtype, torch.float32)
    assert_fused_calls(target, 3 if counts is COUNTS else 0)


@on([CPU])
def test_autocast_leaves_float64_alone(target):
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(target, *inputs(target, COUNTS), COUNTS)


@on([Target("cpu", torch.float32)])
def test_autocast_around_backward_alone_changes_nothing(target):
    function = torch.autocast("cpu", enabled=False)(grouped_matmul)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(target, *inputs(target, COUNTS), COUNTS, function)


def hopper(dtype):
    return Target("cuda", dtype, real=False, variant=HOPPER.variant)


@pytest.mark.parametrize(
    ("where", "widths", "reason"),
    [
        (Target("npu", torch.float64, real=False), (8, 16), "does not take torch.float64"),
        pytest.param(NPU, (65_536, 2), "widths from 2 to 65535", marks=pytest.mark.slow),
        pytest.param(NPU, (2, 65_536), "widths from 2 to 65535", marks=pytest.mark.slow),
        (NPU, (1, 8), "widths from 2 to 65535"),
        (hopper(torch.float64), (8, 16), "bfloat16, not torch.float64"),
        (hopper(torch.float32), (8, 16), "bfloat16, not torch.float32"),
        (hopper(torch.float16), (8, 16), "bfloat16, not torch.float16"),
        (HOPPER, (12, 8), "multiples of 8"),
        (HOPPER, (8, 12), "multiples of 8"),
        (Target("cuda", torch.bfloat16, real=False), (8, 16), "9.x or 10.x"),
        (Target("cuda", torch.bfloat16, False, {"capability": (12, 0)}), (8, 16), "9.x or 10.x"),
    ],
    ids=str,
)
def test_a_fallback_warns_once_or_raises_on_every_rank(where, widths, reason):
    with where.active() as target:
        for counts in ([2, 0, 1], [3], [0, 0], []):  # what different ranks may hold
            with pytest.raises(FallbackError, match=f"one matmul for each expert.*{reason}"):
                assert_matches(target, *inputs(target, counts, widths), counts)
        forbid_fallback(False)
        with pytest.warns(FallbackWarning, match=reason) as caught:
            for transposed in (False, True):
                assert_matches(target, *inputs(target, [2, 0, 1], widths, transposed), [2, 0, 1])
        assert [warning.filename for warning in caught] == [__file__]
        assert_fused_calls(target, 0)


@pytest.mark.slow
@on([NPU])
def test_the_widest_matrix_of_the_npu(target):
    assert_matches(target, *inputs(target, [1, 1], (65_535, 2)), [1, 1])


@pytest.mark.slow
@on([NPU, HOPPER])
@pytest.mark.parametrize("extra", [0, 1])
def test_too_many_experts_only_warn(target, extra):
    most = 1024 if target is NPU else 1023
    counts = [2] + [0] * (most + extra - 2) + [3]
    with pytest.warns(FallbackWarning, match=f"at most {most}") if extra else nullcontext():
        assert_matches(target, *inputs(target, counts, (8, 8)), counts)
    assert_fused_calls(target, 0 if extra else 3)


@on([CPU, NPU, HOPPER])
@pytest.mark.parametrize("counts", [COUNTS, [0, 0], []], ids=str)
def test_second_derivatives_need_plain_operators(target, counts):
    x, weight = (each.requires_grad_() for each in inputs(target, counts))

    def penalty_gradient(function, x, weight):
        out = function(x, weight, torch.tensor(counts, dtype=torch.long))
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    with pytest.raises(RuntimeError, match="second derivative"):
        penalty_gradient(grouped_matmul, x, weight)
    with plain_operators():
        assert_matches(target, x, weight, counts)
        actual = penalty_gradient(grouped_matmul, x, weight)
    target.assert_close(actual, penalty_gradient(written_out, x.double(), weight.double()))


@on([CPU, NPU])
def test_torch_func_takes_plain_operators(target):
    (x, weight), counts = inputs(target, COUNTS), torch.tensor(COUNTS)

    def slope(function, x, weight):
        # The counts are computed under the transform, as a router's are.
        return torch.func.grad(lambda x: function(x, weight, counts + 0).square().sum())(x)

    forbid_fallback(False)
    with pytest.warns(FallbackWarning, match="torch.func") if target is NPU else nullcontext():
        actual = slope(grouped_matmul, x, weight)
    expected = slope(lambda x, w, _: written_out(x, w, COUNTS), x.double(), weight.double())
    target.assert_close(actual, expected)


@pytest.mark.slow
@on([CPU, *FUSED])
@pytest.mark.parametrize("transposed", [False, True])
def test_one_graph_serves_all_counts(target, transposed):
    function, graphs = compiled(grouped_matmul)
    with torch._dynamo.config.patch(capture_scalar_outputs=target is CPU):
        for counts in ([2, 0, 5], [0, 7, 4], [4, 4, 1]):
            assert_matches(target, *inputs(target, counts, transposed=transposed), counts, function)
    assert len(graphs) == 1


@pytest.mark.parametrize("place", [lambda: torch.device("meta"), FakeTensorMode])
def test_shapes_need_no_values(place):
    with place():
        x, weight = torch.empty(11, 3, requires_grad=True), torch.empty(4, 3, 5, requires_grad=True)
        out = grouped_matmul(x, weight, torch.empty(4, dtype=torch.long))
        out.sum().backward()
    assert (out.shape, x.grad.shape, weight.grad.shape) == ((11, 5), x.shape, weight.shape)


def count_on_a_gpu(experts, capability, known=False):
    with pretend_gpu(capability=capability):
        x = torch.empty(experts * 64, 2048, dtype=torch.bfloat16, requires_grad=True)
        stored = x.new_empty(experts, 1536, 2048).requires_grad_()
        sizes, host_counts = x.new_empty(experts, dtype=torch.long), [64] * experts
        with Counts() as counts:
            out = grouped_matmul(x, stored.mT, sizes, host_counts=host_counts if known else None)
            out.backward(torch.empty_like(out))
    return counts


def test_a_gpu_never_waits_and_launches_the_same_for_any_number_of_experts():
    fused = {"cumsum": 1, "_grouped_mm": 3}
    for experts in (2, 128):
        on_hopper, on_blackwell = (count_on_a_gpu(experts, (major, 0)) for major in (9, 10))
        assert on_hopper.operators == fused
        assert on_blackwell.launches == 9 and on_blackwell.operators["masked_fill_"] == 1
        assert on_hopper.reads == on_blackwell.reads == 0
        assert count_on_a_gpu(experts, (10, 0), known=True).operators == fused


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"counts": [2, 3]}, TypeError, "int32 or int64, not list"),
        ({"counts": torch.tensor([2.0, 3.0])}, TypeError, "not torch.float32"),
        ({"x": torch.ones(5, 8, dtype=torch.long)}, TypeError, "floating-point, not torch.int64"),
        ({"x": torch.ones(1, 5, 8)}, ValueError, r"got \[1, 5, 8\], \[2, 8, 4\] and \[2\]"),
        ({"weight": torch.ones(2, 4, 8)}, ValueError, "Pass weight.mT"),
        ({"counts": torch.tensor([2, 3, 0])}, ValueError, r"\[2, 8, 4\] and \[3\]"),
        ({"weight": torch.ones(2, 8, 4).half()}, ValueError, "weight is torch.float16"),
        ({"weight": torch.ones(2, 8, 4, device="meta")}, ValueError, "weight on meta"),
        ({"counts": torch.tensor([2, 5])}, ValueError, r"\[2, 5\], but there are 5 rows"),
        ({"counts": torch.tensor([2, 2])}, ValueError, "count every row"),
        ({"counts": torch.tensor([6, -1])}, ValueError, r"\[6, -1\]"),
        ({"host_counts": [5]}, ValueError, "5 rows and 2 experts"),
        (
            {"weight": torch.ones(0, 8, 4), "counts": torch.ones(0, dtype=torch.long)},
            ValueError,
            "5 rows and 0 experts",
        ),
    ],
)
def test_wrong_arguments(change, error, message):
    valid = {"x": torch.ones(5, 8), "weight": torch.ones(2, 8, 4), "counts": torch.tensor([2, 3])}
    with pytest.raises(error, match=message):
        grouped_matmul(**valid | change)


@on([CPU, NPU, HOPPER])
def test_mindspeed_mm_s_function_takes_counts(target):
    def function(x, weight, counts):
        return npu_group_gemm(x=x, weight=weight, group_list=counts)

    assert_matches(target, *inputs(target, COUNTS), COUNTS, function)
    assert_fused_calls(target, 3)
