"""One condition from a timestep with a pooled prompt."""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.models.common.conditioning import TextEmbedding, TimestepEmbedding
from mindspeed_mm.models.common.normalize import at_least_float32
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer

__all__ = ["CombinedTimestepTextProjEmbeddings"]


class CombinedTimestepTextProjEmbeddings(ParallelLayer):
    """The sum of a `timestep_embedder` and a `text_embedder`, each with `linear_1` and `linear_2`.

    Args:
        timestep_embed_dim: the even number of sinusoidal features.
        embedding_dim: the width of the output.
        pooled_projection_dim: the width of the pooled prompt.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        timestep_embed_dim: int,
        embedding_dim: int,
        pooled_projection_dim: int,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.timestep_embedder = TimestepEmbedding(
            timestep_embed_dim, embedding_dim, parallel=self.parallel
        )
        self.text_embedder = TextEmbedding(
            pooled_projection_dim, embedding_dim, "silu", parallel=self.parallel
        )

    def forward(self, timestep: Tensor, pooled_projection: Tensor) -> Tensor:
        """Map `[b]` and `[b, pooled_projection_dim]` to `[b, embedding_dim]`, float32 or wider."""
        text = at_least_float32(self.text_embedder(pooled_projection))
        return self.timestep_embedder(timestep.to(text.dtype)) + text
