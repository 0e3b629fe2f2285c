"""The layer on one device."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

from mindspeed_mm.backends import plain_operators
from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from mindspeed_mm.parallel import ParallelContext, recompute
from tests.delta_net.cases import DIM, Case, check
from tests.delta_net.written_out import layer_written_out
from tests.stand_ins import stand_in
from tests.stand_ins.fla import with_fla


@pytest.mark.parametrize("seed", range(1000, 1008))
def test_it_is_the_recurrence(seed):
    torch.manual_seed(seed)
    check(ParallelContext.single_device(), Case.of_seed(seed))


def test_it_is_transformers_layer():
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    torch.manual_seed(0)
    case = Case(length=100, batch=3, padded=True)
    heads = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    widths = {"hidden_size": DIM, "linear_key_head_dim": 4, "linear_value_head_dim": 5}
    theirs = qwen.Qwen3_5GatedDeltaNet(qwen.Qwen3_5TextConfig(**heads, **widths), 0)
    ours, padding = case.build().float(), case.padding()
    theirs.load_state_dict(ours.state_dict())
    x, upstream = torch.randn(2, 3, 100, DIM)
    actual, expected = ours(x, mask=padding, input_layout="bsh"), theirs(x, None, ~padding)
    torch.autograd.backward([actual, expected], [upstream, upstream])
    gradients = [(ours.get_parameter(name).grad, p.grad) for name, p in theirs.named_parameters()]
    for a, e in [(actual, expected), *gradients]:
        assert (a - e).norm() < 1e-4 * e.norm()  # transformers computes the rule in float32


@pytest.mark.parametrize("device", ["npu", "cuda"])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_on_the_stand_ins(device, autocast):
    torch.manual_seed(0)
    layer, x = (
        Case(key_width=8, value_width=16).build().half().float(),
        torch.randn(70, 2, DIM).half(),
    )
    expected = layer(x.float(), cu_seqlens=[0, 9, 70])
    layer, x = (layer, x.float()) if autocast else (layer.half(), x)
    with stand_in(device) as calls, with_fla(calls):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            actual = layer(x, cu_seqlens=[0, 9, 70])
        actual.sum().backward()
    assert actual.dtype == torch.float16 and (actual - expected).norm() < 5e-3 * expected.norm()
    assert all(p.grad.isfinite().all() for p in layer.parameters())
    assert ("chunk_gated_delta_rule" in [call.op for call in calls]) == (device == "cuda")


@pytest.mark.parametrize(
    "mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"]
)
def test_it_traces_without_values(mode):
    with mode():
        layer, x = GatedDeltaNet(DIM, 3, 6, 4, 5), torch.empty(70, 2, DIM)
        layer(x, mask=torch.zeros(2, 70, dtype=torch.bool), cu_seqlens=[0, 9, 70]).sum().backward()
        assert all(p.grad.shape == p.shape for p in layer.parameters())


@pytest.mark.parametrize("shape", [(0, 2), (5, 0)])
def test_no_tokens_give_gradients_of_zero(shape):
    layer = GatedDeltaNet(DIM, 3, 6, 4, 5)
    layer(torch.empty(*shape, DIM)).sum().backward()
    assert not any(p.grad.any() for p in layer.parameters())


def test_a_gradient_penalty():
    layer, x = Case().build(), torch.randn(9, 2, DIM).double().requires_grad_()
    weights = dict(layer.named_parameters())

    def penalty(out):
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), [*weights.values()])

    with plain_operators():
        actual = penalty(layer(x, cu_seqlens=[0, 4, 9]))
    assert_close(actual, penalty(layer_written_out(weights, x, 3, bounds=[0, 4, 9])))


def test_the_forms_of_padding_and_borders_agree():
    layer, x, padding = Case().build(), torch.randn(9, 2, DIM).double(), torch.arange(9)[None] < 2
    expected = layer(x, mask=padding.expand(2, 9), cu_seqlens=[0, 4, 9])
    assert_close(
        layer(x, mask=padding[:, None, None], cu_seqlens=torch.tensor([0, 4, 9])), expected
    )
    assert not expected[:2].any()
    assert_close(layer(x, mask=padding)[2:], layer(x[2:]))


def test_a_refilled_mask_is_not_recomputed_with():
    layer, padding = Case().build(), torch.zeros(2, 9, dtype=torch.bool)
    out = recompute(lambda x: layer(x, mask=padding), torch.randn(9, 2, DIM).double())
    padding[0, 0] = True
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": torch.zeros(2, 5)}, "dtype torch.float32, but a delta net has no scores"),
        ({"mask": torch.ones(2, 5, dtype=torch.long)}, "attention_mask == 0"),
        ({"mask": torch.zeros(2, 5, 5, dtype=torch.bool)}, r"\[2, 5, 5\], but .* Pass \[2, 5\]"),
        ({"mask": torch.zeros(2, 1, 5, 5, dtype=torch.bool)}, "only leave out padding"),
        ({"mask": torch.zeros(2, 6, 1, 5, dtype=torch.bool)}, "only leave out padding"),
        ({"mask": torch.zeros(2, 4, dtype=torch.bool)}, "never sharded"),
        ({"cu_seqlens": [0, 4]}, "rise from 0 to the length"),
        ({"input_layout": "bhs"}, "'sbh' or 'bsh'"),
        ({"cache": object()}, "keeps no recurrent states"),
        ({"cache": object(), "cu_seqlens": [0, 5]}, "A cache takes no mask"),
    ],
)
def test_wrong_calls(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GatedDeltaNet(DIM, 3, 6, 4, 5)(torch.randn(5, 2, DIM), **options)


def test_a_block_mask_is_refused():
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 5, 5, "cpu")
    with pytest.raises(TypeError, match="is a BlockMask, but a delta net has no scores"):
        GatedDeltaNet(DIM, 3, 6, 4, 5)(torch.randn(5, 2, DIM), mask=mask)


def test_wrong_sizes():
    with pytest.raises(ValueError, match="num_value_heads=4 must be a multiple of num_key_heads=3"):
        GatedDeltaNet(DIM, 3, 4, 4, 5)
    with pytest.raises(ValueError, match="conv_kernel_size=0 must be 1 or more"):
        GatedDeltaNet(DIM, 3, 6, 4, 5, conv_kernel_size=0)
