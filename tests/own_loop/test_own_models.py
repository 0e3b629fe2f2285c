"""Whole inputs in a model of the user's own: that they are equal, and their gradients."""

import io
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from mindspeed_mm.backends import plain_operators
from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.models import from_config
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.models.common.vocabulary import VocabParallelEmbedding, VocabParallelHead
from mindspeed_mm.testing import run_ranks
from tests.own_loop.twin import F64, WIDTH, pair
from tests.training.helpers import alone, build

LAYOUTS = pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 2}], ids=str)
VIT = {"architectures": ["ViTForImageClassification"], "image_size": 8, "patch_size": 4}
VIT |= {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}


def penalty(critic, x):
    x = x.clone().requires_grad_()
    with plain_operators():
        score = critic(x).sin().sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return (slope.norm() - 1).square()


def through_blocks(model, x):
    """The blocks of `twin.Model`, from a whole input to a whole output."""
    parallel = model.parallel
    x = parallel.split_sequence(parallel.replicated_input(x), 0) if parallel else x
    for block in model.blocks:
        x = block(x)
    return parallel.gather_sequence(x, 0) if parallel else x


@pytest.mark.parametrize("wrapper", ["plain", "fully_shard"])
@LAYOUTS
def test_a_penalty_on_the_gradient_of_a_whole_input(layout, wrapper):
    def check(parallel):
        models, x = pair(), torch.randn(5, 2, WIDTH, dtype=torch.float64)
        for model in models:
            del model.embed, model.head
            model.forward = lambda x, model=model: through_blocks(model, x)
        if wrapper == "fully_shard":
            parallel.fully_shard(models[0])
        # The later pass makes FSDP free the weights before the penalty's backward reads them.
        losses = [penalty(model, x) + model(x.cos()).square().mean() for model in models]
        assert_close(*losses, rtol=1e-10, atol=0)
        sum(losses).backward()
        parallel.reduce_gradients(models[0])
        expected = {name: each.grad for name, each in models[1].named_parameters()}
        assert_close(dict(full_gradients(models[0])), expected, rtol=1e-9, atol=1e-9)

    run_ranks(check, **layout, **F64)


@LAYOUTS
def test_a_penalty_through_one_of_our_models(layout):
    def gradients(parallel):
        model = build(parallel, lambda: from_config(VIT, torch.float64))
        x = torch.randn(2, 3, 8, 8, dtype=torch.float64)
        penalty(lambda x: model(x).logits, x).backward()
        parallel.reduce_gradients(model)
        return full_gradients(model)

    def check(parallel):
        assert_close(gradients(parallel), gradients(alone(parallel)), rtol=1e-9, atol=1e-9)

    run_ranks(check, **layout, params_dtype=torch.float64)


@LAYOUTS
def test_the_vocabulary_layers_compare_ids_and_labels(layout):
    def check(parallel):
        same, own = (torch.full((4, 1), value) for value in (1, dist.get_rank()))
        x = parallel.split_sequence(torch.ones(4, 1, 8), 0)
        with pytest.warns(UserWarning, match="input ids differs between ranks"):
            VocabParallelEmbedding(9, 8)(own, partition=parallel.partition(4))
        with pytest.warns(UserWarning, match="input labels differs between ranks"):
            VocabParallelHead(8, 9).loss(x, own)
        with pytest.warns(UserWarning, match="input num_items differs between ranks"):
            VocabParallelHead(8, 9).loss(x, same, num_items=1 + dist.get_rank())
        VocabParallelEmbedding(9, 8)(same + parallel.cp_rank)

    run_ranks(check, **layout)


@pytest.mark.parametrize("differ", [False, True])
@LAYOUTS
def test_a_batch_for_each_rank_of_a_replica_warns_once(layout, differ):
    def count_warnings(parallel):
        layer = TransformerLayer(8, 2, 12)
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            for _ in range(3):
                x = torch.randn(2, 6, 1, 8)[differ * dist.get_rank()]
                layer(parallel.split_sequence(x, 0))
        return ["split_sequence different tensors" in str(each.message) for each in found]

    assert run_ranks(count_warnings, **layout) == [[True] * differ] * 2


def test_a_models_loss_that_ddp_returns_but_nobody_uses():
    def check(parallel):
        model = parallel.ddp(from_config(VIT))
        model(torch.ones(2, 3, 8, 8), torch.tensor([0, 1])).logits.sum().backward()
        parallel.reduce_gradients(model)
        return model.module.classifier.bias.grad.tolist()

    assert run_ranks(check, dp=2) == [[2, 2]] * 2


def test_shards_keep_their_label_through_torchs_checkpoint_wrapper():
    def check(parallel):
        saved, other = (nn.Sequential(TransformerLayer(8, 2, 12)) for _ in range(2))
        saved[0] = checkpoint_wrapper(saved[0])
        torch.save(saved.state_dict(), file := io.BytesIO())
        dist.all_gather_object(files := [None] * 2, file.getvalue())
        other.load_state_dict(torch.load(io.BytesIO(files[parallel.tp_rank])))
        with pytest.raises(RuntimeError, match="only the shard that rank"):
            other.load_state_dict(torch.load(io.BytesIO(files[1 - parallel.tp_rank])))

    run_ranks(check, tp=2)
