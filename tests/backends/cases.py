"""Seeded random masks, and the comparison with attention written out."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindspeed_mm.backends import AttentionMask, attention
from tests.reference import attention_written_out


def random_bounds(rng, length, count):
    return (0, *sorted(rng.randint(0, length) for _ in range(count - 1)), length)


def random_mask(rng, sq, sk, batch=1, heads=1, device="cpu", tensors=True):
    """Combine any of the parts. Many of the masks leave some rows without a key."""
    tensor = segments = None
    if tensors and rng.random() < 0.5:
        shape = (*(rng.choice([1, size]) for size in (batch, heads, sq)), sk)
        tensor = torch.rand(shape) < rng.choice([0.3, 0.8])
        if rng.random() < 0.4:  # quarters are exact in every dtype
            tensor = (torch.randint(-8, 8, shape) / 4).masked_fill(tensor, -torch.inf)
        tensor = tensor.to(device)
    if rng.random() < 0.4:
        count = rng.randint(1, 4)
        queries = random_bounds(rng, sq, count)
        same = sq == sk and rng.random() < 0.7
        segments = (queries, queries if same else random_bounds(rng, sk, count))
    before = rng.choice([None, None, None, rng.randint(-3, 12), rng.randint(0, 4)])
    after = rng.choice([None, None, 0, 0, rng.randint(-4, 12)])
    return AttentionMask(tensor, before, after, segments)


def random_problem(rng, target):
    sq = rng.randint(1, 14)
    sk = rng.choice([sq, rng.randint(1, 14)])
    batch, kv_heads = rng.randint(1, 3), rng.randint(1, 2)
    heads = kv_heads * rng.randint(1, 3)
    inputs = target.inputs(sq, sk, batch, heads, kv_heads, head_dim=rng.choice([8, 6]))
    return inputs, random_mask(rng, sq, sk, batch, heads, target.device)


def expected_of(inputs, mask, upstream, scale=None):
    """Return the output and the gradients of q, k and v, in float64."""
    leaves = [x.detach().cpu().double().requires_grad_() for x in inputs]
    out = attention_written_out(*leaves, mask, scale)
    return [out, *torch.autograd.grad(out, leaves, upstream.cpu().double())]


def assert_matches(target, inputs, mask, attend=attention, **options):
    out = attend(*inputs, mask, **options)
    assert out.dtype == target.dtype
    upstream = target.randn(*out.shape)
    actual = [out, *torch.autograd.grad(out, inputs, upstream)]
    expected = expected_of(inputs, mask, upstream, options.get("scale"))
    for ours, theirs in zip(actual, expected, strict=True):
        target.assert_close(ours, theirs)


def assert_no_mask_tensor(calls):
    """Check that a stand-in's attention calls are all of the kinds that skip hidden blocks."""
    for call in calls:
        if call.op.startswith("npu_fusion_attention"):
            assert call.atten_mask is None or call.sparse_mode in (3, 4)
        elif "attention" in call.op:
            assert "efficient" not in call.op and getattr(call, "attn_bias", None) is None


class Operators(TorchDispatchMode):
    """Notes the operators that are not views, and the largest storage that any returns."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.names.append(operator.__name__)
        for x in filter(torch.is_tensor, tree_leaves(result)):
            self.largest = max(self.largest, x.untyped_storage().nbytes() // x.element_size())
        return result
