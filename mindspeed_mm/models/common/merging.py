"""Merge neighbouring patches of a vision tower into one token for a language model."""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import InputChecks, raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer

from .ffn import FeedForward
from .normalize import normalize

__all__ = ["PatchMerger"]


class PatchMerger(ParallelLayer):
    """Normalise each patch, join each `merge_size²` consecutive ones, and apply a GELU MLP.

    The patches of one token must be on one rank. For `n` merged tokens, shard the patches by
    `parallel.partition(n).scaled(merge_size**2)`. The result is then sharded by
    `parallel.partition(n)`.

    The state dict has `norm.weight`, and `norm.bias` for a layer norm. It also has `mlp.net.0.proj`
    and `mlp.net.2`, as in a `FeedForward` whose input and inner widths are `dim * merge_size²`.

    Args:
        dim: the width of a patch.
        dim_out: the width of a merged token.
        merge_size: the side of the square of patches that becomes one token.
        norm_type: "layernorm" or "rmsnorm".
        norm_eps: the epsilon of the norm.
        norm_after_merge: whether the norm is over the joined patches, instead of over each.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
    """

    def __init__(
        self,
        dim: int,
        dim_out: int,
        merge_size: int = 2,
        *,
        norm_type: str = "rmsnorm",
        norm_eps: float = 1e-6,
        norm_after_merge: bool = False,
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
        self.group_size, self.norm_after_merge = merge_size**2, norm_after_merge
        width = dim * self.group_size if norm_after_merge else dim
        self.norm = normalize(width, eps=norm_eps, norm_type=norm_type, parallel=self.parallel)
        self.mlp = FeedForward(
            dim * self.group_size, dim_out, mult=1, activation_fn="gelu", **self.layer_options
        )

    def _input_checks(self, _: object) -> InputChecks:
        return InputChecks.ALWAYS if self.token_axes.size > 1 else InputChecks.NEVER

    @raises_on_all_ranks(_input_checks)
    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Merge this rank's patches. All ranks of the replica must call it.

        Args:
            x: `[s/(cp tp), ..., dim]`, in which the patches of each token are consecutive.
            partition: how the patches are sharded. Without it, the ranks first gather their
                lengths.

        Returns:
            `[n/(cp tp), ..., dim_out]`, where `n = s / merge_size²`.
        """
        sizes, group = self.token_layout(x, partition).partition.sizes, self.group_size
        if any(size % group for size in sizes):
            raise ValueError(
                f"The ranks hold {list(sizes)} patches, but each {group} in a row become one "
                f"token. Shard them by parallel.partition(tokens).scaled({group})."
            )
        dim = self.sequence_dim % x.dim()
        x = x if self.norm_after_merge else self.norm(x)
        x = x.unflatten(dim, (x.shape[dim] // group, group)).movedim(dim + 1, -2).flatten(-2)
        merged = Partition(tuple(size // group for size in sizes))
        return self.mlp(self.norm(x) if self.norm_after_merge else x, partition=merged)
