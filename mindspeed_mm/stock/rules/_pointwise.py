"""Rules for operators that treat each element on its own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.stock.tensors.operands import note_edit, view_or_copy
from mindspeed_mm.stock.tensors.tracked import Sharded, Tracked

from ._broadcasting import broadcast, leader
from ._table import Operator, require, rule, sharded

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_FUNCTIONS = """
    add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow neg
    abs sign reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logit erf
    sin cos tan asin acos atan atan2 sinh cosh tanh floor ceil round trunc frac nan_to_num
    clamp clip clamp_min clamp_max maximum minimum lerp addcmul addcdiv where masked_fill
    eq ne lt le gt ge isnan isinf isfinite complex polar angle conj_physical fill zero copy
    logical_not logical_and logical_or logical_xor bitwise_not bitwise_and bitwise_or bitwise_xor
    relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid logsigmoid softplus softsign
    hardtanh hardswish hardsigmoid
"""


def _spelled(form: str, names: str) -> str:
    return " ".join(map(form.format, names.split()))


@rule(_FUNCTIONS)
@rule(_spelled("__{0}__ __r{0}__", _OPERATORS))
@rule("__neg__ __abs__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__")
def pointwise(func: Operator, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("inplace"):
        return in_place(func, *args, **kwargs)
    require(func is not torch.where or len(args) + len(kwargs) == 3)  # otherwise it is `nonzero`
    lead = leader(*args, *kwargs.values())
    result = _call(func, lead, args, kwargs)
    if result is NotImplemented:
        return result
    return lead.result(result, lead.sharded_dim + result.ndim - lead.ndim)


@rule(_spelled("{}_", _FUNCTIONS))
@rule(_spelled("__i{}__", _OPERATORS))
def in_place(func: Operator, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    target = sharded(target)
    _call(func, target, (target, *args), kwargs)
    note_edit(target)
    return target


def _call(func: Operator, lead: Sharded, args: tuple, kwargs: dict[str, Any]) -> Any:
    options = {name: broadcast(value, lead) for name, value in kwargs.items()}
    return func(*[broadcast(x, lead) for x in args], **options)


@rule("to type type_as float double half bfloat16 long int short bool byte cpu cuda npu")
@rule("clone zeros_like ones_like empty_like full_like")
def convert(func: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A second tensor lends only its dtype and its device."""
    args = tuple(each.described if isinstance(each, Tracked) else each for each in args)
    if not isinstance(x, Tracked):
        require(not any(isinstance(value, Tracked) for value in kwargs.values()))
        return func(x, *args, **kwargs)
    result = func((x := sharded(x)).local, *args, **kwargs)
    if not isinstance(result, Tensor):
        return result
    require(result.device == x.local.device)  # the collectives work on the model's device
    if "memory_format" in kwargs and func is Tensor.to:  # whether it copies depends on the strides
        return view_or_copy(x, result)
    return x if result is x.local else x.result(result)


@rule("contiguous")
def contiguous(func: Operator, x: Tensor, **kwargs: Any) -> Tensor:
    x = sharded(x)
    return view_or_copy(x, func(x.local, **kwargs))


@rule("detach Tensor.data real imag conj resolve_conj view_as_real")
def view_of_each_element(func: Operator, x: Tensor) -> Tensor:
    x = sharded(x)
    return x.result(func(x.local), aliases=x.aliases)


@rule("view_as_complex")
def view_as_complex(func: Operator, x: Tensor) -> Tensor:
    x = sharded(x)
    require(x.sharded_dim < x.ndim - 1)
    # It needs even strides, which a rank's slice need not have.
    local = x.local.clone(memory_format=torch.contiguous_format) if _has_odd_strides(x) else x.local
    return x.result(func(local), aliases=x.aliases.relative())


def _has_odd_strides(x: Sharded) -> bool:
    *outer, last = x.local.stride()
    return last != 1 or any(step % 2 for step in (*outer, x.local.storage_offset()))
