"""Stock models train on the real torch_npu under `parallelize`, through the fused kernel."""

from collections import Counter

import pytest
import torch

from mindspeed_mm import backends, parallelize
from tests.dry_run import counting, mark, real_integers, run_dry
from tests.dry_run.test_families import calls_in_blocks
from tests.stock import diffusers_transformers, transformers_models

CASES = diffusers_transformers.CASES | transformers_models.CASES
EXCHANGES = 2 * 4  # two blocks, each for its queries, keys, values and output


def step(parallel, name):
    backends.forbid_fallback()
    model = parallelize(CASES[name].build().to(parallel.device, torch.bfloat16).train())
    batch = {key: x.to(parallel.device) for key, x in CASES[name].inputs().items()}
    batch = {key: x.bfloat16() if x.is_floating_point() else x for key, x in batch.items()}
    for block in model.modules():
        if type(block).__name__ in model._no_split_modules:
            block.register_forward_pre_hook(lambda *_: mark("enter"))
            block.register_forward_hook(lambda *_: mark("leave"))
    with real_integers():
        model(**batch)  # the first call also compares the weights of the ranks
    with counting() as forward, real_integers():
        output = model(**batch)[0]
    with counting() as backward:
        output.float().square().mean().backward()
    return forward, backward


def assert_stays_on_the_device(forward, backward, attentions):
    assert forward.fallbacks == backward.fallbacks == []
    assert forward.kernels.count("aclnnFlashAttentionScore") == attentions
    assert backward.kernels.count("aclnnFlashAttentionScoreGrad") == attentions
    in_blocks = Counter(call.kind for call in calls_in_blocks(forward))
    assert in_blocks["collective"] == EXCHANGES
    assert in_blocks["device wait"] == in_blocks["host message"] == 0
    assert len(forward.host_messages) == 1  # the ranks compare their inputs
    assert backward.device_waits == backward.host_messages == []


def test_wan_exchanges_heads_and_gathers_only_its_result():
    for forward, backward in run_dry(step, "WanTransformer3DModel", cp=2):
        assert_stays_on_the_device(forward, backward, attentions=4)  # two read the prompt
        assert forward.collectives == ["HcclAlltoAll"] * EXCHANGES + ["HcclAllGather"]
        assert backward.collectives == ["HcclReduceScatter"] + ["HcclAlltoAll"] * EXCHANGES


@pytest.mark.parametrize(
    ("name", "exchange"),
    [("LlamaForCausalLM, unpadded", "HcclAlltoAll"), ("LlamaForCausalLM", "HcclAlltoAllV")],
    ids=["20 tokens", "17 tokens with padding"],
)
def test_llama_exchanges_heads_and_gathers_no_logits(name, exchange):
    for forward, backward in run_dry(step, name, cp=2):
        assert_stays_on_the_device(forward, backward, attentions=2)
        assert forward.collectives == [exchange] * EXCHANGES + ["HcclAllReduce"]
        assert backward.collectives == ["HcclAllReduce"] + [exchange] * EXCHANGES
