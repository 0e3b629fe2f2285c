"""The routers, their loss and their bias, against transformers and across layouts."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import DeepseekV3Config, Qwen2MoeConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.qwen2_moe import modeling_qwen2_moe as qwen

from mindspeed_mm.checkpoint import export
from mindspeed_mm.checkpoint.weights import load_weights
from mindspeed_mm.models.common.moe import (
    MixtureOfExperts,
    Router,
    load_balancing_loss,
    update_balancing_bias,
)
from mindspeed_mm.parallel import recompute
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import OnlyFloat64, randomise
from tests.moe.written_out import DIM, INNER, batch

SIZES = {"hidden_size": DIM, "moe_intermediate_size": INNER, "num_experts_per_tok": 3}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "experts_implementation": "eager"}
DEEPSEEK = {"score_function": "sigmoid", "balancing_bias": True, "float32_logits": True}
DEEPSEEK |= {"num_groups": 4, "top_groups": 2, "scaling_factor": 2.5, "shared_inner_dim": INNER}
QWEN = {"normalize": False, "shared_inner_dim": 4, "shared_gate": True}


def deepseek_block():
    groups = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "n_shared_experts": 1}
    block = DeepseekV3MoE(DeepseekV3Config(**SIZES, **groups, routed_scaling_factor=2.5))
    block.gate.e_score_correction_bias.normal_(std=0.3)
    return block, block.shared_experts, DEEPSEEK


def qwen_block():
    config = Qwen2MoeConfig(**SIZES, num_experts=12, shared_expert_intermediate_size=4)
    block = qwen.Qwen2MoeSparseMoeBlock(config)
    return block, block.shared_expert, QWEN


def under_our_names(block, shared, of):
    named = {
        "router.weight": block.gate.weight,
        "shared_expert.net.2.weight": shared.down_proj.weight,
    }
    named |= {
        k: x for k, x in block.named_parameters() if k.startswith(("experts.", "shared_expert_"))
    }
    fused = torch.cat([of(shared.up_proj.weight), of(shared.gate_proj.weight)])
    return {k: of(x) for k, x in named.items()} | {"shared_expert.net.0.proj.weight": fused}


@pytest.mark.parametrize("make", [deepseek_block, qwen_block])
def test_it_matches_the_block_of_transformers(make):
    torch.manual_seed(0)
    block, shared, options = make()
    randomise(block).double()
    ours = MixtureOfExperts(DIM, INNER, 12, 3, **options).double()
    bias = dict(zip(["router.balancing_bias"], block.gate.buffers(), strict=False))
    ours.load_state_dict(under_our_names(block, shared, torch.detach) | bias)
    x, _, upstream = batch(0, length=40)
    with OnlyFloat64():
        expected = block(theirs := x.clone().requires_grad_())
    actual = ours(x.requires_grad_())
    torch.autograd.backward([expected, actual], [upstream] * 2)
    gradients = {name: weight.grad for name, weight in ours.named_parameters()}
    true_gradients = under_our_names(block, shared, lambda weight: weight.grad)
    exact = {"rtol": 1e-10, "atol": 1e-10}
    assert_close((actual, x.grad, gradients), (expected, theirs.grad, true_gradients), **exact)


def test_the_loss_is_that_of_transformers_pooled_or_by_layer():
    layers = [randomise(MixtureOfExperts(DIM, INNER, 7, 3)).double() for _ in range(2)]
    inputs, padding = [batch(0, step)[0] for step in range(2)], batch(0)[1]
    pairs = list(zip(layers, inputs, strict=True))
    found = torch.stack([f(x, padding=padding, return_statistics=True)[1] for f, x in pairs])
    logits = [x.flatten(0, 1) @ layer.router.weight.T for layer, x in pairs]
    with OnlyFloat64():
        pooled, *by_layer = (
            qwen.load_balancing_loss_func(tuple(some), 7, 3, ~padding)
            for some in (logits, logits[:1], logits[1:])
        )
    assert_close(load_balancing_loss(found.sum(0)), pooled)
    assert_close(load_balancing_loss(found), torch.stack(by_layer))


def test_even_sigmoids_give_the_loss_k_and_padding_alone_gives_0():
    layer, (x, padding, _) = MixtureOfExperts(DIM, INNER, 12, 3, **DEEPSEEK).double(), batch(0)
    _, statistics = layer(x * 0, return_statistics=True)
    assert load_balancing_loss(statistics).item() == pytest.approx(3)
    _, statistics = layer(x, padding=torch.ones_like(padding), return_statistics=True)
    assert load_balancing_loss(statistics) == 0


CALLS = [
    lambda layer, x: layer(x),
    recompute,
    lambda layer, x: checkpoint(layer, x, use_reentrant=True),
]


def test_the_bias_moves_by_the_load_of_all_ranks_and_counts_each_token_once():
    def program(parallel):
        layer = MixtureOfExperts(DIM, INNER, 12, 3, **DEEPSEEK)
        bias = torch.zeros(12, dtype=torch.float64)
        for step in range(3):
            load = torch.zeros(12)
            for micro, call in enumerate(CALLS):
                batches = [batch(replica, 10 * step + micro) for replica in range(2)]
                layer.eval()  # these picks must not count
                for x, padding, _ in batches:
                    load += layer.router(x[~padding]).choices.flatten().bincount(minlength=12)
                layer.train()
                x, padding, _ = batches[parallel.dp_rank]
                call(lambda x, p=padding: layer(x, padding=p), x.requires_grad_()).sum().backward()
            bias += 0.05 * (load.mean() - load).sign().double()
            update_balancing_bias(layer, rate=0.05)
            assert_close(layer.router.balancing_bias, bias)
        assert bias.min() < 0 < bias.max()

    settings = {"params_dtype": torch.float64, "init_method_std": 0.3, "sequence_parallel": False}
    run_ranks(program, tp=2, dp=2, ep=4, **settings)


def test_the_bias_and_the_logits_stay_in_float32():
    router = Router(DIM, 4, 2, balancing_bias=True, float32_logits=True)
    router.balancing_bias.fill_(1.001)
    x = torch.randn(9, DIM)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(router(x).scores, (x.double() @ router.weight.double().T).softmax(1).float())
    assert_close(router.bfloat16().balancing_bias, torch.full((4,), 1.001), rtol=0, atol=0)


def test_no_file_narrows_the_bias(tmp_path):
    router, file = Router(DIM, 4, 2, balancing_bias=True), tmp_path / "router.safetensors"
    router.balancing_bias.fill_(1.001)
    export(file, router, dtype=torch.bfloat16)
    stored = load_file(file)
    assert stored["weight"].dtype == torch.bfloat16
    assert_close(stored["balancing_bias"], router.balancing_bias, rtol=0, atol=0)
    load_weights(router, {key: x.bfloat16() for key, x in stored.items()}, assign=True)
    assert (router.weight.dtype, router.balancing_bias.dtype) == (torch.bfloat16, torch.float32)
