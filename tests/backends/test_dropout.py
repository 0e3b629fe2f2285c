import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.backends import AttentionMask, attention, device_rng_state, forbid_fallback
from tests.backends.targets import KERNELS, Target, on, short_strips
from tests.reference import scores_written_out

pytestmark = pytest.mark.filterwarnings("ignore::mindspeed_mm.backends.FallbackWarning")

# One call, then tiles that are merged or lie side by side.
MASKS = [None, AttentionMask(after=0), AttentionMask(before=3, segments=((0, 5, 12), (0, 9, 16)))]


@pytest.fixture(autouse=True)
def allow_the_cpus_fall(fused_only, target):
    forbid_fallback(target.kind != "cpu")


@on([*KERNELS, Target("cuda", torch.float16, real=False, variant={"flash": "FA3"})])
@pytest.mark.parametrize("mask", MASKS, ids=["full", "causal", "segments"])
def test_forward_and_backward_drop_the_same_probabilities(target, mask):
    q, k, _ = target.inputs(12, 16, kv_heads=4, head_dim=16)
    # With one-hot values, the output is the probabilities after dropout.
    v = torch.eye(16)[:, None, None].repeat(1, 2, 4, 1).to(q).requires_grad_()
    upstream = target.randn(*q.shape)
    with short_strips():
        out = attention(q, k, v, mask, dropout=0.25)
        grads = torch.autograd.grad(out, (q, k, v), upstream)
    weights = scores_written_out(q, k, mask).softmax(-1)
    kept = out.detach().cpu().permute(1, 2, 0, 3) != 0
    assert kept[weights > 0].double().mean().item() == pytest.approx(0.75, abs=0.07)
    expected = torch.einsum("bnij,jbnd->ibnd", weights * kept / 0.75, v.cpu().double())
    wanted = torch.autograd.grad(expected, (q, k, v), upstream.cpu().double())
    for ours, theirs in zip((out, *grads), (expected, *wanted), strict=True):
        target.assert_close(ours, theirs)


@on(KERNELS)
def test_the_generators_advance_alike_whatever_the_shapes(target):
    states = []
    for inputs in [target.inputs(sq, 6) for sq in (0, 2, 9)]:
        torch.manual_seed(1)
        before = torch.get_rng_state(), device_rng_state(target.device)
        attention(*inputs, dropout=0.5)
        states.append(torch.get_rng_state())
        assert not torch.equal(states[-1], before[0])
        torch.testing.assert_close(device_rng_state(target.device), before[1])
    assert torch.equal(states[0], states[1]) and torch.equal(states[0], states[2])


@on(KERNELS)
def test_a_seed_repeats_and_streams_differ(target):
    inputs, outs = target.inputs(6, 6), []
    for stream in (0, 0, 1):
        torch.manual_seed(1)
        outs.append(attention(*inputs, dropout=0.5, dropout_stream=stream))
    assert torch.equal(outs[0], outs[1])
    assert not torch.equal(outs[0], outs[2])


@on(KERNELS)
@pytest.mark.parametrize("mask", MASKS, ids=["full", "causal", "segments"])
def test_recomputation_repeats_the_dropout(target, mask):
    inputs, upstream = target.inputs(12, 16), target.randn(12, 2, 4, 8)
    torch.manual_seed(1)
    plain = attention(*inputs, mask, dropout=0.5)
    torch.manual_seed(1)
    recomputed = checkpoint(attention, *inputs, mask, dropout=0.5, use_reentrant=False)
    torch.testing.assert_close(
        torch.autograd.grad(recomputed, inputs, upstream),
        torch.autograd.grad(plain, inputs, upstream),
    )
