"""Inside `gathered_parameters`, code that knows nothing of shards does as on one device."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_state_dict
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.lora import add_lora
from mindspeed_mm.models.common.vocabulary import VocabParallelEmbedding
from mindspeed_mm.parallel import ParallelContext, gathered_parameters
from mindspeed_mm.testing import assert_replicas_equal, run_ranks
from tests.own_loop.sharded_net import (
    SETTINGS,
    Net,
    assert_same,
    batch,
    no_warnings,
    twins,
    xavier,
)

LAYOUTS = [
    pytest.param("plain", {"tp": 2}, id="tp"),
    pytest.param("ddp", {"dp": 2}, id="ddp"),
    pytest.param("fully_shard", {"dp": 2}, id="fsdp"),
    pytest.param("ddp", {"tp": 2, "cp": 2}, id="tp-ddp", marks=pytest.mark.slow),
    pytest.param("fully_shard", {"tp": 2}, id="tp-fsdp-of-one", marks=pytest.mark.slow),
    pytest.param("fully_shard", {"tp": 2, "dp": 2}, id="tp-fsdp", marks=pytest.mark.slow),
]


def through_data(module):
    """As transformers initialises, which no version counter sees."""
    for parameter in module.parameters(recurse=False):
        parameter.data.normal_(std=0.3)


def backward(model, seed):
    ids, upstream = batch(seed)
    model(ids).backward(upstream)


@pytest.mark.parametrize(("wrapper", "layout"), LAYOUTS)
def test_initialisation_gives_one_devices_weights_and_training_goes_on(wrapper, layout):
    def check(parallel):
        model, plain = twins(parallel, wrapper)
        optimizers = [torch.optim.AdamW(each.parameters()) for each in (model, plain)]
        before = list(model.parameters())
        for step, initialise in enumerate([xavier, lambda net: net.apply(through_data)]):
            backward(model, step)
            backward(plain, step)
            torch.manual_seed(step)
            with no_warnings(), gathered_parameters(model):
                initialise(model)
            torch.manual_seed(step)
            initialise(plain)
            with no_warnings():
                parallel.reduce_gradients(model)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
            assert_same(model, plain)

    run_ranks(check, **layout, **SETTINGS)


@pytest.mark.parametrize(("wrapper", "layout"), LAYOUTS)
def test_one_rank_saves_and_one_rank_loads(wrapper, layout, tmp_path):
    def check(parallel):
        model, plain = twins(parallel, wrapper)
        inner = getattr(model, "module", model)
        with torch.inference_mode(), gathered_parameters(model):
            state = inner.state_dict()
        if dist.get_rank() == 0:
            torch.save(state, tmp_path / "model.pt")
        dist.barrier()
        assert_close(torch.load(tmp_path / "model.pt"), plain.state_dict(), rtol=0, atol=0)
        for loader in (0, dist.get_world_size() - 1):
            plain.apply(through_data)
            with no_warnings(), gathered_parameters(model):
                if dist.get_rank() == loader:
                    inner.load_state_dict(plain.state_dict())
            assert_same(model, plain)

    run_ranks(check, **layout, **SETTINGS)


@pytest.mark.parametrize(("wrapper", "layout"), [LAYOUTS[0], LAYOUTS[2], LAYOUTS[-1]])
def test_submodules_ties_and_nested_blocks(wrapper, layout):
    def check(parallel):
        model, plain = twins(parallel, wrapper)
        backward(model, 0)
        model(batch(0)[0])  # FSDP's root stays gathered
        for name in ("head", "blocks.0.down"):  # neither is one of FSDP's units
            with gathered_parameters(model.get_submodule(name)):
                model.get_submodule(name).load_state_dict(
                    plain.get_submodule(name).apply(through_data).state_dict()
                )
        assert_same(model, plain)
        for outer, inner in ((model, model.blocks[0]), (model.blocks[0], model)):
            with torch.no_grad(), gathered_parameters(outer):
                with gathered_parameters(inner):
                    model.blocks[0].fused.weight[3:8].mul_(2)
                model.blocks[0].fused.weight[0].add_(1)
                plain.blocks[0].fused.weight[3:8].mul_(2)
                plain.blocks[0].fused.weight[0].add_(1)
                model.blocks[0].down.requires_grad_(False)
            assert_same(model, plain)
        assert not model.blocks[0].down.weight.requires_grad

    run_ranks(check, **layout, **SETTINGS)


def test_adapters_shared_heads_and_our_own_initialisation():
    def build(context):
        torch.manual_seed(0)
        layer = ParallelAttention(
            8, None, 4, 8, num_key_value_heads=1, is_qkv_concat=True, parallel=context
        )
        add_lora(layer, 2)
        with gathered_parameters(layer):
            xavier(layer)
            layer.proj_qkv.reset_parameters()
        return layer

    def check(parallel):
        layer = build(parallel)
        alone = build(ParallelContext.single_device(params_dtype=torch.float64))
        assert_close(full_state_dict(layer), dict(alone.state_dict()), rtol=0, atol=0)
        assert_replicas_equal(layer)

    run_ranks(check, tp=2, **SETTINGS)


def test_a_model_can_initialise_itself_on_the_meta_device():
    def check(parallel):
        with torch.device("meta"):
            model = Net(2)
            with gathered_parameters(model):
                assert model.blocks[0].fused.weight.shape == (10, 6)
                xavier(model)
        assert len(model.blocks[0].fused.weight) == (6, 4)[parallel.tp_rank]

    run_ranks(check, tp=2, **SETTINGS)


def test_ranks_that_write_different_values_take_the_first_ones_and_warn():
    def check(parallel):
        model, plain = twins(parallel)
        torch.manual_seed(dist.get_rank())
        with (
            pytest.warns(UserWarning, match="different values.*those of rank 0.*same seed"),
            gathered_parameters(model),
        ):
            model.apply(through_data)
        torch.manual_seed(0)
        assert_same(model, plain.apply(through_data))

    run_ranks(check, tp=2, **SETTINGS)


def test_buffers_follow_an_edit_unless_each_rank_has_its_own():
    def check(parallel):
        norm = nn.BatchNorm1d(3)
        norm.register_buffer("own", torch.full((2,), float(parallel.dp_rank)))
        with gathered_parameters(norm):
            if parallel.dp_rank == 0:
                for buffer in norm.buffers():
                    buffer.fill_(5)
        return norm.running_mean.tolist(), norm.num_batches_tracked.item(), norm.own.tolist()

    assert run_ranks(check, dp=2) == [([5, 5, 5], 5, [5, 5]), ([5, 5, 5], 5, [1, 1])]


@pytest.mark.parametrize(("wrapper", "layout"), [LAYOUTS[0], LAYOUTS[2]])
def test_mistakes_raise_on_every_rank_and_change_no_shard(wrapper, layout):
    def check(parallel):
        model, plain = twins(parallel, wrapper)
        down = model.blocks[0].down
        stale = down.weight

        def refused(match, action, error=RuntimeError):
            with pytest.raises(error, match=match), gathered_parameters(model):
                nn.init.zeros_(model.embed.weight)
                action()
            assert down.weight is stale

        if dist.get_rank() == 1:
            refused("division by zero", lambda: 1 / 0, ZeroDivisionError)
        else:
            refused("Rank 1 raised an error inside gathered_parameters", lambda: None)
        refused("called, or copied, inside gathered_parameters", lambda: model(batch(0)[0]))
        refused("full_parameter", lambda: down.weight.sum().backward())
        refused(
            r"blocks\.0\.down\.weight was added, removed",
            lambda: dist.get_rank() or setattr(down, "weight", nn.Parameter(torch.ones(1))),
        )
        backward(model, 0)
        refused("gradients .* are out of reach", model.zero_grad)
        refused("gradients .* are out of reach", lambda: parallel.clip_grad_norm_(model, 1.0))
        assert_same(model, plain)
        refused(r"shard of blocks\.0\.down\.weight was changed", lambda: stale.detach().mul_(2))

        with gathered_parameters(model):
            optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(RuntimeError, match="Build the optimizer after gathered_parameters"):
            optimizer.step()

    run_ranks(check, **layout, **SETTINGS)


def test_a_copy_from_inside_the_block_does_not_pass_for_a_sharded_model():
    def check(parallel):
        model, _ = twins(parallel)
        with gathered_parameters(model):
            copied = copy.deepcopy(model)
        with pytest.raises(RuntimeError, match="copied, inside gathered_parameters"):
            copied(batch(0)[0])

    run_ranks(check, tp=2, **SETTINGS)


def test_one_device_has_nothing_to_gather():
    model = Net(1)
    weight = model.embed.weight
    with gathered_parameters(model):
        assert model.embed.weight is weight
        model(batch(0)[0]).sum().backward()
    assert weight.grad.any()


def test_an_embedding_resets_its_padding_row_inside_the_block():
    def check(parallel):
        table = VocabParallelEmbedding(7, 3, padding_idx=5)
        with no_warnings(), gathered_parameters(table):
            table.reset_parameters()
        assert full_state_dict(table)["weight"].any(1).tolist() == [i != 5 for i in range(7)]

    run_ranks(check, tp=2)
