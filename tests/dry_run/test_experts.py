"""What a mixture of experts asks of an NPU, forward and backward."""

import torch

from mindspeed_mm.models.common.moe import (
    MixtureOfExperts,
    load_balancing_loss,
    update_balancing_bias,
)
from mindspeed_mm.parallel.experts._counts import Gradient
from tests.dry_run import counting, run_dry, supplying

TOKENS, DIM, TOP_K = 4096, 2048, 8
VISITS = 3000  # of this rank's tokens to each rank
DEEPSEEK = {
    "score_function": "sigmoid",
    "balancing_bias": True,
    "float32_logits": True,
    "num_groups": 4,
    "top_groups": 2,
    "shared_inner_dim": 768,
}


def step(parallel, num_experts, **options):
    with torch.device("meta"):
        layer = MixtureOfExperts(DIM, 768, num_experts, TOP_K, **options)
    layer.to_empty(device=parallel.device)
    x = torch.empty(TOKENS, 1, DIM, dtype=torch.bfloat16, device=parallel.device)
    padding = torch.empty(TOKENS, 1, dtype=torch.bool, device=parallel.device)
    partition = parallel.partition(TOKENS * parallel.tp_size * parallel.cp_size)
    picks = [TOKENS * TOP_K // num_experts] * num_experts
    message = [
        parallel.history.mixtures,
        Gradient.NEEDED,
        2 * DIM,
        *[VISITS] * parallel.ep_size,
        *picks,
    ]
    for _ in range(2):  # the first pass makes constants
        layer.zero_grad()
        with supplying(torch.tensor(message, dtype=torch.int32)), counting() as counts:
            leaf = x.detach().requires_grad_()
            out, statistics = layer(
                leaf, padding=padding, return_statistics=True, partition=partition
            )
            loss = load_balancing_loss(statistics)
            torch.autograd.backward([out, loss], [torch.empty_like(out), None])
            if options.get("balancing_bias"):
                update_balancing_bias(layer)
    assert counts.fallbacks == [] and counts.host_messages == []
    assert not [name for name in counts.kernels if name.startswith("aclop")]
    assert sum("GroupedMatmul" in name for name in counts.kernels) == 6
    return counts


def test_one_device_never_waits_and_its_kernels_do_not_grow_with_the_experts():
    def program(parallel):
        for options in ({}, DEEPSEEK):
            few, many = (step(parallel, count, **options) for count in (16, 256))
            assert few.kernels == many.kernels and many.device_waits == []

    run_dry(program, params_dtype=torch.bfloat16)


def test_ranks_wait_once_for_the_counts_and_send_each_token_once():
    def program(parallel):
        for options in ({}, DEEPSEEK):
            few, many = (step(parallel, count, **options) for count in (16, 256))
            assert few.kernels == many.kernels and len(many.device_waits) == 1
            sizes = [call.bytes for call in many.calls if call.name == "HcclAlltoAllV"]
            assert sorted(sizes) == [2 * VISITS * n for n in [8 * TOP_K] * 2 + [2 * DIM] * 4]
        assert many.overlapped_collectives.count("HcclAlltoAllV") == 4  # by the shared expert

    run_dry(program, cp=2, ep=2, params_dtype=torch.bfloat16)
