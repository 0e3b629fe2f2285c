"""What the ring promises beyond parity: even work, skipped blocks and precision."""

import cProfile
from unittest import mock

import pytest
import torch

from mindspeed_mm import backends
from mindspeed_mm.models.common.attention import FlashAttention
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.attention._ring import Shift
from mindspeed_mm.testing import run_ranks
from tests.attention.cases import RING
from tests.cuda_counts import pretend_gpu
from tests.reference import attention_written_out


def computed_scores(parallel, length, **options):
    """Count the entries of the blocks that reach a kernel, and those of them that are visible."""
    x = parallel.split_sequence(torch.randn(length, 1, 1, 8), 0)
    with mock.patch.object(backends, "block_forward", wraps=backends.block_forward) as kernel:
        FlashAttention(**options)(x, x, x)
    blocks = [(len(q), len(k), mask) for q, k, _, mask in (c.args for c in kernel.call_args_list)]
    return sum(sq * sk for sq, sk, _ in blocks), sum(m.visible(sq, sk) for sq, sk, m in blocks)


def test_causal_work_is_even_and_hidden_blocks_are_skipped():
    counts = run_ranks(lambda p: computed_scores(p, 203, causal=True), cp=4, device="cpu", **RING)
    entries, visible = zip(*counts, strict=True)
    assert sum(visible) == 203 * 204 // 2
    assert max(visible) <= 1.1 * sum(visible) / 4
    assert max(entries) <= 1.1 * sum(entries) / 4
    assert sum(entries) < 0.6 * 203**2


def test_bfloat16_on_eight_ranks_is_about_as_exact_as_on_one():
    def check(parallel):
        *qkv, upstream = torch.randn(4, 509, 1, 2, 32).bfloat16()

        def results(attend, dtype):
            leaves = [x.to(dtype).clone().requires_grad_() for x in qkv]
            out = attend(*leaves).flatten(2)
            return out, *torch.autograd.grad(out, leaves, upstream.flatten(2).to(dtype))

        def round_the_ring(*whole):
            out = FlashAttention(causal=True)(*(parallel.split_sequence(x, 0) for x in whole))
            return parallel.gather_sequence(out, 0)

        causal = backends.AttentionMask(after=0)
        exact = results(lambda *qkv: attention_written_out(*qkv, causal), torch.float64)
        alone = results(
            FlashAttention(causal=True, parallel=ParallelContext.single_device()), torch.bfloat16
        )
        out, *terms = results(round_the_ring, torch.bfloat16)
        ring = out, *(parallel.gather_sequence(parallel.split_sequence(t, 0), 0) / 8 for t in terms)
        return [
            float((r - e).norm() / (a - e).norm())
            for r, a, e in zip(ring, alone, exact, strict=True)
        ]

    ratios = run_ranks(check, cp=8, device="cpu", **RING)[0]
    print("error of the ring over that of one device (out, dq, dk, dv):", ratios)
    assert max(ratios) <= 2.5


def test_bfloat16_key_gradients_are_summed_in_float32_and_rounded_for_the_last_hop():
    def backward(parallel):
        whole = torch.randn(4, 23, 1, 2, 8).bfloat16()
        q, k, v, upstream = (parallel.split_sequence(x, 0) for x in whole)
        out = FlashAttention()(q, k.requires_grad_(), v.requires_grad_())
        kernel, terms = backends.block_backward, []

        def recorded(*args, **options):
            dq, dk, dv = kernel(*args, **options)
            terms.append(torch.stack((dk, dv)))
            return dq, dk, dv

        with (
            mock.patch.object(backends, "block_backward", recorded),
            mock.patch.object(Shift, "launch", autospec=True, side_effect=Shift.launch) as hop,
        ):
            grads = torch.autograd.grad(out, (k, v), upstream.view_as(out))
        return torch.stack(grads), terms, [call.args[1].dtype for call in hop.call_args_list]

    grads, terms, sent = zip(*run_ranks(backward, cp=4, device="cpu", **RING), strict=True)
    for home in range(4):
        # The keys of a rank reach the rank `step` places after it at that step.
        total = sum(terms[(home + step) % 4][step].float() for step in range(4))
        assert torch.equal(grads[home], total.bfloat16())
        assert sent[home][-2:] == [torch.bfloat16] * 2


@pytest.mark.parametrize("causal", [False, True])
def test_the_hosts_work_grows_no_faster_than_the_ring(causal):
    def python_calls(size):
        with pretend_gpu(context_parallel_size=size, rank=size // 2, **RING) as parallel:
            x = torch.empty(64, 1, 2, 64, dtype=torch.bfloat16, requires_grad=True)
            layer, cut = FlashAttention(causal=causal), parallel.partition(64 * size)
            layer(x, x, x, partition=cut)
            with cProfile.Profile() as profile:
                layer(x, x, x, partition=cut).sum().backward()
        return sum(
            entry.callcount
            for entry in profile.getstats()
            if "mindspeed_mm" in getattr(entry.code, "co_filename", "")
        )

    assert python_calls(64) / 64 <= 1.1 * python_calls(16) / 16
