import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode

from mindspeed_mm.backends import (
    AttentionMask,
    FallbackWarning,
    attention,
    block_backward,
    block_forward,
    forbid_fallback,
    rms_norm,
    rotate,
    swiglu,
)
from tests.backends.cases import assert_matches
from tests.backends.targets import Target, both, on

CPU = Target("cpu", torch.float32)
NPU = Target("npu", torch.float32, real=False, variant={"version": "2.13"})


def nop(graph, inputs):
    return make_boxed_func(graph.forward)


def compiled(function):
    """Trace forward and backward without generating code. Also return the list of graphs."""
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return nop(graph, inputs)

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=keep, bw_compiler=nop)
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True), graphs


def three_masks(q, k, v, padding):
    masks = None, AttentionMask(after=0), AttentionMask(padding)
    return torch.stack([attention(q, k, v, mask) for mask in masks])


@on([CPU, NPU, Target("npu", torch.float32), *both("cuda", torch.float16)])
def test_one_graph_serves_every_length(target):
    function, graphs = compiled(three_masks)
    for length in (11, 16, 5):
        inputs = target.inputs(length, length)
        padding = (torch.rand(2, 1, 1, length) < 0.4).to(target.device)
        outs = function(*inputs, padding), three_masks(*inputs, padding)
        upstream = target.randn(*outs[0].shape)
        ours, eager = ([out, *torch.autograd.grad(out, inputs, upstream)] for out in outs)
        for actual, expected in zip(ours, eager, strict=True):
            target.assert_close(actual, expected)
    assert len(graphs) == 1
    if target is NPU:
        assert "npu_fusion_attention_v3" in graphs[0].code


@on([CPU])
def test_tiles_compile_to_one_graph_too(target):
    function, graphs = compiled(lambda q, k, v, _: attention(q, k, v, AttentionMask(after=0)))
    for sq, sk in ((5, 11), (7, 20)):
        assert_matches(target, target.inputs(sq, sk), AttentionMask(after=0), function)
    assert len(graphs) == 1


@on([CPU])
def test_the_elementwise_operators_compile(target):
    def block(x, table, weight):
        return swiglu(rotate(rms_norm(x, weight, 1e-6), table, table, True), x)

    function, graphs = compiled(block)
    for length in (5, 9):
        inputs = target.randn(length, 2, 3, 4), target.randn(length, 1, 1, 4), target.randn(4)
        target.assert_close(function(*inputs), block(*inputs))
    assert len(graphs) == 1


@on([CPU])
def test_a_fall_is_reported_when_compiled(target):
    forbid_fallback(False)
    bias = target.randn(1, 1, 1, 5).requires_grad_()
    function = torch.compile(attention, backend="eager", fullgraph=True)
    with pytest.warns(FallbackWarning, match="requires a gradient"):
        function(*target.inputs(5, 5), AttentionMask(bias))


@pytest.mark.filterwarnings("ignore::mindspeed_mm.backends.FallbackWarning")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_fake_tensors_go_forward_and_backward(dropout):
    forbid_fallback(not dropout)
    with FakeTensorMode():
        q, k, v = CPU.inputs(300, 400)
        padding = torch.zeros(2, 1, 1, 400, dtype=torch.bool)
        for mask in (None, AttentionMask(padding, after=0), AttentionMask(before=9, after=0)):
            attention(q, k, v, mask, dropout=dropout).sum().backward()
            out, lse = block_forward(q, k, v, mask, scale=1.0)
            assert block_backward(out, q, k, v, out, lse, mask, scale=1.0)[1].shape == k.shape
        assert q.grad.shape == q.shape


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_cuda_calls_agree_with_torchs_own_shape_functions(dtype):
    masks = AttentionMask(after=0), AttentionMask(segments=((0, 2, 5), (0, 3, 7)))
    with Target("cuda", dtype, real=False).active(), FakeTensorMode():
        inputs = Target("cpu", dtype).inputs(5, 7, head_dim=12)
        for mask in masks:
            out, lse = block_forward(*inputs, mask, scale=1.0)
            assert (out.shape, lse.shape) == ((5, 2, 4, 12), (5, 2, 4))
            grads = block_backward(out, *inputs, out, lse, mask, scale=1.0)
            assert [x.shape for x in grads] == [x.shape for x in inputs]
