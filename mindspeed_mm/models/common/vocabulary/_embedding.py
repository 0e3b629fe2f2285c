"""The embedding table, with its rows sharded over the TP ranks."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.backends.transfer import to_device
from mindspeed_mm.parallel import ParallelContext, Partition, local_parameter
from mindspeed_mm.parallel.exchanges.collectives import all_reduce, reduce_scatter
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.parameters.shard import Shard, shards_of
from mindspeed_mm.parallel.parameters.sharding import declare_shard
from mindspeed_mm.random.weights import init_normal_

from ._ids import check_ids, local_index, nan_if
from ._replicated import compare_inputs
from ._ties import TiedWeight


class VocabParallelEmbedding(ParallelLayer, TiedWeight):
    """An embedding table whose rows are sharded over the TP ranks.

    Any vocabulary size will do, without padding. The state dict has `weight`, in full
    `[num_embeddings, embedding_dim]`.

    Args:
        num_embeddings: the size of the vocabulary.
        embedding_dim: the width of the tokens, `d`.
        padding_idx: a row that starts as zeros, and that gets no gradient from lookups.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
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
        """Draw the table with the context's `init_method_std`, and zero the padding row."""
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
        """Look up token ids. All ranks of the replica must call it.

        Args:
            ids: `[s, b]` in int64 or int32, replicated. An id outside the vocabulary raises.
            partition: how to shard the result, as from `parallel.partition(s)`. No rank then builds
                the embeddings of the full sequence.

        Returns:
            `[s/(cp tp), b, d]` with a `partition`. Without one, `[s, b, d]` and replicated.
        """
        axes, group, dim = self.token_axes, self.parallel.groups.tp, self.sequence_dim
        if partition is not None:
            compare_inputs(self, {"ids": ids})
        elif group.size > 1:  # the caller may have sharded the ids over CP
            compare_inputs(self, {}, along_tp={"ids": ids})
        invalid = check_ids(ids, self.num_embeddings, "token ids")
        if ids.is_cpu:  # ids on the host were checked without waiting for the device
            (ids,) = to_device([ids], self.weight.device)
        if invalid is not None:
            ids = ids.masked_fill(invalid, 0)
        if partition is not None:
            ids = self.parallel.split_sequence(ids, dim, "cp", partition=partition)
        term = nan_if(invalid, self._own_rows(ids))
        if partition is None or not self.sequence_parallel:
            return all_reduce(term, group)
        return reduce_scatter(term, dim, group, axes.layout_of(partition, group.size).over_tp)

    def _own_rows(self, ids: Tensor) -> Tensor:
        """Return this rank's term of the result: zeros for the ids of other ranks."""
        weight = local_parameter(self, "weight")
        if self.parallel.tp_size == 1:
            return F.embedding(ids, weight, self.padding_idx)
        rows, foreign = local_index(ids, self.rows)
        if not self.rows.size:
            weight = F.pad(weight, (0, 0, 0, 1))
        return F.embedding(rows, weight, self._padding_row).masked_fill(foreign[..., None], 0)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, tp={self.parallel.tp_size}"
