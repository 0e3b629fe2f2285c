"""Attention on `npu_fusion_attention`."""

import functools
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.derivatives import first_order_only
from mindspeed_mm.backends.kernel import (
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
from mindspeed_mm.backends.mask import AttentionMask, fold, has_band, hidden_keys
from mindspeed_mm.backends.tracing import constant, run_when_traced

from ._block_sparse import BLOCK_SPARSE

DTYPES = (*HALF_DTYPES, torch.float32)
MAX_HEADS = 256
_MAX_HEAD_DIM = 768
_STATISTIC_LANES = 8
_UNBOUNDED = 2**31 - 1
_FULL_MASK, _CAUSAL, _BAND = 1, 3, 4  # values of sparse_mode; the last two align bottom-right


class FusionKernel(Kernel):
    """`npu_fusion_attention`. Bands and segments are symbolic; a mask tensor must be Sq x Sk."""

    name = "npu_fusion_attention"
    strip_rows = 2048
    pack_limits = 1024, 1_000_000
    broadcasts_masks = False
    takes_sinks = True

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
        if options.sinks is not None:
            arguments["sink"] = options.sinks.float()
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
        arguments.update(band_arguments(q, mask.before, mask.after, "tockens"))  # sic
    return layout, arguments, blind


def _can_pack(queries: tuple[int, ...], keys: tuple[int, ...], batch: int) -> bool:
    sequences, tokens = batch * (len(queries) - 1), batch * max(queries[-1], keys[-1])
    most_sequences, most_tokens = FUSION.pack_limits
    return sequences <= most_sequences and tokens <= most_tokens


def _compressed_mask(device: torch.device) -> Tensor:
    """Build the one mask that stands for every band. Without it, sparse_mode is ignored."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def band_arguments(q: Tensor, before: int | None, after: int | None, word: str) -> dict[str, Any]:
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
    without_blind_rows = (hidden & ~blind).expand(samples, -1, sq, sk)
    arguments = {"atten_mask": without_blind_rows.contiguous(), "sparse_mode": _FULL_MASK}
    if tensor.dtype != torch.bool:
        # `pse` is added before the scale, and none of its axes but the batch broadcasts.
        limit = torch.finfo(torch.float32).max / 2
        bias = (tensor.masked_fill(hidden, 0).float() / scale).clamp(-limit, limit)
        arguments["pse"] = additive(bias, q.dtype).expand(-1, heads, sq, sk).contiguous()
    return arguments, blind[..., 0].permute(2, 0, 1)


FUSION = FusionKernel()


def choose_kernel(case: Case) -> Kernel | str:
    """Return the fused kernel for the case, or the reason why there is none."""
    if case.dtype not in DTYPES:
        return f"npu_fusion_attention does not take {case.dtype}"
    if case.num_heads > MAX_HEADS:
        return f"npu_fusion_attention takes at most {MAX_HEADS} heads"
    if case.head_dim > _MAX_HEAD_DIM:
        return f"npu_fusion_attention takes heads at most {_MAX_HEAD_DIM} wide"
    return BLOCK_SPARSE if BLOCK_SPARSE.suits(case) else FUSION
