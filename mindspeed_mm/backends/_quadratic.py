"""Attention in plain operators, for what no fused kernel does. It holds all Sq x Sk scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernel import (
    Gradients,
    Kernel,
    Options,
    Result,
    additive,
    at_least_float32,
    repeat_heads,
    sum_over_groups,
)
from .mask import AttentionMask, fold, written_out


class QuadraticKernel(Kernel):
    name = "quadratic"
    takes_blocks = takes_sinks = True

    def takes(self, mask: AttentionMask, sq: int, sk: int, batch: int) -> bool:
        return True

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, options: Options
    ) -> Result:
        with torch.autocast(_autocast_type(q), enabled=False):
            query, key, value = (_widen(x, q) for x in (q, k, v))
            scores = _scores(query, key, mask, options.scale)
            if options.sinks is not None:  # one more key, whose value is zero
                sinks = options.sinks[:, None, None].expand(*scores.shape[:3], 1)
                scores, value = torch.cat([scores, sinks.to(scores)], 3), F.pad(value, (0, 0, 0, 1))
            lse = scores.detach().logsumexp(-1, keepdim=True)
            blind = lse == -torch.inf
            weights = F.dropout(scores.masked_fill(blind, 0).softmax(-1), options.dropout)
            out = (weights @ value).masked_fill(blind, 0)
        return Result(out.permute(2, 0, 1, 3).to(q.dtype), lse[..., 0].permute(2, 0, 1))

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
        # Only the block form comes here, and it has no dropout.
        with torch.autocast(_autocast_type(q), enabled=False):
            grad, query, key, value, out = (_widen(x, q) for x in (grad, q, k, v, result.out))
            lse = result.lse.permute(1, 2, 0)[..., None]
            weights = (_scores(query, key, mask, options.scale) - lse).exp()
            centred = grad @ value.mT - (grad * out).sum(-1, keepdim=True)
            dscores = weights * centred * options.scale
            dq, dk, dv = (
                sum_over_groups(x.permute(2, 0, 1, 3), like.shape[2]).to(like.dtype)
                for x, like in ((dscores @ key, q), (dscores.mT @ query, k), (weights.mT @ grad, v))
            )
        return dq, dk, dv


def _autocast_type(x: Tensor) -> str:
    return "cpu" if x.is_meta else x.device.type


def _widen(x: Tensor, q: Tensor) -> Tensor:
    """Return [B, N, S, D] with the query's heads, in at least float32."""
    return repeat_heads(x.to(at_least_float32(q.dtype)), q.shape[2]).permute(1, 2, 0, 3)


def _scores(query: Tensor, key: Tensor, mask: AttentionMask, scale: float) -> Tensor:
    scores = (query * scale) @ key.mT
    tensor = fold(mask, query.shape[2], key.shape[2], query.device)
    if mask.blocks is not None:
        tensor = written_out(mask.blocks, len(query))
    return scores if tensor is None else scores + additive(tensor, scores.dtype)


QUADRATIC = QuadraticKernel()
