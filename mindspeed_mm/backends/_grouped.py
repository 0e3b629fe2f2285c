"""Multiply each expert's rows by that expert's matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._autocast import autocast_inputs
from ._fallback import report_loop
from ._grouped_loop import LOOP, plain_loop
from .derivatives import (
    TRANSFORMS_NEED_PLAIN_OPERATORS,
    Derivatives,
    final_gradients,
    is_transformed,
    may_fuse,
    plain_operators_enabled,
)
from .devices import type_of
from .grouped_kernel import GroupedKernel, Groups
from .registry import BACKENDS
from .torch_internals import without_functorch
from .tracing import has_values
from .transfer import to_device


def grouped_matmul(
    x: Tensor, weight: Tensor, counts: Tensor, *, host_counts: Sequence[int] | None = None
) -> Tensor:
    """Multiply consecutive groups of rows by one matrix each, as a mixture of experts does.

    A fused kernel never waits for the device, and its launches do not grow with the number of
    experts. Where an accelerator has none, each expert gets a matmul of its own, and a
    `FallbackWarning` says why. The call respects autocast. Any size may be zero.

    Args:
        x: `[rows, in]`, sorted by expert. The result is `[rows, out]`.
        weight: `[experts, in, out]`. For weights that are stored as `[experts, out, in]`, pass
            `weight.mT`. That copies nothing, and the gradient has the stored layout too.
        counts: `[experts]` in int32 or int64, on the device of `x` or on the CPU. They are the
            rows of each expert, and must add up to `rows`. That is checked only where the host
            knows them.
        host_counts: The same numbers, if the host knows them already. The fallback then does not
            wait for the device either.
    """
    _check_tensors(x, weight, counts)
    x, weight = autocast_inputs(x, weight)
    if x.dtype != weight.dtype:
        raise ValueError(
            f"x is {x.dtype}, but weight is {weight.dtype}. Cast one of them, or use autocast."
        )
    kernel = _choose_kernel(x, weight)
    sizes = _sizes_on_host(counts, host_counts, len(x), needed=kernel is LOOP)
    if kernel is not LOOP:
        groups = Groups(kernel.encode(_on_device(counts, x.device)), sizes)
    elif may_fuse() and not torch.compiler.is_compiling():
        groups = Groups(None, sizes)
    else:
        assert sizes is not None
        return plain_loop(x, weight, sizes)
    transpose = weight.stride(1) == 1 and weight.stride(2) != 1
    return _GroupedMatmul.apply(x, weight.mT if transpose else weight, transpose, kernel, *groups)


def _check_tensors(x: Tensor, weight: Tensor, counts: Tensor) -> None:
    if not isinstance(counts, Tensor) or counts.dtype not in (torch.int32, torch.int64):
        found = counts.dtype if isinstance(counts, Tensor) else type(counts).__name__
        raise TypeError(f"The counts must be a tensor of int32 or int64, not {found}.")
    if not (x.is_floating_point() and weight.is_floating_point()):
        raise TypeError(f"x and weight must be floating-point, not {x.dtype} and {weight.dtype}.")
    dims = x.dim(), weight.dim(), counts.dim()
    if dims != (2, 3, 1) or weight.shape[:2] != (len(counts), x.shape[1]):
        raise ValueError(
            "A grouped matmul takes x as [rows, in], weight as [experts, in, out] and the counts "
            f"as [experts], but got {list(x.shape)}, {list(weight.shape)} and "
            f"{list(counts.shape)}. Pass weight.mT if it is stored as [experts, out, in]."
        )
    if weight.device != x.device or not (counts.is_cpu or counts.device == x.device):
        raise ValueError(
            f"x is on {x.device}, weight on {weight.device} and the counts on {counts.device}. "
            "Move them to one device. The counts may also be on the CPU."
        )


def _choose_kernel(x: Tensor, weight: Tensor) -> GroupedKernel:
    """Choose before looking at rows or experts, so that a forbidden fall raises on every rank."""
    if plain_operators_enabled():
        return LOOP
    kind, (experts, *widths) = type_of(x.device), weight.shape
    if kind not in BACKENDS:
        choice = f"there is no fused kernel for {kind} devices"
    else:
        choice = BACKENDS[kind].choose_grouped_kernel(x.device, x.dtype, widths)
    if choice is None or 0 in widths:
        return LOOP
    if isinstance(choice, str) or is_transformed():
        report_loop(choice if isinstance(choice, str) else TRANSFORMS_NEED_PLAIN_OPERATORS)
        return LOOP
    if experts > choice.most_groups:
        # Other ranks may hold fewer experts, and would hang if this one raised.
        reason = f"the fused kernel takes at most {choice.most_groups} experts"
        report_loop(reason, may_raise=False)
        return LOOP
    return choice if experts > 1 and x.shape[0] > 0 else LOOP


def _sizes_on_host(
    counts: Tensor, given: Sequence[int] | None, rows: int, needed: bool
) -> tuple[int, ...] | None:
    """Return the checked counts. Unless they are `needed`, return None rather than wait."""
    experts, compiling = len(counts), torch.compiler.is_compiling()
    if compiling and not needed:
        return None  # so that one graph serves all counts
    if given is not None:
        sizes = tuple(given)
    elif counts.is_cpu and has_values(counts):
        sizes = _read(counts)
    elif not needed:
        return None
    elif compiling and experts > 1:  # `rows` may depend on earlier counts, so it is not compared
        return tuple(counts.tolist())
    elif experts <= 1 or rows == 0:
        sizes = (rows,) * experts
    elif has_values(counts):
        sizes = _read(counts)
    else:  # a plan has only shapes, and any split costs the same
        sizes = tuple((rows + index) // experts for index in range(experts))
    if len(sizes) != experts or sum(sizes) != rows or any(size < 0 for size in sizes):
        raise ValueError(
            f"The counts are {list(sizes)}, but there are {rows} rows and {experts} experts. Give "
            "the number of rows of each expert, not the cumulative ends, and count every row."
        )
    return sizes


def _read(counts: Tensor) -> tuple[int, ...]:
    with without_functorch():  # a transform would wrap the copy in a tensor without storage
        return tuple(counts.tolist())


def _on_device(counts: Tensor, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling():
        return counts.to(device)
    return to_device([counts], device)[0]


class _GroupedMatmul(torch.autograd.Function):
    """It takes the weight as it is stored, and returns its gradient in that layout.

    Every kernel goes through it, so a rank without rows builds the same graph as the others.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        transpose: bool,
        kernel: GroupedKernel,
        on_device: Tensor | None,
        on_host: tuple[int, ...] | None,
    ) -> Tensor:
        for_x, for_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None, on_device)
        ctx.transpose, ctx.kernel, ctx.on_host = transpose, kernel, on_host
        return kernel.multiply(x, weight, Groups(on_device, on_host), transpose)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Derivatives:
        x, weight, on_device = ctx.saved_tensors
        groups, grad_x, grad_weight = Groups(on_device, ctx.on_host), None, None
        with torch.no_grad():
            dense = grad.contiguous()  # once for both products
            if weight is not None:
                grad_x = ctx.kernel.multiply(dense, weight, groups, not ctx.transpose)
            if x is not None:
                left, right = (dense, x) if ctx.transpose else (x, dense)
                grad_weight = ctx.kernel.contract(left, right, groups)
        gradients = final_gradients((grad_x, grad_weight), (grad, x, weight))
        return *gradients, None, None, None, None
