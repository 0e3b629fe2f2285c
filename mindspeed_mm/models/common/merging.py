"""Merge neighbouring patches into one token, on the way from a vision tower to a language model."""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import InputChecks, raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer

from .ffn import FeedForward
from .normalize import normalize

__all__ = ["PatchMerger"]


class PatchMerger(ParallelLayer):
    """Normalise each patch, join each `merge_size`² consecutive ones, and apply a GELU MLP.

    The patches of one token must be on one rank: cut `n` merged tokens' patches by
    `parallel.partition(n).scaled(merge_size**2)`. The result is then cut by `partition(n)`.
    """

    def __init__(
        self,
        dim: int,
        dim_out: int,
        merge_size: int = 2,
        *,
        norm_type: str = "rmsnorm",
        norm_eps: float = 1e-6,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        if merge_size < 1 or norm_type not in ("layernorm", "rmsnorm"):
            raise ValueError(
                f"merge_size={merge_size} must be positive, and norm_type={norm_type!r} "
                "'layernorm' or 'rmsnorm'."
            )
        self.group_size = merge_size**2
        self.norm = normalize(dim, eps=norm_eps, norm_type=norm_type, parallel=self.parallel)
        self.mlp = FeedForward(
            dim * self.group_size, dim_out, mult=1, activation_fn="gelu", **self.layer_options
        )

    def _input_checks(self, _: object) -> InputChecks:
        return InputChecks.ALWAYS if self.token_axes.size > 1 else InputChecks.NEVER

    @raises_on_all_ranks(_input_checks)
    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Map this rank's patches, [s, ..., dim], to [s / merge_size², ..., dim_out]."""
        sizes, group = self.token_layout(x, partition).partition.sizes, self.group_size
        if any(size % group for size in sizes):
            raise ValueError(
                f"The ranks hold {list(sizes)} patches, but each {group} in a row become one "
                f"token. Cut them by parallel.partition(tokens).scaled({group})."
            )
        dim = self.sequence_dim % x.dim()
        groups = self.norm(x).unflatten(dim, (x.shape[dim] // group, group))
        merged = Partition(tuple(size // group for size in sizes))
        return self.mlp(groups.movedim(dim + 1, -2).flatten(-2), partition=merged)
