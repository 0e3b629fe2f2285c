"""Cross-entropy of logits that are sharded over the vocabulary, without an all-gather of them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.derivatives import is_transformed
from mindspeed_mm.models.common.normalize import at_least_float32
from mindspeed_mm.parallel import ParallelContext, Partition, get_parallel_context
from mindspeed_mm.parallel.exchanges.collectives import all_gather
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Span

from ._ids import check_ids, local_index, nan_if


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    *,
    ignore_index: int = -100,
    parallel: ParallelContext | None = None,
) -> Tensor:
    """Return each token's cross-entropy, without an all-gather of the logits.

    All ranks of the replica must call it.

    Args:
        logits: `[..., vocab_size/tp]`, this rank's columns, as a `ColumnParallelLinear` gives them.
        labels: `[...]`, replicated over the TP ranks.
        vocab_size: the size of the full vocabulary.
        ignore_index: the label of tokens whose loss is 0.
        parallel: the parallel context. None takes the current one.

    Returns:
        `[...]` in at least float32, replicated over the TP ranks.
    """
    parallel = get_parallel_context() if parallel is None else parallel
    group = parallel.groups.tp
    columns = Partition.balanced(vocab_size, group.size).span(group.rank)

    def check() -> Tensor | None:
        if logits.shape != (*labels.shape, columns.size):
            raise ValueError(
                f"The logits have the shape {list(logits.shape)}, but labels of "
                f"{list(labels.shape)} and this rank's shard of vocab_size={vocab_size} make "
                f"{[*labels.shape, columns.size]}."
            )
        return check_ids(labels, vocab_size, "labels", ignore_index)

    if torch.compiler.is_compiling():
        return nan_if(check(), cross_entropy(logits, labels, columns, group, ignore_index))
    parallel.gather_reports(lambda: (check(), {}))
    return cross_entropy(logits, labels, columns, group, ignore_index)


def cross_entropy(
    logits: Tensor, labels: Tensor, columns: Span, group: Group, ignore_index: int
) -> Tensor:
    # One all-gather sends only two numbers per token and rank.
    summarize = _summarize_plainly if is_transformed() else _Summarize.apply
    summary = summarize(logits, *local_index(labels.long(), columns))
    one_each = Partition((1,) * group.size)
    log_sums, chosen = all_gather(summary[None], 0, group, one_each).unbind(1)
    return (log_sums.logsumexp(0) - chosen.sum(0)).masked_fill(labels == ignore_index, 0)


def _summarize_plainly(logits: Tensor, index: Tensor, foreign: Tensor) -> Tensor:
    """`_Summarize` in operators that `torch.func` and forward-mode autograd can follow."""
    wide = at_least_float32(logits)
    if not wide.shape[-1]:
        return torch.stack((wide.sum(-1) - torch.inf, wide.sum(-1)))
    chosen = wide.gather(-1, index[..., None])[..., 0]
    return torch.stack((wide.logsumexp(-1), chosen.masked_fill(foreign, 0)))


class _Summarize(torch.autograd.Function):
    """Stack the log-sum-exp of this rank's logits on the label's logit, or on 0 if it is foreign.

    It saves the logits in their own dtype, and each direction makes one tensor of their size.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor, foreign: Tensor) -> Tensor:
        ctx.save_for_backward(logits, index, foreign)
        if not logits.shape[-1]:
            zeros = at_least_float32(logits.sum(-1))
            return torch.stack((zeros - torch.inf, zeros))
        peak = at_least_float32(logits.amax(-1, keepdim=True))
        log_sum = (logits - peak).exp_().sum(-1).log() + peak[..., 0]
        chosen = logits.gather(-1, index[..., None])[..., 0].masked_fill(foreign, 0)
        return torch.stack((log_sum, at_least_float32(chosen)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, index, foreign = ctx.saved_tensors
        of_log_sum, of_chosen = grad[..., None]
        result = logits.softmax(-1, dtype=grad.dtype)
        # A second derivative reads the softmax again.
        result = result * of_log_sum if torch.is_grad_enabled() else result.mul_(of_log_sum)
        if logits.shape[-1]:
            result.scatter_add_(-1, index[..., None], of_chosen.masked_fill(foreign[..., None], 0))
        return result.to(logits.dtype), None, None
