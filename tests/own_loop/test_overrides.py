"""What a user assigns to a layer takes effect, or is refused."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.models.common.attention import (
    FlashAttention,
    JointAttention,
    MultiHeadSparseAttentionSBH,
    ParallelAttention,
)
from mindspeed_mm.models.common.diffusion import SingleStreamBlock
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing import run_ranks


def sharp(q, k, v):
    heads = (rearrange(x, "s b h e -> b h s e") for x in (q, k, v))
    return rearrange(F.scaled_dot_product_attention(*heads, scale=300.0), "b h s e -> s b (h e)")


class Sharp(nn.Module):
    def forward(self, q, k, v, mask):
        return sharp(q, k, v)


def written_out(layer, x, source):
    inputs = zip((layer.proj_q, layer.proj_k, layer.proj_v), (x, source, source), strict=True)
    qkv = (F.linear(tokens, linear.weight).unflatten(2, (2, 4)) for linear, tokens in inputs)
    return F.linear(sharp(*qkv), layer.proj_out.weight)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 2}], ids=["tp2", "cp2"])
def test_a_module_assigned_to_the_core(layout):
    def program(parallel):
        alone = ParallelContext.single_device(params_dtype=torch.float64)
        x, text, upstream = (torch.randn(n, 2, 8).double() for n in (7, 3, 7))
        for key in (None, text):
            whole = ParallelAttention(8, None, 2, 8, parallel=alone)
            expected = written_out(whole, x.requires_grad_(), x if key is None else key)
            (gradient,) = torch.autograd.grad(expected, x, upstream)
            on_its_own = [Sharp()] if parallel.cp_size == 1 or key is not None else []
            for core in (FlashAttention(300.0), *on_its_own):
                layer = ParallelAttention(8, None, 2, 8, whole_key=key is not None)
                layer.load_state_dict(whole.state_dict())
                layer.core_attention_flash = core
                out = copy.deepcopy(layer)(parallel.split_sequence(x, 0), key)
                out = parallel.gather_sequence(out, 0)
                (term,) = torch.autograd.grad(out, x, upstream)
                torch.distributed.all_reduce(term)
                assert_close((out, term / 2), (expected, gradient))

    run_ranks(program, **layout, params_dtype=torch.float64)


def test_an_assigned_module_is_the_attribute_until_it_is_deleted():
    layer, x, core = ParallelAttention(8, None, 2, 8), torch.randn(5, 2, 8), Sharp()
    built_in = layer(x)
    layer.core_attention_flash = core
    assert layer.core_attention_flash is core and core in layer.children()
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert_close(compiled(x), written_out(layer, x, x))
    del layer.core_attention_flash
    assert_close(layer(x), built_in)


def test_an_overridden_core_refuses_a_cache():
    class Subclass(ParallelAttention):
        def core_attention_flash(self, q, k, v, mask):
            return sharp(q, k, v)

    class Before(ParallelAttention):
        def function_before_core_attention(self, *inputs):
            q, k, v = super().function_before_core_attention(*inputs)
            return q * 600, k, v

    assigned, x = ParallelAttention(8, None, 2, 8), torch.randn(5, 2, 8)
    assigned.core_attention_flash = Sharp()
    cache = mock.Mock(attend=lambda _, *qkv: FlashAttention()(*qkv))
    for layer in (assigned, Subclass(8, None, 2, 8)):
        with pytest.raises(ValueError, match="core_attention_flash is overridden, but a cache"):
            layer(x, cache=cache)
    remedy = Before(8, None, 2, 8)
    assert_close(remedy(x, cache=cache), written_out(remedy, x, x))


@pytest.mark.parametrize(
    ("name", "options", "remedy"),
    [("q_norm", {}, "use_qk_norm=True"), ("proj_k", {"is_qkv_concat": True}, "concat=False")],
)
def test_a_module_that_the_layer_never_calls(name, options, remedy):
    layer = ParallelAttention(8, None, 2, 8, **options)
    setattr(layer, name, nn.Tanh())
    with pytest.raises(ValueError, match=f"assigned to {name}.*{remedy}"):
        layer(torch.randn(5, 2, 8))


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        ("", "core_attention_flash", Sharp(), "one core for both"),
        ("text", "core_attention_flash", Sharp(), "one core for both"),
        ("text", "softmax_scale", 2.0, "Set image.softmax_scale"),
    ],
)
def test_joint_attention_has_the_images_core(owner, name, value, words):
    joint, streams = JointAttention(8, 2), torch.randn(2, 5, 2, 8)
    built_in = joint(*streams)[1]
    remedy = copy.deepcopy(joint)
    setattr(remedy.image, name, value)
    assert not torch.equal(remedy(*streams)[1], built_in)
    setattr(joint.get_submodule(owner), name, value)
    with pytest.raises(ValueError, match=words):
        joint(*streams)


def test_the_attention_of_a_single_stream_block():
    block, x, condition = SingleStreamBlock(8, 2, 12), torch.randn(5, 2, 8), torch.randn(2, 8)
    block.attn.register_forward_hook(lambda _, __, out: out * 0)
    assert_close(block(x, condition), x, rtol=0, atol=0)
    block.attn.function_after_core_attention = lambda out, layout: out
    with pytest.raises(ValueError, match="the block's proj_out"):
        block(x, condition)


def test_a_sparse_pattern_that_is_assigned():
    built = MultiHeadSparseAttentionSBH(8, None, 2, 8, sparse1d=True, sparse_n=2)
    assigned, x = MultiHeadSparseAttentionSBH(8, None, 2, 8), torch.randn(8, 2, 8)
    assigned.load_state_dict(built.state_dict())
    assigned.sparse1d, assigned.sparse_n = True, 2
    assert_close(assigned(x), built(x))


def test_the_parts_of_a_feed_forward_layer():
    mlp, x = FeedForward(8, activation_fn="swiglu", final_dropout=True).eval(), torch.randn(5, 8)
    mlp.double().net[0].activation, mlp.net[1] = nn.Sigmoid(), nn.Softplus().eval()
    mlp.net.append(nn.Softsign())
    value, gate = F.linear(x.double(), *mlp.net[0].proj.parameters()).chunk(2, -1)
    expected = F.softsign(F.linear(F.softplus(value * gate.sigmoid()), *mlp.net[2].parameters()))
    assert_close(mlp(x.double()), expected)
