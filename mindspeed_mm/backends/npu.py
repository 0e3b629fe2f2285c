"""Ascend's fused operators. Every call is valid from torch_npu 2.9 on.

A tensor on an NPU means that torch_npu is loaded, so the operators are reached through
`torch.ops.npu`, which torch.compile can trace.
"""

import functools
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .derivatives import first_order_only
from .kernel import (
    HALF_DTYPES,
    SILENT_LSE,
    Case,
    Gradients,
    Kernel,
    Options,
    Result,
    additive,
    is_packed_window,
    packed_bounds,
)
from .mask import AttentionMask, fold, has_band, hidden_keys
from .pages import PagedCache, PagedPlan
from .tracing import constant, run_when_traced

PAGE_SIZE = 128

_DTYPES = (*HALF_DTYPES, torch.float32)
_MAX_HEADS = 256
_MAX_HEAD_DIM = 768
_MAX_PAGED_SEQUENCES = 4096
_MAX_DECODED_KEYS = 262_144
_STATISTIC_LANES = 8
_UNBOUNDED = 2**31 - 1
_FULL_MASK, _CAUSAL, _BAND = 1, 3, 4  # values of sparse_mode; the last two align bottom-right


class FusionKernel(Kernel):
    """`npu_fusion_attention`. Bands and segments are symbolic; a mask tensor must be Sq x Sk."""

    name = "npu_fusion_attention"
    strip_rows = 2048
    pack_limits = 1024, 1_000_000
    broadcasts_masks = False

    def takes(self, mask: AttentionMask, sq: int, sk: int, batch: int) -> bool:
        if mask.tensor is None:
            fits = mask.segments is None or _can_pack(*mask.segments, batch)
            return fits and is_packed_window(mask, sq, sk)
        # Strips keep the written-out mask small, but their number would tie a graph to a length.
        return mask.segments is None and (torch.compiler.is_compiling() or sq <= self.strip_rows)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        graph_mode = _in_graph_mode()
        layout, arguments, blind = _arguments(q, k, mask, options, graph_mode)
        ops = torch.ops.npu
        operator = ops.npu_fusion_attention_v3 if graph_mode else ops.npu_fusion_attention
        out, row_max, row_sum, _, *state = operator(
            *(_to_layout(x, layout) for x in (q, k, v)),
            q.shape[2],
            layout,
            scale=options.scale,
            **arguments,
        )
        out = _from_layout(first_order_only(out), layout, q)
        if blind is not None:
            out = out.masked_fill(blind[..., None], 0)
        lse = row_max.detach()[..., 0]
        if options.needs_lse and not out.requires_grad:  # the derivative keeps its own statistics
            lse = lse + row_sum[..., 0].log()
        lse = _unpack(lse, q) if layout == "TND" else lse.permute(2, 0, 1)
        return Result(out, lse, dict(zip(("seed", "offset", "numels"), state, strict=False)))

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        options: Options,
        result: Result,
    ) -> Gradients:
        state = result.state or {}
        graph_mode = "numels" not in state if state else _in_graph_mode()
        layout, arguments, blind = _arguments(q, k, mask, options, graph_mode)
        lse = result.lse if blind is None else torch.where(blind, SILENT_LSE, result.lse)
        lse = _to_layout(lse, "TND") if layout == "TND" else lse.permute(1, 2, 0)
        # The operator uses exp(score - max) / sum, so the log-sum-exp and 1 can stand for them.
        row_max = lse[..., None].expand(*lse.shape, _STATISTIC_LANES).contiguous()
        ops = torch.ops.npu
        operator = ops.npu_fusion_attention_grad_v3 if graph_mode else ops.npu_fusion_attention_grad
        dq, dk, dv, *_ = operator(
            *(_to_layout(x, layout) for x in (q, k, v, grad)),
            q.shape[2],
            layout,
            softmax_max=row_max,
            softmax_sum=_ones_like(row_max),
            attention_in=_to_layout(result.out, layout),
            scale_value=options.scale,
            **arguments,
            **state,
        )
        return _from_layout(dq, layout, q), _from_layout(dk, layout, k), _from_layout(dv, layout, k)


@run_when_traced
def _has_graph_operator() -> bool:
    return hasattr(torch.ops.npu, "npu_fusion_attention_v3")


def _in_graph_mode() -> bool:
    return torch.compiler.is_compiling() and _has_graph_operator()


@functools.cache
def _ones(count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(count, dtype=torch.float32, device=device)


def _ones_like(x: Tensor) -> Tensor:
    """Return ones for reading only, from a few buffers that all shapes share."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return torch.ones_like(x)
    return _ones(1 << (x.numel() - 1).bit_length(), x.device)[: x.numel()].view(x.shape)


def _to_layout(x: Tensor, layout: str) -> Tensor:
    if layout == "SBH":
        return x.flatten(2)
    if layout == "BNSD":
        return x.permute(1, 2, 0, 3)
    return x.transpose(0, 1).flatten(0, 1) if layout == "TND" else x.transpose(0, 1)


def _from_layout(x: Tensor, layout: str, like: Tensor) -> Tensor:
    if layout == "SBH":
        return x.unflatten(2, like.shape[2:])
    if layout == "BNSD":
        return x.permute(2, 0, 1, 3)
    return _unpack(x, like) if layout == "TND" else x.transpose(0, 1)


def _unpack(x: Tensor, like: Tensor) -> Tensor:
    return x.unflatten(0, (like.shape[1], like.shape[0])).transpose(0, 1)


def _arguments(
    q: Tensor, k: Tensor, mask: AttentionMask, options: Options, graph_mode: bool
) -> tuple[str, dict[str, Any], Tensor | None]:
    """Return the layout, the keywords that forward and backward share, and the blind rows."""
    sq, batch, sk = q.shape[0], q.shape[1], k.shape[0]
    layout = "TND" if mask.segments is not None else options.layout.upper()
    queries, keys = mask.segments or ((0, sq), (0, sk))
    if layout == "TND" and (mask.tensor is not None or not _can_pack(queries, keys, batch)):
        layout = "BSND"  # the same memory order, and it takes a mask for each sample
    arguments: dict[str, Any] = {"keep_prob": 1.0 - options.dropout}
    if layout == "TND":
        for name, bounds in (("actual_seq_qlen", queries), ("actual_seq_kvlen", keys)):
            ends = list(packed_bounds(bounds, batch)[1:])
            arguments[name] = torch.tensor(ends, device="cpu") if graph_mode else ends
        # By default the statistics are labelled [T, N, 8] but stored in another order.
        arguments["softmax_layout"] = "TND"
    blind = None
    if mask.tensor is not None:
        masking, blind = _tensor_arguments(q, sk, mask, options.scale)
        arguments.update(masking)
    elif has_band(mask):
        arguments.update(_band_arguments(q, mask.before, mask.after, "tockens"))  # sic
    return layout, arguments, blind


def _can_pack(queries: tuple[int, ...], keys: tuple[int, ...], batch: int) -> bool:
    sequences, tokens = batch * (len(queries) - 1), batch * max(queries[-1], keys[-1])
    most_sequences, most_tokens = FUSION.pack_limits
    return sequences <= most_sequences and tokens <= most_tokens


def _compressed_mask(device: torch.device) -> Tensor:
    """Build the one mask that stands for every band. Without it, sparse_mode is ignored."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def _band_arguments(q: Tensor, before: int | None, after: int | None, word: str) -> dict[str, Any]:
    return {
        "atten_mask": constant(_compressed_mask, q),
        "sparse_mode": _CAUSAL if before is None and after == 0 else _BAND,
        f"pre_{word}": _UNBOUNDED if before is None else min(before, _UNBOUNDED),
        f"next_{word}": _UNBOUNDED if after is None else min(after, _UNBOUNDED),
    }


def _tensor_arguments(
    q: Tensor, sk: int, mask: AttentionMask, scale: float
) -> tuple[dict[str, Any], Tensor]:
    sq, batch, heads, _ = q.shape
    tensor = fold(mask, sq, sk, q.device)
    assert tensor is not None
    hidden = hidden_keys(tensor)
    blind = hidden.all(-1, keepdim=True)
    # The operator's result for a row without keys is undefined, so such a row sees every key
    # and is zeroed afterwards.
    samples = tensor.shape[0] if tensor.shape[1] == 1 else batch
    opened = (hidden & ~blind).expand(samples, -1, sq, sk)
    arguments = {"atten_mask": opened.contiguous(), "sparse_mode": _FULL_MASK}
    if tensor.dtype != torch.bool:
        # `pse` is added before the scale, and none of its axes but the batch broadcasts.
        limit = torch.finfo(torch.float32).max / 2
        bias = (tensor.masked_fill(hidden, 0).float() / scale).clamp(-limit, limit)
        arguments["pse"] = additive(bias, q.dtype).expand(-1, heads, sq, sk).contiguous()
    return arguments, blind[..., 0].permute(2, 0, 1)


FUSION = FusionKernel()


def choose_kernel(case: Case) -> Kernel | str:
    """Return the fused kernel for the case, or the reason why there is none."""
    if case.dtype not in _DTYPES:
        return f"npu_fusion_attention does not take {case.dtype}"
    if case.num_heads > _MAX_HEADS:
        return f"npu_fusion_attention takes at most {_MAX_HEADS} heads"
    if case.head_dim > _MAX_HEAD_DIM:
        return f"npu_fusion_attention takes heads at most {_MAX_HEAD_DIM} wide"
    return FUSION


def attend_to_pages(
    q: Tensor, cache: PagedCache, plan: PagedPlan, scale: float, before: int | None
) -> Tensor | None:
    """Attend with the paged inference operator, or return None outside its limits."""
    _, heads, head_dim = q.shape
    kv_heads = cache.keys.shape[2]
    if (
        q.dtype not in HALF_DTYPES
        or cache.block_size not in (128, 256, 384, 512)
        or head_dim not in (64, 128)
        or heads > min(64 * kv_heads, _MAX_HEADS)
    ):
        return None
    key = "npu calls", cache.num_blocks
    if key not in plan.prepared:
        plan.prepared[key] = _paged_calls(plan, cache.num_blocks)
    if (calls := plan.prepared[key]) is None:
        return None
    outs = [
        torch.ops.npu.npu_fused_infer_attention_score(
            q[tokens].contiguous(),
            cache.keys.flatten(2),
            cache.values.flatten(2),
            input_layout="TND",
            block_size=cache.block_size,
            num_heads=heads,
            num_key_value_heads=kv_heads,
            scale=scale,
            **sequences,
            **_band_arguments(q, before, 0, "tokens"),
        )[0]
        for tokens, sequences in calls
    ]
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _paged_calls(plan: PagedPlan, num_blocks: int) -> list[tuple[slice, dict[str, Any]]] | None:
    """Return the tokens of each call and the keywords for its sequences, if all fit into calls.

    The operator counts a block once for each sequence that reads it, and wants a cache of at
    least that many. Sequences that share a prefix can exceed it.
    """
    starts, blocks = [0], 0
    for index, (new, length) in enumerate(zip(plan.new_tokens, plan.lengths, strict=True)):
        needed = -(-length // plan.block_size)
        if needed > num_blocks or (new == 1 and length > _MAX_DECODED_KEYS):
            return None
        if blocks + needed > num_blocks or index - starts[-1] == _MAX_PAGED_SEQUENCES:
            starts.append(index)
            blocks = 0
        blocks += needed
    calls = []
    for start, stop in pairwise([*starts, len(plan.lengths)]):
        first, *ends = plan.query_bounds[start : stop + 1]
        sequences = {
            "actual_seq_lengths": [end - first for end in ends],  # cumulative, unlike the next
            "actual_seq_lengths_kv": plan.lengths[start:stop],
            "block_table": plan.block_table[start:stop],
        }
        calls.append((slice(first, ends[-1]), sequences))
    return calls


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    """Normalise with the fused operator, or return None outside its limits."""
    if x.dtype not in _DTYPES or not 2 <= x.dim() <= 8 or x.numel() == 0:
        return None
    if weight is not None and weight.dtype == x.dtype and weight.dim() == 1:
        return first_order_only(torch.ops.npu.npu_rms_norm(x, weight, eps)[0])
    normed = first_order_only(torch.ops.npu.npu_rms_norm(x, x.new_ones(x.shape[-1]), eps)[0])
    return normed if weight is None else normed * weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
    """Rotate with the fused operator, or return None outside its limits."""
    wide = torch.promote_types(x.dtype, cos.dtype)
    if wide not in _DTYPES or x.dim() != 4 or x.numel() == 0 or cos.shape != sin.shape:
        return None
    length, batch, heads, head_dim = x.shape
    shared = cos.shape == (length, 1, 1, head_dim)
    if interleaved:
        fits = shared and batch * heads < 1000
    else:
        fits = (shared or cos.shape == (length, batch, 1, head_dim)) and max(batch, heads) < 1000
    if not fits or head_dim >= 896:
        return None
    mode = "interleave" if interleaved else "half"
    if x.dtype == cos.dtype == sin.dtype:
        return first_order_only(torch.ops.npu.npu_rotary_mul(x, cos, sin, mode))
    turned = torch.ops.npu.npu_rotary_mul(x.to(wide), cos.to(wide), sin.to(wide), mode)
    return first_order_only(turned).to(x.dtype)


def takes_swiglu(x: Tensor) -> bool:
    return x.dtype in _DTYPES and x.numel() > 0


def swiglu(x: Tensor, dim: int) -> Tensor:
    """Return silu(first half) * second half of a contiguous tensor."""
    return first_order_only(torch.ops.npu.npu_swiglu(x, dim))
