"""The feed-forward layer, with its inner width sharded over the tensor-parallel ranks."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.backends.elementwise import fuses_swiglu, stacked_swiglu
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import InputChecks, raises_on_all_ranks
from mindspeed_mm.parallel.exchanges.asynchronous import after_checkpointed_collectives
from mindspeed_mm.parallel.layer import ParallelLayer

from .activations import ACTIVATIONS, GATES, get_activation_layer
from .block_checks import Tokens, partitions_of
from .dropout import Dropout
from .hooks import is_plain
from .linear import ColumnParallelLinear, RowParallelLinear
from .matmul import Matmul
from .tiles import check_repeatable, check_tile_tokens, count_tiles, run_tile, split_tiles

__all__ = ["FeedForward"]


class FeedForward(ParallelLayer):
    """Two linear layers with an activation between them, applied to each token.

    The inner width is sharded over the TP ranks, and need not be a multiple of their number. A
    gated layer computes `value * activation(gate)` between the two.

    The state dict has these keys, shown with their full shapes. They are those of diffusers. Each
    weight has a `bias` too, unless that is turned off.

    - `net.0.proj.weight`: `[inner_dim, dim]`. With a gate it is `[2 inner_dim, dim]`, and stacks
      the value's rows on the gate's. For Llama, that is `up_proj` and then `gate_proj`.
    - `net.2.weight`: `[dim_out, inner_dim]`.

    Args:
        dim: the width of the input.
        dim_out: the width of the output. None means `dim`.
        mult: the inner width as a multiple of `dim`, unless `inner_dim` is given.
        dropout: the dropout rate after the activation.
        activation_fn: "geglu", "geglu-tanh", "reglu" or "swiglu", which are gated, or any name that
            `get_activation_layer` takes.
        final_dropout: whether to apply `dropout` to the output too.
        inner_dim: the inner width.
        bias: whether both linear layers have a bias.
        tile_tokens: compute about this many tokens at a time, and again in backward, so that the
            inner activation never exists for more. None computes all at once. Tiles exclude
            dropout.
        parallel: the parallel context to bind. None takes the current one.
        sequence_parallel: whether the tokens are sharded over the TP ranks as well as the CP ranks.
            Without it, read `s/(cp tp)` as `s/cp`. None takes the context's setting.
        sequence_dim: 0 for tokens of `[s, b, d]`, or 1 for `[b, s, d]`. Shapes are shown for 0.
    """

    def __init__(
        self,
        dim: int,
        dim_out: int | None = None,
        mult: float = 4,
        dropout: float = 0.0,
        activation_fn: str = "geglu",
        final_dropout: bool = False,
        inner_dim: int | None = None,
        bias: bool = True,
        *,
        tile_tokens: int | None = None,
        parallel: ParallelContext | None = None,
        sequence_parallel: bool | None = None,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_parallel, sequence_dim)
        inner_dim = int(dim * mult) if inner_dim is None else inner_dim
        options = self.layer_options
        if inner_dim < 1:
            raise ValueError(f"The inner width {inner_dim} must be positive.")
        features = Partition.balanced(inner_dim, self.parallel.tp_size)
        on_cp_chunk: dict[str, Any] = options | {"sequence_parallel": False}
        # No ModuleList, whose entries `fully_shard` takes for blocks.
        self.net = nn.Sequential(
            _UpProjection(dim, features, activation_fn, bias, options),
            Dropout(dropout, feature_partition=features, **on_cp_chunk),
            RowParallelLinear(inner_dim, dim if dim_out is None else dim_out, bias, **options),
        )
        if final_dropout:
            self.net.append(Dropout(dropout, **options))
        self.tile_tokens = tile_tokens
        if tile_tokens is not None:
            self._check_tiles()

    @raises_on_all_ranks(lambda self, _: InputChecks.ALWAYS if self._gathers else InputChecks.NEVER)
    def forward(self, hidden_states: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Transform this rank's tokens. All ranks of the replica must call it.

        Args:
            hidden_states: `[s/(cp tp), ..., dim]`, this rank's tokens.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. If the layer
                needs it and it is missing, the ranks first gather their lengths.

        Returns:
            `[s/(cp tp), ..., dim_out]`, sharded like the input.
        """
        if partition is None and self._gathers:
            (partition,) = partitions_of(self, [Tokens("sequence", hidden_states)])
        if self.tile_tokens is None:
            return self._untiled(hidden_states, partition)
        return self._in_tiles(hidden_states, partition, self.tile_tokens)

    @property
    def _gathers(self) -> bool:
        return self.sequence_parallel and self.parallel.tp_size > 1

    def _untiled(self, x: Tensor, partition: Partition | None) -> Tensor:
        up, dropout, down, *further = self.net
        inner = up(x, partition=partition)
        if not is_plain(dropout, Dropout) or (dropout.training and dropout.p):
            inner = call_on_tokens(dropout, inner, partition)
        out = down(inner, partition=partition)
        for module in further:
            out = call_on_tokens(module, out, partition)
        return out

    def _in_tiles(self, x: Tensor, partition: Partition | None, tile_tokens: int) -> Tensor:
        """Tile i is the i-th piece of every rank's tokens, so the ranks share each tile's work."""
        self._check_tiles()
        dim = self.sequence_dim
        batch = math.prod(n for d, n in enumerate(x.shape[:-1]) if d != dim % x.dim())
        layout = None if partition is None else self.token_layout(x, partition)
        length = x.shape[dim] if layout is None else layout.over_tp.total
        count = min(count_tiles(length * batch, tile_tokens), max(length, 1))
        partitions: list[Partition | None] = [None] * count
        if layout is not None:
            by_rank = (Partition.balanced(size, count).sizes for size in layout.partition.sizes)
            partitions = [Partition(sizes) for sizes in zip(*by_rank, strict=True)]
        tiles = zip(split_tiles(x, dim, count), partitions, strict=True)
        out = torch.cat([run_tile(self._untiled, *tile) for tile in tiles], dim)
        return out if self.parallel.tp_size == 1 else after_checkpointed_collectives(out)

    def _check_tiles(self) -> None:
        check_tile_tokens(self.tile_tokens)
        check_repeatable(self.net)
        if self.training and getattr(self.net[1], "p", 0) > 0:
            raise ValueError(
                f"tile_tokens={self.tile_tokens} cannot go with dropout={self.net[1].p}: the mask "
                "would depend on the tiles. Set tile_tokens=None or dropout=0."
            )


def call_on_tokens(module: nn.Module, x: Tensor, partition: Partition | None) -> Tensor:
    """Call a module of the user's choice, which knows of partitions only if it is one of ours."""
    return module(x, partition=partition) if isinstance(module, ParallelLayer) else module(x)


class _UpProjection(nn.Module):
    """The first linear layer and its activation."""

    def __init__(
        self, dim: int, features: Partition, activation: str, bias: bool, options: dict[str, Any]
    ) -> None:
        super().__init__()
        if activation not in GATES and activation not in ACTIVATIONS:
            raise ValueError(
                f"activation_fn={activation!r} must be one of {[*GATES, *ACTIVATIONS]}."
            )
        self.activation_fn, self.gated = activation, activation in GATES
        self.activation = get_activation_layer(GATES.get(activation, activation))()
        parts = [features] * (2 if self.gated else 1)
        width = features.total * len(parts)
        self.proj = ColumnParallelLinear(dim, width, bias, parts=parts, **options)

    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        proj = self.proj
        is_swiglu = self.gated and is_plain(self.activation, nn.SiLU)
        fused = is_swiglu and x.dim() > 1 and fuses_swiglu(x)
        if fused and is_plain(proj, ColumnParallelLinear) and proj._is_token_wise:
            return proj._map_tokens(x, partition, _swiglu_of_matmul)
        inner = proj(x, partition=partition)
        if not self.gated:
            return self.activation(inner)
        half = inner.shape[-1] // 2
        value, gate = inner.split_with_sizes((half, half), -1)
        if is_swiglu:
            return backends.swiglu(gate, value)
        return value * self.activation(gate)

    def extra_repr(self) -> str:
        return self.activation_fn


def _swiglu_of_matmul(matmul: Matmul, x: Tensor) -> Tensor:
    """The fused operator wants the gate first, and the weight has it last."""
    return stacked_swiglu(matmul.halves_swapped(x))
