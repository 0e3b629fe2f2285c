"""What a delta net of Qwen3.5's size asks of an NPU, in bfloat16."""

import torch

from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from tests.delta_net.cache import Cache
from tests.dry_run import counting, run_dry

WIDTH, TOKENS = 4096, 16_384


def build(parallel):
    with torch.device("meta"):
        layer = GatedDeltaNet(WIDTH, 16, 32, 128, 128)
    return layer.to(torch.bfloat16).to_empty(device=parallel.device)


def tokens(parallel, length):
    return torch.empty(length, 1, WIDTH, dtype=torch.bfloat16, device=parallel.device)


def assert_stays_on_the_device(counts):
    assert counts.device_waits == counts.blocking_copies == counts.fallbacks == []
    assert not [name for name in counts.kernels if "Solve" in name or "Inverse" in name]


def test_training_never_waits_for_the_device():
    def step(parallel):
        layer, x = build(parallel), tokens(parallel, TOKENS // 4).requires_grad_()
        padding = torch.zeros(1, TOKENS, dtype=torch.bool, device=parallel.device)
        options = {"mask": padding, "partition": parallel.partition(TOKENS)}
        with counting() as counts:
            layer(x, cu_seqlens=[*range(0, TOKENS, 50), TOKENS], **options).backward(x)
        return counts

    for counts in run_dry(step, tp=2, cp=2):
        assert_stays_on_the_device(counts)
        assert counts.overlapped_collectives
        # Each of two groups of heads has 9 for 128 tokens, however many documents there are.
        assert len(counts.kernels) < 2 * 9 * TOKENS // 128 + 1000


def test_a_step_of_generation_costs_the_same_launches_for_any_number_of_sequences():
    @torch.inference_mode()
    def steps(parallel):
        layer, results = build(parallel), []
        for lengths in ([1] * 4, [1] * 64, [1, 100, 120] * 2, [1, 100, 120] * 9):
            cache, x = Cache(layer, len(lengths)).feeding(lengths), tokens(parallel, sum(lengths))
            with counting() as counts:
                layer(x, cache=cache)
            results.append(counts)
        return results

    (results,) = run_dry(steps)
    for counts in results:
        assert_stays_on_the_device(counts)
    few, many, few_mixed, many_mixed = (len(counts.kernels) for counts in results)
    assert few == many and few_mixed == many_mixed
