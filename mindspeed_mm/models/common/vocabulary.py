"""Embedding, head and loss for a vocabulary that is cut over the tensor-parallel ranks.

Any size will do, with no padding; a rank may hold no entry. The loss never gathers the logits.
"""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.backends.derivatives import is_transformed
from mindspeed_mm.backends.devices import supports_async_assert
from mindspeed_mm.backends.tracing import has_values
from mindspeed_mm.backends.transfer import to_device
from mindspeed_mm.parallel import ParallelContext, Partition, get_parallel_context, local_parameter
from mindspeed_mm.parallel.calls import inside_a_model, replicated_inputs
from mindspeed_mm.parallel.exchanges.collectives import all_gather, all_reduce, reduce_scatter
from mindspeed_mm.parallel.gradients.label_counts import record_mean
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.parameters.shard import Shard, shards_of
from mindspeed_mm.parallel.parameters.sharding import declare_shard
from mindspeed_mm.parallel.partition import Span
from mindspeed_mm.parallel.replicated import DifferentInputsError, Inputs, can_talk
from mindspeed_mm.random.weights import init_normal_

from ._ties import TiedWeight
from .linear import ColumnParallelLinear
from .normalize import at_least_float32
from .tiles import check_repeatable, check_tile_tokens, count_tiles, run_tile, split_tiles

__all__ = ["VocabParallelEmbedding", "VocabParallelHead", "vocab_parallel_cross_entropy"]


class VocabParallelEmbedding(ParallelLayer, TiedWeight):
    """An embedding table of which each TP rank holds some rows.

    Args:
        padding_idx: a row that starts as zeros, and that lookups give no gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        if min(num_embeddings, embedding_dim) < 1:
            raise ValueError(
                f"num_embeddings={num_embeddings} and embedding_dim={embedding_dim} must be "
                "positive."
            )
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(
                f"padding_idx={padding_idx} is outside the vocabulary of {num_embeddings}."
            )
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        group = self.parallel.groups.tp
        shard = Shard.of(0, [Partition.balanced(num_embeddings, group.size)], group)
        (self.rows,) = shard.local_spans
        dtype = self.parallel.params_dtype
        self.weight = nn.Parameter(torch.empty(self.rows.size, embedding_dim, dtype=dtype))
        declare_shard(self, "weight", shard)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_normal_(self, "weight", self.parallel.settings.init_method_std)
        (rows,) = shards_of(self)["weight"].local_spans  # all of them in gathered_parameters
        if self.padding_idx is not None and rows.start <= self.padding_idx < rows.stop:
            self.weight.detach()[self.padding_idx - rows.start].zero_()

    @property
    def _padding_row(self) -> int | None:
        if self.padding_idx is None or not self.rows.start <= self.padding_idx < self.rows.stop:
            return None
        return self.padding_idx - self.rows.start

    def forward(self, ids: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Look up ids that are whole on every rank.

        The result is whole too. With a `partition` it is just this rank's tokens, as from
        `split_sequence`, and no rank builds the whole.
        """
        axes, group, dim = self.token_axes, self.parallel.groups.tp, self.sequence_dim
        if partition is not None:
            _compare(self, {"ids": ids})
        elif group.size > 1:  # the caller may have cut the ids over CP
            _compare(self, {}, along_tp={"ids": ids})
        invalid = _check_ids(ids, self.num_embeddings, "token ids")
        if ids.is_cpu:  # ids on the host were checked without waiting for the device
            (ids,) = to_device([ids], self.weight.device)
        if invalid is not None:
            ids = ids.masked_fill(invalid, 0)
        if partition is not None:
            ids = self.parallel.split_sequence(ids, dim, "cp", partition=partition)
        term = _nan_if(invalid, self._own_rows(ids))
        if partition is None or not self.sequence_parallel:
            return all_reduce(term, group)
        return reduce_scatter(term, dim, group, axes.layout_of(partition, group.size).over_tp)

    def _own_rows(self, ids: Tensor) -> Tensor:
        """Return this rank's term of the result: zeros for the ids of other ranks."""
        weight = local_parameter(self, "weight")
        if self.parallel.tp_size == 1:
            return F.embedding(ids, weight, self.padding_idx)
        rows, foreign = _local_index(ids, self.rows)
        if not self.rows.size:
            weight = F.pad(weight, (0, 0, 0, 1))
        return F.embedding(rows, weight, self._padding_row).masked_fill(foreign[..., None], 0)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, tp={self.parallel.tp_size}"


class VocabParallelHead(ColumnParallelLinear, TiedWeight):
    """The output layer of a language model. Use `logits` or `loss`.

    Called directly on tokens that all TP ranks hold, it returns this rank's columns of the logits.

    Args:
        tied_to: an embedding whose weight this layer shares.
        tile_tokens: `loss` computes the logits of at most this many tokens at a time, and again
            in backward. None computes all at once.
    """

    def __init__(
        self,
        dim: int,
        vocab_size: int,
        bias: bool = False,
        *,
        tied_to: VocabParallelEmbedding | None = None,
        tile_tokens: int | None = None,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        options: dict[str, Any] = {"parallel": parallel, "sequence_dim": sequence_dim}
        with nullcontext() if tied_to is None or bias else torch.device("meta"):
            super().__init__(dim, vocab_size, bias, sequence_parallel=False, **options)
        check_tile_tokens(tile_tokens)
        self.tile_tokens, self._input_is_split = tile_tokens, sequence_parallel
        if tied_to is not None:
            theirs = (tied_to.num_embeddings, tied_to.embedding_dim)
            if theirs != (vocab_size, dim) or tied_to.parallel is not self.parallel:
                raise ValueError(
                    f"A head of {vocab_size} x {dim} in {self.parallel} cannot be tied to an "
                    f"embedding of {theirs[0]} x {theirs[1]} in {tied_to.parallel}."
                )
            self._tie_to(tied_to)

    def logits(self, x: Tensor) -> Tensor:
        """Map tokens that all TP ranks hold, [..., dim], to whole logits, [..., vocab_size]."""
        return self.shard.gather(self(x), -1)

    def loss(
        self,
        x: Tensor,
        labels: Tensor,
        *,
        ignore_index: int = -100,
        num_items: float | Tensor | None = None,
        partition: Partition | None = None,
    ) -> Tensor:
        """Return the mean cross-entropy of the whole sequence, the same on every rank.

        It is 0 if all labels are ignored. The logits of ignored tokens are never computed.

        Args:
            x: this rank's tokens, cut by `partition` or else by `split_sequence`.
            labels: what each token should predict, whole on every rank. They are not shifted.
            num_items: what the sum is divided by, instead of the number of labels that count.
        """
        _compare(self, {"labels": labels, "ignore_index": ignore_index, "num_items": num_items})
        invalid = _check_ids(labels, self.out_features, "labels", ignore_index)
        x, targets, _ = self._chunk(x, labels, partition)
        losses, _ = self._losses(x.flatten(0, -2), targets.flatten(), ignore_index)
        total = _nan_if(invalid, all_reduce(losses.sum(), self.parallel.groups.cp))
        if num_items is not None:
            return total / num_items
        count = (labels != ignore_index).sum()
        mean = total / count.clamp(min=1)
        record_mean(mean, lambda: count.item(), self.parallel.groups)
        return mean

    def log_probs(
        self,
        x: Tensor,
        labels: Tensor,
        *,
        ignore_index: int = -100,
        partition: Partition | None = None,
    ) -> Tensor:
        """Return each label's log-probability, whole on every rank, and 0 where it is ignored.

        It takes the arguments of `loss`, and no logits are gathered.
        """
        _compare(self, {"labels": labels, "ignore_index": ignore_index})
        invalid = _check_ids(labels, self.out_features, "labels", ignore_index)
        x, targets, partition = self._chunk(x, labels, partition)
        losses, counted = self._losses(x.flatten(0, -2), targets.flatten(), ignore_index)
        own = -losses
        if counted is not None:
            own = own.new_zeros(targets.numel()).index_copy(0, counted, own)
        own = _nan_if(invalid, own).view(targets.shape)
        return self.parallel.gather_sequence(own, self.sequence_dim, "cp", partition=partition)

    def _chunk(
        self, x: Tensor, labels: Tensor, partition: Partition | None
    ) -> tuple[Tensor, Tensor, Partition]:
        """Return the tokens and labels of this rank's CP chunk, and the sequence's partition."""
        axes, dim = self.parallel.token_axes("all", self._input_is_split), self.sequence_dim
        if partition is None:
            partition = axes.balanced(labels.shape[dim]).partition
        layout = axes.layout_of(partition, self.parallel.tp_size)
        targets = self.parallel.split_sequence(labels, dim, "cp", partition=partition)
        layout.check(x.shape[dim], "input")
        x = layout.gather_chunk(x, dim)
        if x.shape[:-1] != targets.shape:
            raise ValueError(
                f"The labels {list(labels.shape)} do not match the input {list(x.shape)}. "
                "Pass one label per token of the whole sequence, with the axes in the same order."
            )
        return x, targets, partition

    def _losses(self, x: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor | None]:
        """Return the losses of the tokens that count, and their places. None stands for all."""
        counted = None
        if has_values(labels):
            counted = (labels != ignore_index).nonzero()[:, 0]
            x, labels = x.index_select(0, counted), labels[counted]

        def losses(x: Tensor, labels: Tensor) -> Tensor:
            (columns,), group = self.shard.local_spans, self.shard.group
            return _cross_entropy(self(x), labels, columns, group, ignore_index)

        if self.tile_tokens is None:
            return losses(x, labels), counted
        check_repeatable(self)
        count = count_tiles(len(labels), self.tile_tokens)
        tiles = zip(*(split_tiles(t, 0, count) for t in (x, labels)), strict=True)
        return torch.cat([run_tile(losses, *tile) for tile in tiles]), counted


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    *,
    ignore_index: int = -100,
    parallel: ParallelContext | None = None,
) -> Tensor:
    """Return each token's loss in at least float32, and 0 where its label is ignored.

    Args:
        logits: [..., vocab_size/tp], this rank's columns, as a column-parallel layer gives them.
        labels: [...], the same on all TP ranks.
    """
    parallel = get_parallel_context() if parallel is None else parallel
    group = parallel.groups.tp
    columns = Partition.balanced(vocab_size, group.size).span(group.rank)

    def check() -> Tensor | None:
        if logits.shape != (*labels.shape, columns.size):
            raise ValueError(
                f"The logits have the shape {list(logits.shape)}, but labels of "
                f"{list(labels.shape)} and this rank's share of vocab_size={vocab_size} make "
                f"{[*labels.shape, columns.size]}."
            )
        return _check_ids(labels, vocab_size, "labels", ignore_index)

    if torch.compiler.is_compiling():
        return _nan_if(check(), _cross_entropy(logits, labels, columns, group, ignore_index))
    parallel.gather_reports(lambda: (check(), {}))
    return _cross_entropy(logits, labels, columns, group, ignore_index)


def _compare(layer: ParallelLayer, inputs: Inputs, along_tp: Inputs | None = None) -> None:
    """Compare a sample of the training calls between the ranks. Decoding sends no message."""
    parallel = layer.parallel
    if not (can_talk(parallel) and torch.is_grad_enabled()) or inside_a_model(parallel):
        return
    parallel.check_usable()
    try:
        replicated_inputs(layer).compare(parallel, inputs, along_tp=along_tp, only_when_due=True)
    except DifferentInputsError as error:
        # As with `split_sequence`, the ranks' slices of different tensors may be what is meant.
        if not vars(layer).get("_has_warned"):
            vars(layer)["_has_warned"] = True
            warnings.warn(str(error), stacklevel=3)


def _cross_entropy(
    logits: Tensor, labels: Tensor, columns: Span, group: Group, ignore_index: int
) -> Tensor:
    # Two numbers per token and rank are all that travels, in one collective.
    summarize = _summarize_plainly if is_transformed() else _Summarize.apply
    summary = summarize(logits, *_local_index(labels.long(), columns))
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


def _local_index(ids: Tensor, held: Span) -> tuple[Tensor, Tensor]:
    """Return each id's place among the `held` ones, and where it has none (and reads place 0)."""
    foreign = (ids < held.start) | (ids >= held.stop)
    return (ids - held.start).masked_fill(foreign, 0), foreign


def _check_ids(
    ids: Tensor, vocab_size: int, what: str, ignored: int | None = None
) -> Tensor | None:
    """Raise for an id that no rank holds, which would quietly read as zeros.

    Compiled code on an NPU could raise only by waiting for the device. There this returns whether
    there is such an id, for `_nan_if`.
    """
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"The {what} have the dtype {ids.dtype}, but must be int64 or int32.")
    outside = (ids < 0) | (ids >= vocab_size)
    if ignored is not None:
        outside &= ids != ignored
    if torch.compiler.is_compiling():
        if not supports_async_assert(ids.device):
            return outside.any()
        torch._assert_async(~outside.any(), f"The {what} lie outside the vocabulary.")
    elif has_values(ids) and outside.any():
        raise ValueError(
            f"The {what} include {int(ids[outside][0])}, but the vocabulary runs from 0 to "
            f"{vocab_size - 1}. Use the model's own tokenizer"
            + ("." if ignored is None else f", and {ignored} for a label that does not count.")
        )
    return None


def _nan_if(invalid: Tensor | None, x: Tensor) -> Tensor:
    """Multiply, so that the gradients are NaN too."""
    return x if invalid is None else x * x.new_ones(()).masked_fill(invalid, torch.nan)
