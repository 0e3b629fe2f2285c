"""Build the three parts of the attention route from a layer's modules, for one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.parallel.attention import route
from mindspeed_mm.parallel.attention.core import KernelOptions, SoftmaxCore
from mindspeed_mm.parallel.attention.parts import Core, Gate, Input
from mindspeed_mm.parallel.exchanges.tokens import TokenLayout

from ._flash import FlashAttention
from ._inputs import Call
from ._output import OutputProjection, OverriddenOutput
from ._overrides import STAGES, overridden_core, refuse_uncalled
from ._projections import InputProjections, OverriddenProjections
from ._structure import compare_structure
from .argument_types import CumulativeLengths, Mask, SideBranch


def run_route(layer: Any, call: Call, core: Core) -> Tensor:
    output = build_output(layer, call)
    (out,) = route.run([build_input(layer, call)], with_gate(layer, core), [output])
    return output.finish(out)


def with_gate(layer: Any, core: Core) -> Core:
    if layer._has_gate:
        core.gate = Gate(layer.head_dim, _times_sigmoid)
    return core


def _times_sigmoid(out: Tensor, gate: Tensor) -> Tensor:
    return out * gate.sigmoid()


def build_input(layer: Any, call: Call, side: SideBranch | None = None) -> Input:
    if layer._added_modules and layer._is_as_shipped():
        refuse_uncalled(layer, layer._added_modules)
    compare_structure(layer, call, lambda: [name for name in STAGES if layer._replaces(name)])
    if layer._replaces("function_before_core_attention"):
        return OverriddenProjections(layer, call, side).reading(call)
    overridden = layer._replaces("get_query_key_value_tensors")
    return InputProjections(layer, call, overridden, side).reading(call)


def build_core(
    layer: Any,
    like: Tensor,
    queries: TokenLayout,
    keys: TokenLayout,
    mask: Mask | None,
    cu_seqlens: CumulativeLengths | None = None,
) -> Core:
    """Return the core for tokens with the batch and the device of `like`, [s, b, ...]."""
    if not layer._replaces("core_attention_flash"):
        return layer._softmax_core(like, queries, keys, mask, cu_seqlens)
    if layer._has_sinks and isinstance(layer.core_attention_flash, FlashAttention):
        raise ValueError("A FlashAttention has no sinks. Keep the core of a layer that has them.")
    attend = overridden_core(layer.core_attention_flash, queries, keys, mask, cu_seqlens)
    return Core(layer.local_heads, attend)


def in_head_groups(
    layer: Any, build: Callable[..., SoftmaxCore], like: Tensor, *args: Any
) -> SoftmaxCore:
    """Build a core with this layer's heads and options, in the groups that suit its size."""
    dropout, tp = layer.attention_dropout if layer.training else 0.0, layer.parallel.tp_size
    sinks = layer.sinks() if layer._has_sinks else None
    options = KernelOptions(layer.softmax_scale, dropout, layer.fa_layout, sinks)
    core = build(layer.parallel, layer.local_heads, *args, options)
    per_token = like.shape[1] * layer.hidden_size // tp
    return core.in_groups(like, per_token, -(-layer.num_key_value_heads // tp))


def build_output(layer: Any, call: Call) -> OutputProjection:
    if layer._replaces("function_after_core_attention"):
        if call.queries.axes.tp.size > 1 and not torch.compiler.is_compiling():
            layer._last_partition = call.queries.partition  # for the stage that it calls
        return OverriddenOutput(layer.function_after_core_attention, call)
    return OutputProjection(layer.proj_out, layer.dropout, call, layer.head_dim)
