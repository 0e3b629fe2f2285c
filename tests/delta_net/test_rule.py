"""The rule and the convolution of `backends`, on the CPU and on the stand-ins."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mindspeed_mm.backends import plain_operators
from mindspeed_mm.backends.delta_rule import _chunked, causal_convolution, gated_delta_rule
from tests.delta_net.cases import EXACT
from tests.delta_net.written_out import by_document, rule_written_out
from tests.stand_ins import stand_in
from tests.stand_ins.fla import with_fla

# An NPU inverts the triangular systems by matmuls.
devices = pytest.mark.parametrize("device", ["cpu", "npu"])


def on(device):
    return nullcontext() if device == "cpu" else stand_in(device)


def draw(length, dtype=torch.float64, key_width=4, value_width=6):
    """Return q, k, v, the log of the decay, beta and a state, for 2 samples and 3 x 2 heads."""
    torch.manual_seed(length)
    wide = torch.promote_types(dtype, torch.float32)
    q, k = torch.randn(2, length, 2, 3, key_width).to(dtype)
    v = torch.randn(length, 2, 6, value_width).to(dtype)
    log_decay, beta = torch.rand(2, length, 2, 6).to(wide)
    state = torch.randn(2, 6, key_width, value_width).to(wide)
    return [q, k, v, -log_decay * torch.logspace(-3, 1, 6), beta, state]


def with_gradients(function, inputs):
    """Return the results in float64, and then the gradients for fixed random upstream ones."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    results = [x.double() for x in function(*leaves) if x is not None]
    torch.manual_seed(0)
    upstream = [torch.randn(x.shape).bfloat16().double() for x in results]
    return [*results, *(x.double() for x in torch.autograd.grad(results, leaves, upstream))]


def ours(*inputs, bounds=None):
    return gated_delta_rule(*inputs[:5], state=inputs[5] if inputs[5:] else None, bounds=bounds)


def both(inputs, bounds=None):
    def theirs(*inputs):
        if inputs[5:]:
            return rule_written_out(*inputs)
        borders = bounds or (0, len(inputs[0]))
        return [by_document(lambda *x: rule_written_out(*x)[0], borders, *inputs)]

    actual = with_gradients(lambda *x: ours(*x, bounds=bounds), inputs)
    return actual, with_gradients(theirs, [x.double() for x in inputs])


def assert_near(actual, expected, error):
    for a, e in zip(actual, expected, strict=True):
        assert (a - e).norm() <= error * e.norm()


@devices
@pytest.mark.parametrize("length", [1, 2, 5, 63, 64, 65, 150])
def test_it_is_the_recurrence(device, length):
    with on(device):
        assert_close(*both(draw(length)), **EXACT)
        assert_close(*both(draw(length)[:5]), **EXACT)


def test_documents_and_states_cross_sections(monkeypatch):
    monkeypatch.setattr(_chunked, "_SECTION_ON_CPU", 1)
    assert_close(*both(draw(200)), **EXACT)
    assert_close(*both(draw(200)[:5], (0, 0, 1, 2, 64, 127, 195, 200, 200)), **EXACT)


def test_the_long_chunks_of_a_device(monkeypatch):
    monkeypatch.setattr(_chunked, "_CHUNK", _chunked._LONG_CHUNK)
    with stand_in("npu"):
        assert_close(*both(draw(150)), **EXACT)


def test_nothing_at_all_crosses_a_border():
    inputs = draw(100, torch.float32)[:5]
    others = [
        torch.cat([1e3 * x[:37] if i == 2 else x[:37] / 2, x[37:]]) for i, x in enumerate(inputs)
    ]
    first, second = (ours(*each, bounds=(0, 37, 100))[0] for each in (inputs, others))
    assert torch.equal(first[37:], second[37:])


@devices
def test_equal_keys_that_are_never_forgotten_lose_no_precision(device):
    q, k, v, log_decay, beta, state = draw(130, torch.float32)
    inputs = [q, k[:1] + 0.01 * k, v, 0 * log_decay, 1 - 0.01 * beta, state]
    with on(device):
        assert_near(*both(inputs), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_weak_decays_survive_very_strong_ones(dtype):
    inputs = draw(130, dtype)
    inputs[3][3::17], inputs[3][70] = -1e30, -torch.inf
    with torch.autocast("cpu", torch.bfloat16):
        out, state = ours(*inputs)
    assert (out.dtype, state.dtype) == (dtype, torch.float32)
    assert torch.equal(out, ours(*inputs)[0])
    assert_near(*both(inputs), max(torch.finfo(dtype).eps, 1e-5))


def test_backward_keeps_only_the_inputs():
    inputs, saved = [x.requires_grad_() for x in draw(200)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours(*inputs)
    assert sum(x.numel() for x in saved) == sum(x.numel() for x in inputs)


def test_it_has_second_and_forward_derivatives():
    inputs = tuple(draw(70))
    tangents = tuple(map(torch.randn_like, inputs))

    def derivatives(rule):
        def loss(*inputs):
            return sum(x.square().sum() for x in rule(*inputs))

        second = torch.autograd.functional.vhp(loss, inputs, tangents)
        return second, torch.func.jvp(loss, inputs, tangents)

    assert_close(derivatives(ours), derivatives(rule_written_out), **EXACT)


@pytest.mark.parametrize(("length", "bounds"), [(1, None), (2, None), (9, (0, 1, 1, 3, 9, 9))])
@pytest.mark.parametrize("taps", [1, 4])
def test_the_convolution_is_torchs(length, bounds, taps):
    def theirs(x, weight):
        def alone(x):
            padded = F.pad(x.permute(1, 2, 0), (taps - 1, 0))
            return F.conv1d(padded, weight[:, None], groups=5).permute(2, 0, 1)

        return [by_document(alone, bounds or (0, length), x)]

    inputs = torch.randn(length, 2, 5).double(), torch.randn(5, taps).double()
    actual = with_gradients(lambda *x: [causal_convolution(*x, bounds)], inputs)
    assert_close(actual, with_gradients(theirs, inputs), **EXACT)
    assert_close(
        torch.func.jvp(lambda *x: causal_convolution(*x, bounds), inputs, inputs)[1], 2 * actual[0]
    )


@pytest.mark.parametrize(
    ("length", "count", "bounds"), [(9, 5, None), (9, 6, None), (1, 6, None), (9, 5, (0, 2, 2, 9))]
)
def test_cuda_goes_to_flash_linear_attention(length, count, bounds):
    with stand_in("cuda") as calls, with_fla(calls):
        assert_near(*both(draw(length, torch.float16)[:count], bounds), 1e-3)
    assert [call.op for call in calls] == ["chunk_gated_delta_rule"]


def test_cuda_decodes_with_the_recurrent_kernel():
    inputs = draw(1, torch.float16)
    with stand_in("cuda") as calls, with_fla(calls), torch.no_grad():
        assert_near(ours(*inputs), rule_written_out(*(x.double() for x in inputs)), 1e-3)
    assert [call.op for call in calls] == ["fused_recurrent_gated_delta_rule"]


def test_what_the_kernels_lack_stays_with_us():
    half = draw(3, torch.float16)
    with stand_in("cuda") as calls, with_fla(calls):
        ours(*draw(3, torch.float32))
        ours(*draw(3, torch.float16, key_width=258))
        ours(*draw(3, torch.float16, value_width=5))
        ours(*(x[:0] for x in half[:5]))
        with plain_operators():
            ours(*half)
    with stand_in("npu"), with_fla(calls):
        ours(*half)
    assert not calls


def test_an_older_release_is_not_trusted():
    with stand_in("cuda") as calls, with_fla(calls, "0.4.1"):
        with pytest.warns(UserWarning, match="0.4.1 is older"):
            ours(*draw(3, torch.float16))
        assert not calls
