"""Rules for questions about a tensor, which read none of its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from mindspeed_mm.stock.tensors.aliases import Aliases
from mindspeed_mm.stock.tensors.movement import add_up
from mindspeed_mm.stock.tensors.operands import full
from mindspeed_mm.stock.tensors.tracked import REMEDY, Sharded, Tracked, tracked_in

from ._broadcasting import matched
from ._table import RULES, Operator, operators_named, require, rule, sharded

_PLAIN = """
    dtype device layout ndim dim shape size __len__ element_size itemsize get_device names has_names
    is_floating_point is_complex is_signed is_conj is_neg is_inference is_nested is_quantized
    is_sparse is_mkldnn is_meta is_cpu is_cuda is_mps is_xpu is_xla
    requires_grad grad_fn is_leaf retains_grad retain_grad output_nr _base _version
"""
_SIZES = "numel nelement nbytes"

# These are right even on a stale tensor, or inside a user's autograd function.
QUESTIONS = {
    operator for name in f"{_PLAIN} {_SIZES}".split() for operator in operators_named(name)
}


@rule(f"{_PLAIN} new_empty new_zeros new_ones new_full")
def ask_the_local_tensor(func: Operator, x: Tracked, *args: Any, **kwargs: Any) -> Any:
    """`Sharded` answers the questions about its shape itself."""
    require(isinstance(x, Tracked))
    return func(x.described, *args, **kwargs)


@rule(_SIZES)
def ask_a_tensor_of_the_full_shape(func: Operator, x: Tracked) -> Any:
    return func(torch.empty(x.shape, dtype=x.dtype, device="meta"))


@rule("is_contiguous")
def is_contiguous(
    _: Operator, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> bool:
    """The true answer may differ between ranks. This one holds for the gathered tensor."""
    sharded(x)
    return memory_format == torch.contiguous_format


@rule("requires_grad_")
def requires_grad_(func: Operator, x: Tracked, requires_grad: bool = True) -> Tensor:
    func(x.local, requires_grad)
    return x


@rule("Tensor.grad")
def grad(_: Operator, x: Tracked) -> Tensor | None:
    return None if x.local.grad is None else _as_on_one_device(x)(x.local.grad)


@rule("register_hook")
def register_hook(_: Operator, x: Tracked, hook: Callable[[Tensor], Tensor | None]) -> Any:
    """The hook must not keep `x` alive, which would be a cycle."""
    as_on_one_device = _as_on_one_device(x)

    def on_local_gradient(local: Tensor | None) -> Tensor | None:
        if local is None:
            return None
        changed = hook(gradient := as_on_one_device(local))
        changed = gradient if changed is None else changed
        if changed is gradient and not gradient.aliases.was_edited:
            return None
        if isinstance(gradient, Sharded):
            return matched(changed, gradient.sharded_dim, gradient) * gradient.group.size
        return full(changed)

    return x.local.register_hook(on_local_gradient)


def _as_on_one_device(x: Tracked) -> Callable[[Tensor], Tracked]:
    """Return what converts this rank's gradient of `x`. The true one is the ranks' average."""
    dispatcher, group = x.dispatcher, x.dispatcher.parallel.groups.cp
    if isinstance(x, Sharded):
        dim, ownership = x.sharded_dim, x.ownership
        return lambda local: Sharded.of(local / group.size, dim, ownership, dispatcher)
    return lambda local: Tracked.around(add_up(local / group.size, group), dispatcher, Aliases())


def _set_requires_grad(func: Operator, x: Tracked, value: bool) -> None:
    func(x.local, value)


def _rewire(_: Operator, *args: Any, **kwargs: Any) -> NoReturn:
    tracked_in(args, kwargs)[0].dispatcher.ledger.refuse(
        f"needs the very tensor that autograd knows, of which a rank holds only a slice. {REMEDY}"
    )


def _setter(name: str) -> Operator:
    return getattr(Tensor, name).__set__


RULES[_setter("requires_grad")] = _set_requires_grad
RULES.update(dict.fromkeys([torch.autograd.grad, _setter("data"), _setter("grad")], _rewire))


@rule(
    "data_ptr const_data_ptr untyped_storage storage storage_offset as_strided as_strided_ "
    "__dlpack__ to_dlpack set_ share_memory_"
)
def expose_memory(_: Operator, x: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    tracked_in((x, *args), kwargs)[0].dispatcher.ledger.refuse(
        f"works on the memory of a tensor, of which a rank holds only a slice. {REMEDY}"
    )


@rule("stride")
def stride(func: Operator, x: Tensor, dim: int | None = None) -> int:
    """Models ask whether the features are adjacent. The answer is that of `is_contiguous`."""
    if dim not in (-1, sharded(x).ndim - 1):
        expose_memory(func, x)
    return 1


@rule("squeeze_ unsqueeze_ transpose_ swapaxes_ swapdims_ t_ resize_ resize_as_ detach_")
def change_in_place(_: Operator, x: Tracked, *args: Any, **kwargs: Any) -> NoReturn:
    require(isinstance(x, Tracked))
    x.dispatcher.ledger.refuse(
        "changes the shape or the history of a sharded tensor in place. Use its out-of-place form."
    )


@rule("numpy __array__")
def to_numpy(func: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A write to the array could not reach the tensor."""
    array = func(full(x), *args, **kwargs)
    array.flags.writeable = False
    return array
