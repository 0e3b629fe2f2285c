"""Invert the triangular systems of the chunks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends import cpu, cuda
from mindspeed_mm.backends.derivatives import is_transformed
from mindspeed_mm.backends.devices import type_of
from mindspeed_mm.backends.registry import BACKENDS
from mindspeed_mm.backends.tracing import constant


def unit_triangular_inverse(x: Tensor) -> Tensor:
    """Return the inverse of I + x.tril(-1), for [..., c, c] where c is a power of two."""
    return _by_blocks(x) if is_transformed() else _Inverse.apply(x)


class _Inverse(torch.autograd.Function):
    """However the inverse was found, its derivative is two matmuls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        has_solver = BACKENDS.get(type_of(x.device)) in (cpu, cuda)
        inverse = _by_substitution(x) if has_solver else _by_blocks(x)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ grad @ inverse.mT).tril(-1)


def _by_substitution(x: Tensor) -> Tensor:
    identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    # The solver works on columns. Posed for the transpose, it returns contiguous rows.
    return torch.linalg.solve_triangular(x.mT, identity, upper=True, unitriangular=True).mT


def _by_blocks(x: Tensor) -> Tensor:
    """Use matmuls alone: double the size of the inverted blocks on the diagonal, until one is left.

    The series I - x + x x - ... takes as many matmuls, but its terms reach 1e17 if keys repeat.
    """
    flat = x.flatten(0, -3)
    identity, *corners = constant(_corners, x, x.shape[-1], x.dtype)
    inverse = identity - flat * corners[0] if corners else identity.expand_as(flat).clone()
    for corner in corners[1:]:
        inverse = inverse.baddbmm(inverse @ (flat * corner), inverse, alpha=-1)
    return inverse.view(x.shape)


def _corners(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return masks: the diagonal, then the lower left quarters of its blocks of 2, 4, 8, ..."""
    index = torch.arange(size, device=device)
    masks = [index[:, None] == index]
    for level in range(size.bit_length() - 1):
        block = index // 2**level
        masks.append((block[:, None] == block + 1) & (block % 2 == 0))
    return torch.stack(masks).to(dtype)
