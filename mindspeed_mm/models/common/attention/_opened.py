"""Handing an attention layer's weights to the schedule, when nobody could tell the difference.

The schedule multiplies by slices of the weights, and so passes by the layer's stages and the
linears' `forward`. Overrides, hooks and adapters must not be passed by.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.models.common.normalize import LayerNorm, RMSNorm
from mindspeed_mm.parallel import local_parameter
from mindspeed_mm.parallel.agreement import true_on_all
from mindspeed_mm.parallel.projections import Layer, Projection

from ._inputs import Rotary, rotary_pair

if TYPE_CHECKING:
    from ._parallel import ParallelAttention

STAGES = (
    "function_before_core_attention",
    "get_query_key_value_tensors",
    "function_after_core_attention",
)
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def overrides(module: nn.Module, base: type, method: str) -> bool:
    """Say whether a subclass, or the instance itself, has replaced a method of `base`."""
    return method in module.__dict__ or getattr(type(module), method) is not getattr(base, method)


def opened(layer: ParallelAttention, base: type, rotary: Rotary) -> Layer | None:
    """Describe the layer to the schedule, unless any rank has attached something to it."""
    # A hook on one rank alone changes the order of that rank's exchanges, so all must follow.
    mine = _is_stock(layer, base), _prepares_groups(layer, rotary)
    stock, prepares_groups = true_on_all(layer.parallel.groups.replica_host, mine)
    if not stock:
        return None
    q, k, v = (part for linear in _input_linears(layer) for part in _parts(linear))
    return Layer(
        layer.head_dim,
        layer.num_key_value_heads,
        q,
        k,
        v,
        out=local_parameter(layer.proj_out, "weight"),
        prepare=partial(layer._prepare, rotary=rotary),
        prepares_groups=prepares_groups,
    )


def _is_stock(layer: ParallelAttention, base: type) -> bool:
    """Say whether the layer's stages and linears are ours, with nothing attached."""
    linears = [*_input_linears(layer), layer.proj_out]
    return not any(overrides(layer, base, stage) for stage in STAGES) and all(
        _is_bare(linear, ColumnParallelLinear, RowParallelLinear) and linear.adapter is None
        for linear in linears
    )


def _prepares_groups(layer: ParallelAttention, rotary: Rotary) -> bool:
    norms = (layer.q_norm, layer.k_norm) if layer.use_qk_norm else ()
    rotates = any(table is not None for table in rotary_pair(rotary))
    return all(_is_bare(norm, LayerNorm, RMSNorm) for norm in norms) and (
        not rotates or bool(getattr(layer.rope, "same_for_all_heads", False))
    )


def _input_linears(layer: ParallelAttention) -> list[ColumnParallelLinear]:
    if layer.is_qkv_concat:
        return [layer.proj_qkv]
    if layer.is_kv_concat:
        return [layer.proj_q, layer.proj_kv]
    return [layer.proj_q, layer.proj_k, layer.proj_v]


def _parts(linear: ColumnParallelLinear) -> list[Projection]:
    bias: Tensor | None = None if linear.bias is None else local_parameter(linear, "bias")
    whole = Projection(local_parameter(linear, "weight"), bias)
    return whole.split([span.size for span in linear.shard.local_spans])


def _is_bare(module: nn.Module, *classes: type) -> bool:
    hooked = any(
        getattr(module, f"_{kind}") or getattr(torch_module, f"_global_{kind}") for kind in _HOOKS
    )
    return type(module) in classes and "forward" not in module.__dict__ and not hooked
