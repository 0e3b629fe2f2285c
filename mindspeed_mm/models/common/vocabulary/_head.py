"""The output layer of a language model, with the vocabulary sharded over the TP ranks."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.tracing import has_values
from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.models.common.tiles import (
    check_repeatable,
    check_tile_tokens,
    count_tiles,
    run_tile,
    split_tiles,
)
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.exchanges.collectives import all_reduce
from mindspeed_mm.parallel.gradients.label_counts import record_mean

from ._cross_entropy import cross_entropy
from ._embedding import VocabParallelEmbedding
from ._ids import check_ids, nan_if
from ._replicated import compare_inputs
from ._ties import TiedWeight


class VocabParallelHead(ColumnParallelLinear, TiedWeight):
    """The output layer of a language model, with the vocabulary sharded over the TP ranks.

    Use `loss` or `log_probs` to train, and `logits` to predict. Called directly on tokens that are
    replicated over the TP ranks, it returns `[..., vocab_size/tp]`.

    The state dict has `weight`, in full `[vocab_size, dim]`, and an optional `bias`. Both are
    sharded along dim 0. A tied weight appears under both this layer and the embedding.

    Args:
        dim: the width of the tokens.
        vocab_size: the size of the vocabulary. Any size will do, without padding.
        bias: whether the layer has a bias.
        tied_to: an embedding whose weight this layer shares.
        tile_tokens: `loss` computes the logits of at most this many tokens at a time, and again in
            backward. None computes all at once.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the input of `loss` and `log_probs` is sharded over the TP ranks
            too. Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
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
        """Return the logits of the full vocabulary. All TP ranks must call it.

        Args:
            x: `[..., dim]`, replicated over the TP ranks.

        Returns:
            `[..., vocab_size]`, replicated over the TP ranks.
        """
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
        """Return the mean cross-entropy of the full sequence.

        All ranks of the replica must call it. The logits are never all-gathered, and those of
        ignored tokens are never computed.

        Args:
            x: `[s/(cp tp), b, dim]`, this rank's tokens.
            labels: `[s, b]`, replicated. They say what each token should predict, and are not
                shifted here.
            ignore_index: the label of tokens that do not count.
            num_items: what to divide the sum by, for gradient accumulation. None means the number
                of labels that count.
            partition: how `x` is sharded. None means as `split_sequence` shards it.

        Returns:
            A scalar that is the same on every rank of the replica. Call `backward()` on it as it
                is. It is 0 if no label counts.
        """
        compare_inputs(
            self, {"labels": labels, "ignore_index": ignore_index, "num_items": num_items}
        )
        invalid = check_ids(labels, self.out_features, "labels", ignore_index)
        x, targets, _ = self._chunk(x, labels, partition)
        losses, _ = self._losses(x.flatten(0, -2), targets.flatten(), ignore_index)
        total = nan_if(invalid, all_reduce(losses.sum(), self.parallel.groups.cp))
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
        """Return the log-probability of each label. All ranks of the replica must call it.

        Args:
            x: `[s/(cp tp), b, dim]`, this rank's tokens.
            labels: `[s, b]`, replicated. They are not shifted here.
            ignore_index: the label of tokens whose result is 0.
            partition: how `x` is sharded. None means as `split_sequence` shards it.

        Returns:
            `[s, b]`, replicated.
        """
        compare_inputs(self, {"labels": labels, "ignore_index": ignore_index})
        invalid = check_ids(labels, self.out_features, "labels", ignore_index)
        x, targets, partition = self._chunk(x, labels, partition)
        losses, counted = self._losses(x.flatten(0, -2), targets.flatten(), ignore_index)
        own = -losses
        if counted is not None:
            own = own.new_zeros(targets.numel()).index_copy(0, counted, own)
        own = nan_if(invalid, own).view(targets.shape)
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
                "Pass one label per token of the full sequence, with the axes in the same order."
            )
        return x, targets, partition

    def _losses(self, x: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor | None]:
        """Return the losses of the tokens that count, and their indices. None stands for all."""
        counted = None
        if has_values(labels):
            counted = (labels != ignore_index).nonzero()[:, 0]
            x, labels = x.index_select(0, counted), labels[counted]

        def losses(x: Tensor, labels: Tensor) -> Tensor:
            (columns,), group = self.shard.local_spans, self.shard.group
            return cross_entropy(self(x), labels, columns, group, ignore_index)

        if self.tile_tokens is None:
            return losses(x, labels), counted
        check_repeatable(self)
        count = count_tiles(len(labels), self.tile_tokens)
        tiles = zip(*(split_tiles(t, 0, count) for t in (x, labels)), strict=True)
        return torch.cat([run_tile(losses, *tile) for tile in tiles]), counted
