import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.models.common.lora import add_lora, merge_lora
from mindspeed_mm.parallel import ParallelContext, Schedule
from mindspeed_mm.testing import run_ranks
from tests.training.helpers import WRAPPERS, alone, assert_same, build, loss_of, wrap


def test_an_adapter_is_the_low_rank_update_written_out():
    layer = ColumnParallelLinear(5, 7).double()
    x, keys = torch.randn(3, 5).double(), set(layer.state_dict())
    before = layer(x)
    assert add_lora(layer, 2, alpha=6) == [""]
    assert torch.equal(layer(x), before)
    assert set(layer.state_dict()) == keys | {"adapter.down", "adapter.up"}
    down, up = layer.adapter.down, nn.init.normal_(layer.adapter.up)
    expected = before + 3 * x @ down.T @ up.T
    assert_close(layer(x), expected)
    adapted = layer.state_dict()
    merge_lora(layer)
    assert_close(layer(x), expected)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*adapter\.down"):
        layer.load_state_dict(adapted)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("heads", [(6, 3), (1, 1)], ids=["shared KV head", "empty rank"])
def test_training_and_merging_match_one_device(wrapper, heads):
    def train(parallel):
        inner = build(parallel, heads=heads[0], kv_heads=heads[1], depth=1)
        assert len(add_lora(inner, 3, alpha=5)) == 6
        model = wrap(parallel, inner, wrapper)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for step in range(3):
            optimizer.zero_grad()
            loss_of(parallel, model, step).backward()
            parallel.reduce_gradients(model)
            optimizer.step()
        return inner

    def check(parallel):
        model, reference = train(parallel), train(alone(parallel))
        assert_same(model, reference, tolerance=1e-8)
        if wrapper == "fully_shard":
            with pytest.raises(ValueError, match="load it into a model without FSDP"):
                merge_lora(model)
            return
        loss = loss_of(parallel, model)
        assert merge_lora(model) == merge_lora(reference)
        assert_same(model, reference, tolerance=1e-8)
        assert_close(loss_of(parallel, model), loss, rtol=1e-12, atol=0)

    run_ranks(check, tp=2, cp=2, schedule=Schedule(overlap=True), params_dtype=torch.float64)


def test_targets_freezing_and_dtype():
    model = build(ParallelContext.single_device(params_dtype=torch.bfloat16))
    names = add_lora(model, targets=["blocks.1.*.proj_q", "net.2"], dtype=torch.float32)
    assert names == ["blocks.0.mlp.net.2", "blocks.1.attn.proj_q", "blocks.1.mlp.net.2"]
    add_lora(model, targets="proj_v", dtype=torch.float32)
    model(torch.ones(3, 2, 5).bfloat16()).sum().backward()
    trained = {name: p.grad.dtype for name, p in model.named_parameters() if p.requires_grad}
    assert len(trained) == 10
    assert all(".adapter." in name and dtype == torch.float32 for name, dtype in trained.items())


def test_mistakes_are_refused_before_anything_changes():
    model = build(ParallelContext.single_device())
    with pytest.raises(ValueError, match=r"target 'q_proj'.*'proj_q'"):
        add_lora(model, targets=["proj_k", "q_proj"])
    with pytest.raises(ValueError, match="rank=0"):
        add_lora(model, 0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    add_lora(model)
    with pytest.raises(ValueError, match="has an adapter already"):
        add_lora(model)
    model.blocks[1].attn.proj_q.weight = model.blocks[0].attn.proj_q.weight
    with pytest.raises(ValueError, match="tied to another layer"):
        merge_lora(model)
