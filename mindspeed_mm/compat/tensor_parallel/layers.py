"""Megatron's linear layers, which return a pair."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from mindspeed_mm.compat.flags import OUR_EXPERTS, Lacking, refuse_lacking
from mindspeed_mm.compat.init_methods import InitMethod, init_weight_
from mindspeed_mm.models.common import linear
from mindspeed_mm.parallel import Partition, get_parallel_context, local_parameter
from mindspeed_mm.parallel.calls import raises_on_all_ranks

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]

_LACKING_KEYWORDS = {
    "is_expert": Lacking(False, f"This layer is sharded over TP, not EP. {OUR_EXPERTS}"),
    "keep_master_weight_for_test": Lacking(False, "Use parallel.full_parameter(layer, 'weight')."),
    "skip_weight_param_allocation": Lacking(False, "To tie a head, use VocabParallelHead."),
    "disable_grad_reduce": Lacking(False, "Leave it out, and your own reduction too."),
    "embedding_activation_buffer": Lacking(None),
    "grad_output_buffer": Lacking(None),
    "tp_group": Lacking(None, "The layer uses the TP group of the current context."),
}
_LABEL = "tp_comm_buffer_name"  # Megatron's own linear layers do not read it either


class _MegatronLinear(linear.ParallelLinear):
    """What both layers do with Megatron's arguments."""

    _init_method: InitMethod | None = None

    def _configure(self, config: Any, init_method: InitMethod, skip_bias_add: bool) -> None:
        self.config, self.skip_bias_add = config, skip_bias_add
        self.input_size, self.output_size = self.in_features, self.out_features
        self.output_size_per_partition, self.input_size_per_partition = self.weight.shape
        self.to(config.params_dtype)
        self._init_method = init_method if config.perform_initialization else None
        self.reset_parameters()

    @property
    def _added_bias(self) -> Tensor | None:
        return None if self.skip_bias_add else self.bias

    def reset_parameters(self) -> None:
        """Apply `init_method` to the full weight, and zero the bias."""
        if self._init_method is not None:
            init_weight_(self, self._init_method)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class ColumnParallelLinear(_MegatronLinear, linear.ColumnParallelLinear):
    """Our `ColumnParallelLinear`, with Megatron's arguments. It returns `(output, bias)`.

    Its weights are the same in every layout. The attribute `sequence_parallel` may be changed
    between calls.

    Args:
        input_size: the width of the input.
        output_size: the full width of the output. It need not be a multiple of the TP size.
        config: from `core_transformer_config_from_args`.
        init_method: fills a tensor in place. It is given the full weight, on the host.
        bias: whether the layer has a bias.
        gather_output: whether to all-gather the output features, so that every rank has all.
        stride: how many equal parts a fused weight has. Each rank holds a shard of each part.
        skip_bias_add: whether to return the bias instead of adding it.
        **options: Megatron's other keywords, which must have their defaults.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        init_method: InitMethod,
        bias: bool = True,
        gather_output: bool = False,
        stride: int = 1,
        skip_bias_add: bool = False,
        **options: Any,
    ) -> None:
        _check_options(config, options)
        super().__init__(
            input_size,
            output_size,
            bias,
            gather_output=gather_output,
            parts=_fused_parts(output_size, stride),
            sequence_parallel=config.sequence_parallel,
        )
        self._configure(config, init_method, skip_bias_add)

    @raises_on_all_ranks(linear.ColumnParallelLinear._input_checks)
    def forward(  # type: ignore[override]
        self,
        input_: Tensor,
        weight: None = None,
        runtime_gather_output: bool | None = None,
        *,
        partition: Partition | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Compute this rank's output features. All ranks of the replica must call it.

        Args:
            input_: `[s/(cp tp), ..., input_size]`, or `[s/cp, ...]` without sequence parallelism.
            weight: must be None.
            runtime_gather_output: takes the place of `gather_output` in this call.
            partition: how the tokens are sharded. Without it, the ranks gather their lengths.

        Returns:
            The output, `[s/cp, ..., output_size/tp]`, or with all features if they are gathered.
            With `skip_bias_add`, the bias of the same features. Otherwise None.
        """
        if weight is not None:
            raise ValueError("weight= is not implemented. To tie a head, use VocabParallelHead.")
        gathers = self.gather_output if runtime_gather_output is None else runtime_gather_output
        output = self._map_tokens(input_, partition)
        returns_bias = self.skip_bias_add and self.bias is not None
        bias = local_parameter(self, "bias") if returns_bias else None
        if not gathers:
            return output, bias
        return self.shard.gather(output, -1), None if bias is None else self.shard.gather(bias)


class RowParallelLinear(_MegatronLinear, linear.RowParallelLinear):
    """Our `RowParallelLinear`, with Megatron's arguments. It returns `(output, bias)`.

    Its weights are the same in every layout. The attribute `sequence_parallel` may be changed
    between calls.

    Args:
        input_size: the full width of the input. It need not be a multiple of the TP size.
        output_size: the width of the output.
        config: from `core_transformer_config_from_args`.
        init_method: fills a tensor in place. It is given the full weight, on the host.
        bias: whether the layer has a bias.
        input_is_parallel: whether the input holds only this rank's features.
        skip_bias_add: whether to return the bias instead of adding it.
        stride: how many equal parts a fused weight has. Each rank holds a shard of each part.
        **options: Megatron's other keywords, which must have their defaults.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        init_method: InitMethod,
        bias: bool,
        input_is_parallel: bool,
        skip_bias_add: bool,
        stride: int = 1,
        **options: Any,
    ) -> None:
        _check_options(config, options)
        super().__init__(
            input_size,
            output_size,
            bias,
            input_is_parallel=input_is_parallel,
            parts=_fused_parts(input_size, stride),
            sequence_parallel=config.sequence_parallel,
        )
        self._configure(config, init_method, skip_bias_add)

    def forward(  # type: ignore[override]
        self, input_: Tensor, *, partition: Partition | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Multiply by this rank's shard, and sum over the TP ranks. All TP ranks must call it.

        Args:
            input_: `[s/cp, ..., input_size/tp]`, this rank's features of its CP chunk.
            partition: how to shard the result under sequence parallelism. None balances it.

        Returns:
            The output, `[s/(cp tp), ..., output_size]`.
            With `skip_bias_add`, the bias, `[output_size]`. Otherwise None.
        """
        output = super().forward(input_, partition=partition)
        return output, self.bias if self.skip_bias_add else None


def _check_options(config: Any, options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - {*_LACKING_KEYWORDS, _LABEL}):
        raise TypeError(f"Megatron's linear layers do not take {unknown}. Leave them out.")
    refuse_lacking(options, _LACKING_KEYWORDS)
    if not hasattr(config, "perform_initialization"):
        raise TypeError(
            f"config is a {type(config).__name__}. Make one with "
            "core_transformer_config_from_args(get_args())."
        )
    refuse_lacking(vars(config))
    asked, tp = config.tensor_model_parallel_size, get_parallel_context().tp_size
    if asked != tp:
        raise ValueError(
            f"config.tensor_model_parallel_size is {asked}, but the current context has {tp}. "
            "Call initialize_model_parallel first, and then make the config from get_args()."
        )


def _fused_parts(features: int, stride: int) -> list[Partition]:
    if stride < 1 or features % stride:
        raise ValueError(f"stride={stride} must divide the {features} features that are sharded.")
    return [Partition.balanced(features // stride, get_parallel_context().tp_size)] * stride
