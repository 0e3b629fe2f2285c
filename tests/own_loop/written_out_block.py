"""A transformer block in a layout, beside the same block in plain torch."""

from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_gradients, full_state_dict
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import Schedule
from tests.reference import attention_written_out

RING = {"cp": 2, "context_parallel_algo": "megatron_cp_algo"}
FLOAT64 = {"params_dtype": torch.float64, "device": "cpu", "timeout": 60}
OVERLAP = Schedule(overlap=True)
HEAD_GROUPS = Schedule(recompute_head_groups=True)
REGATHER = Schedule(overlap=True, keep_gathered_input=False)

close = partial(assert_close, rtol=1e-9, atol=1e-9)


class Twins:
    """Our block and its formula, with four heads of two features. All ranks draw alike."""

    def __init__(self, parallel, length=9, causal=False, **options):
        self.parallel, self.length, self.causal = parallel, length, causal
        self.rope, self.partition = RotaryEmbedding(2), parallel.partition(length)
        self.block = TransformerLayer(8, 4, 6, causal=causal, rope=self.rope, **options)
        whole = {name: 0.4 * torch.randn_like(w) for name, w in full_state_dict(self.block).items()}
        self.block.load_state_dict(whole)
        self.weights = {name: weight.requires_grad_() for name, weight in whole.items()}

    def draw(self):
        return torch.randn(self.length, 2, 8, dtype=torch.float64)

    def table(self, first=0):
        return self.rope.table(torch.arange(first, first + self.length) ** 2, torch.float64)

    def split(self, x, over="all"):
        return self.parallel.split_sequence(x, 0, over)

    def gather(self, x):
        return self.parallel.gather_sequence(x, 0, partition=self.partition)

    def plain(self, x, mask=None, table=None, cu_seqlens=None, weights=None):
        """The formula. A mask is [b, s, s], and a table covers the whole sequence."""
        weights = self.weights if weights is None else weights

        def linear(name, x):
            return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

        def norm(name, x):
            x = x - x.mean(-1, keepdim=True)
            x = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
            return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def turned(x):
            return x * table[:, :, :1] + torch.stack([-x[..., 1], x[..., 0]], -1) * table[:, :, 1:]

        normed = norm("norm1", x)
        q, k, v = (linear(f"attn.proj_{role}", normed).unflatten(2, (-1, 2)) for role in "qkv")
        if table is not None:
            q, k = turned(q), turned(k)
        hidden = SimpleNamespace(
            tensor=None if mask is None else mask[:, None],
            before=None,
            after=0 if self.causal else None,
            segments=cu_seqlens and (cu_seqlens, cu_seqlens),
        )
        x = x + linear("attn.proj_out", attention_written_out(q, k, v, hidden).flatten(2))
        return x + linear("mlp.net.2", F.gelu(linear("mlp.net.0.proj", norm("norm2", x))))

    def assert_same_gradients(self):
        """Compare what the backward passes so far have left in the two, and clear it."""
        self.parallel.reduce_gradients(self.block)
        actual = full_gradients(self.block)
        for name, weight in self.weights.items():
            ours, theirs = actual.get(name), weight.grad
            close(*(torch.zeros_like(weight) if x is None else x for x in (ours, theirs)))
            weight.grad = None
        self.block.zero_grad()
