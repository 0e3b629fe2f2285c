"""`MLP`, the feed-forward block of a vision transformer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mindspeed_mm.models.common.block_checks import Tokens, partitions_of
from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.models.common.ffn import call_on_tokens
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.calls import InputChecks, raises_on_all_ranks
from mindspeed_mm.parallel.layer import ParallelLayer


class MLP(ParallelLayer):
    """Two linear layers on each token: `fc1`, `act`, dropout, `norm`, `fc2`, dropout.

    The state dict has `fc1.weight`, in full `[hidden_channels, in_channels]`, and `fc2.weight`, in
    full `[out_features, hidden_channels]`, each with an optional `bias`. A norm adds its own keys
    under `norm.`, which are replicated. `fc1` and `fc2` return a tensor, not a pair.

    Args:
        in_channels: the width of the input.
        hidden_channels: the inner width. None means `in_channels`.
        out_features: the width of the output. None means `in_channels`.
        act_layer: builds the activation, which must work element by element.
        norm_layer: builds a norm from the inner width, or None. The norm sees the full width, which
            costs an all-gather under tensor parallelism.
        bias: whether the linear layers have a bias, or a pair with a flag for each.
        drop: the rate of both dropouts, or a pair with a rate for each.
        use_conv: whether the layers are 1 x 1 convolutions, on `[b, channels, height, width]`.
        enable_tensor_parallel: whether the inner width is sharded over the TP ranks. It need not be
            a multiple of their number. Otherwise the layers are torch's, and replicated.
        enable_tp_sp: whether the tokens follow the context's sequence parallelism. Pass False for
            an input that is replicated over the TP ranks, and read `s/(cp tp)` as `s/cp`.
        whole: whether the input is replicated on every rank of the replica, as a pooled vector is.
            All ranks then drop the same elements.
        parallel: the parallel context to bind. None takes the current one.
        sequence_dim: the dim along which the input is sharded. None means 0, or 2 with `use_conv`.
    """

    fc1: Any
    fc2: Any

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int | None = None,
        out_features: int | None = None,
        act_layer: Callable[[], Any] = nn.GELU,
        norm_layer: Callable[[int], nn.Module] | None = None,
        bias: bool | tuple[bool, bool] = True,
        drop: float | tuple[float, float] = 0.0,
        use_conv: bool = False,
        enable_tensor_parallel: bool = False,
        enable_tp_sp: bool = True,
        *,
        whole: bool = False,
        parallel: ParallelContext | None = None,
        sequence_dim: int | None = None,
    ) -> None:
        if sequence_dim is None:
            sequence_dim = 2 if use_conv else 0
        super().__init__(parallel, None if enable_tp_sp and not whole else False, sequence_dim)
        if use_conv and enable_tensor_parallel:
            raise ValueError(
                "use_conv=True cannot go with enable_tensor_parallel=True, since convolutions are "
                "not sharded. Turn one of them off."
            )
        self.enable_tensor_parallel = enable_tensor_parallel
        hidden, out = hidden_channels or in_channels, out_features or in_channels
        first_bias, second_bias = bias if isinstance(bias, (tuple, list)) else (bias, bias)
        first_rate, second_rate = drop if isinstance(drop, (tuple, list)) else (drop, drop)
        inner = self.layer_options
        if enable_tensor_parallel:  # the inner activation has the CP chunk and a part of the width
            features = Partition.balanced(hidden, self.parallel.tp_size)
            inner |= {"sequence_parallel": False, "feature_partition": features}

        self.fc1 = self._linear(ColumnParallelLinear, in_channels, hidden, first_bias, use_conv)
        self.act = act_layer()
        self.drop1 = Dropout(first_rate, whole=whole, **inner)
        self.norm = nn.Identity() if norm_layer is None else norm_layer(hidden)
        self.fc2 = self._linear(RowParallelLinear, hidden, out, second_bias, use_conv)
        self.drop2 = Dropout(second_rate, whole=whole, **self.layer_options)

    def _linear(
        self, sharded: Callable[..., nn.Module], width: int, out: int, bias: bool, use_conv: bool
    ) -> nn.Module:
        if self.enable_tensor_parallel:
            return sharded(width, out, bias, **self.layer_options)
        if use_conv:
            return nn.Conv2d(width, out, 1, bias=bias, dtype=self.parallel.params_dtype)
        return nn.Linear(width, out, bias, dtype=self.parallel.params_dtype)

    @property
    def _gathers(self) -> bool:
        return self.enable_tensor_parallel and self.token_axes.tp.size > 1

    @raises_on_all_ranks(lambda self, _: InputChecks.ALWAYS if self._gathers else InputChecks.NEVER)
    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Transform this rank's tokens. All ranks of the replica must call it.

        Args:
            x: `[s/(cp tp), ..., in_channels]`, this rank's tokens.
            partition: how the tokens are sharded, as from `parallel.partition(s)`. If the layer
                needs it and it is missing, the ranks first gather their lengths.

        Returns:
            `[s/(cp tp), ..., out_features]`, sharded like `x`.
        """
        if partition is None and self._gathers:
            (partition,) = partitions_of(self, [Tokens("sequence", x)])
        x = self.act(call_on_tokens(self.fc1, x, partition))
        x = self._normalised(call_on_tokens(self.drop1, x, partition))
        return call_on_tokens(self.drop2, call_on_tokens(self.fc2, x, partition), partition)

    def _normalised(self, x: Tensor) -> Tensor:
        is_sharded = self.enable_tensor_parallel and self.parallel.tp_size > 1
        if not is_sharded or isinstance(self.norm, nn.Identity):
            return self.norm(x)
        # The norm may be any module, so there is no statistic that we could all-reduce instead.
        return self.fc1.shard.cut(self.norm(self.fc1.shard.gather(x, -1)), -1)
