"""An attention layer in a layout, held to the same layer written out in float64."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.checkpoint import full_gradients, full_state_dict
from mindspeed_mm.models.common.attention import AttnType, ParallelAttention
from mindspeed_mm.parallel import Partition, recompute
from mindspeed_mm.testing import run_ranks
from tests.block_masks import random_block_mask
from tests.devices import finest_dtype
from tests.reference import attention_written_out

RING = {"context_parallel_algo": "megatron_cp_algo"}
HYBRID = {"context_parallel_algo": "hybrid_cp_algo", "ulysses_degree_in_cp": 2}
MASKS = ("keys", "full", "heads", "additive", "trained")
WIDTH, KEY_WIDTH = 10, 6


class HalfTurn:
    """A user's own RoPE, whose table holds angles."""

    same_for_all_heads = True

    def apply_rotary_pos_emb(self, tokens, freqs):
        a, b = tokens.chunk(2, -1)
        return tokens * freqs.cos() + torch.cat([-b, a], -1) * freqs.sin()


@dataclass(frozen=True)
class Case:
    length: int = 8
    batch: int = 2
    heads: int = 4
    kv_heads: int | None = None
    head_dim: int = 8
    key: str | None = None  # how a separate key is cut: "all", "tp" or "whole"
    key_length: int = 5
    mask: str | torch.Tensor | None = None  # one of MASKS, or "blocks"
    causal: bool = False
    window: int | None = None
    documents: tuple[int, ...] | None = None
    fused: bool = False
    norm: str | None = None  # "layernorm", "rmsnorm" or "across"
    rope: bool = False
    rotary_dim: int | None = None
    gate: bool = False
    sinks: bool = False
    layout: str = "sbh"
    cut: str = "gathered"  # "given" passes the partition; "own" is a lopsided cut, not passed
    call: str = "forward"  # "stages", "checkpoint" or "recompute"
    options: dict = field(default_factory=dict)

    def build(self, cls=ParallelAttention, **options):
        layer = cls(
            WIDTH,
            KEY_WIDTH if self.key else None,
            self.heads,
            self.heads * self.head_dim,
            *[True] * 4,
            use_qk_norm=self.norm is not None,
            norm_type="rmsnorm" if self.norm == "across" else self.norm,
            is_qkv_concat=self.fused,
            attention_type=AttnType.cross_attn if self.key else AttnType.self_attn,
            is_kv_concat=self.fused,
            rope=HalfTurn() if self.rope else None,
            split_kv_in_forward=self.key != "tp",
            num_key_value_heads=self.kv_heads,
            causal=self.causal,
            sliding_window=self.window,
            whole_key=self.key == "whole",
            qk_norm_across_heads=self.norm == "across",
            output_gate=self.gate,
            learned_sinks=self.sinks,
            rotary_dim=self.rotary_dim if self.rope else None,
            **self.options | options,
        ).double()
        whole = full_state_dict(layer)
        layer.load_state_dict({name: 0.4 * torch.randn_like(w) for name, w in whole.items()})
        return layer

    def draw(self, device="cpu"):
        """Return whole inputs, [s, b, d], that every rank draws alike."""
        b, n, sq = self.batch, self.heads, self.length
        sk = self.key_length if self.key else sq
        masks = {
            "keys": torch.rand(b, sk) < 0.4,
            "full": torch.rand(b, sq, sk) < 0.6,
            "heads": torch.rand(1, n, sq, sk) < 0.6,
            "additive": torch.randn(b, 1, 1, sk).double(),
            "trained": torch.randn(1, n, sq, sk).double().requires_grad_(),
        }
        blocks = None
        if isinstance(self.mask, str) and self.mask == "blocks":
            blocks, masks["blocks"] = random_block_mask(b, n, sq, sk, device=device)
        tables = [torch.randn(s, 1, 1, self.rotary_dim or self.head_dim).double() for s in (sq, sk)]
        return SimpleNamespace(
            x=torch.randn(sq, b, WIDTH).double().requires_grad_(),
            key=torch.randn(sk, b, KEY_WIDTH).double().requires_grad_() if self.key else None,
            mask=masks[self.mask] if isinstance(self.mask, str) else self.mask,
            blocks=blocks,
            tables=tables if self.rope else None,
            upstream=torch.randn(sq, b, WIDTH).double(),
        )


def written_out(case, weights, data):
    """The layer as a formula of its whole weights."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normed(name, x):
        if case.norm == "layernorm":
            return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])
        y = x.flatten(2) if case.norm == "across" else x
        y = y / (y.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return (y * weights[f"{name}.weight"]).view(x.shape)

    def rotated(x, table):
        width = table.shape[3]
        return torch.cat(
            [HalfTurn().apply_rotary_pos_emb(x[..., :width], table), x[..., width:]], 3
        )

    source, kv_heads = data.x if data.key is None else data.key, case.kv_heads or case.heads
    if not case.fused:
        q, k, v = linear("proj_q", data.x), linear("proj_k", source), linear("proj_v", source)
    elif case.key:
        q, (k, v) = linear("proj_q", data.x), linear("proj_kv", source).chunk(2, -1)
    else:
        widths = [
            heads * case.head_dim for heads in (case.heads * (1 + case.gate), kv_heads, kv_heads)
        ]
        q, k, v = linear("proj_qkv", data.x).split(widths, -1)
    q, k, v = (t.unflatten(2, (-1, case.head_dim)) for t in (q, k, v))
    q, gate = (q[:, :, 0::2], q[:, :, 1::2].sigmoid()) if case.gate else (q, 1)
    if case.norm:
        q, k = normed("q_norm", q), normed("k_norm", k)
    if case.rope:
        q, k = map(rotated, (q, k), data.tables)
    tensor = data.mask
    while tensor is not None and tensor.dim() < 4:
        tensor = tensor.unsqueeze(1)
    reach = case.window and case.window - 1
    mask = SimpleNamespace(
        tensor=tensor,
        before=reach,
        after=0 if case.causal else reach,
        segments=case.documents and (case.documents, case.documents),
    )
    out = attention_written_out(q, k, v, mask, sinks=weights.get("sinks.weight"))
    return linear("proj_out", (out * gate).flatten(2))


def lopsided(partition):
    """Give the last rank half of what each other rank has, rounded up."""
    kept = [size // 2 for size in partition.sizes[:-1]]
    return Partition((*kept, partition.total - sum(kept)))


def run_layer(parallel, case, layer, data):
    """Cut the inputs, call the layer as the case says, and gather its output."""
    dtype = next(layer.parameters()).dtype

    def local(x, over, cut=None):
        if x is None:
            return None
        x = x if over == "whole" else parallel.split_sequence(x, 0, over, partition=cut)
        return x.to(parallel.device, dtype)

    def laid_out(x):
        return x.transpose(0, 1) if x is not None and case.layout == "bsh" else x

    cut = parallel.partition(case.length)
    cut = lopsided(cut) if case.cut == "own" else cut
    x, key = laid_out(local(data.x, "all", cut)), laid_out(local(data.key, case.key))
    mask = data.mask
    if mask is not None:
        mask = mask.to(parallel.device, dtype if mask.is_floating_point() else None)
    mask, tables, cuts = data.blocks or mask, None, {}
    if case.rope:
        key_axis = {None: ("cp", cut), "all": ("cp",)}.get(case.key, ("whole",))
        tables = local(data.tables[0], "cp", cut), local(data.tables[1], *key_axis)
    if case.cut == "given":
        over = "all" if case.key == "whole" else case.key
        key_cut = parallel.partition(case.key_length, over) if case.key else cut
        cuts = {"partition": cut, "key_partition": key_cut}

    def forward(x, key):
        return layer(x, key, mask, case.layout, tables, cu_seqlens=case.documents, **cuts)

    def stages(x, key):
        qkv = layer.function_before_core_attention(x, key, case.layout, tables, **cuts)
        out = layer.core_attention_flash(*qkv, mask, cu_seqlens=case.documents, **cuts)
        return layer.function_after_core_attention(
            out, case.layout, partition=cuts.get("partition")
        )

    calls = {
        "forward": forward,
        "stages": stages,
        "checkpoint": lambda *inputs: checkpoint(forward, *inputs, use_reentrant=False),
        "recompute": lambda *inputs: recompute(forward, *inputs),
    }
    out = laid_out(calls[case.call](x, key))
    assert len(out) == len(local(data.x, "all", cut))
    return parallel.gather_sequence(out, 0)


def compare(parallel, case, layer=None, tolerance=None):
    """Check the output and every gradient on this rank."""
    finest = finest_dtype(parallel.device)
    tolerance = tolerance or {torch.float64: 1e-10, torch.float32: 5e-5}[finest]
    layer, data = (layer or case.build().to(finest)).to(parallel.device), case.draw(parallel.device)
    whole = full_state_dict(layer)
    weights = {name: w.cpu().double().clone().requires_grad_() for name, w in whole.items()}
    leaves = [x for x in (data.x, data.key, data.mask) if x is not None and x.requires_grad]
    expected = written_out(case, weights, data)
    grads = torch.autograd.grad(expected, [*leaves, *weights.values()], data.upstream)

    actual = run_layer(parallel, case, layer, data)
    actual.backward(data.upstream.to(actual))
    parallel.reduce_gradients(layer)

    def check(name, actual, expected):
        scale = max(float(expected.abs().max()), 1.0) if expected.numel() else 1.0
        assert_close(
            actual.cpu().double(),
            expected,
            rtol=0,
            atol=tolerance * scale,
            msg=lambda m: f"{name}: {m}",
        )

    check("output", actual.detach(), expected.detach())
    for leaf, grad in zip(leaves, grads, strict=False):
        term = leaf.grad.to(parallel.device, finest)
        torch.distributed.all_reduce(term)
        check("input gradient", term / torch.distributed.get_world_size(), grad)
    actual_grads = full_gradients(layer)
    for name, grad in zip(weights, grads[len(leaves) :], strict=True):
        check(name, actual_grads[name], grad)


def assert_matches(case, **layout):
    run_ranks(compare, case, timeout=90, **layout)
