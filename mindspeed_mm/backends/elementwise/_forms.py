"""Choose the form in which an elementwise operator runs on a tensor."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends import npu
from mindspeed_mm.backends.derivatives import is_transformed, may_fuse
from mindspeed_mm.backends.registry import BACKENDS


def backend_of(x: Tensor) -> ModuleType | None:
    return BACKENDS.get("cpu" if x.is_cpu else x.device.type)  # `device` is slow


def on_npu(x: Tensor) -> bool:
    return backend_of(x) is npu


def fuses_on_npu(x: Tensor) -> bool:
    return backend_of(x) is npu and may_fuse()


def takes_own_derivative() -> bool:
    """Whether a hand-written backward pays. A compiler fuses the passes by itself."""
    return torch.is_grad_enabled() and not (torch.compiler.is_compiling() or is_transformed())


def rounded(
    dtype: torch.dtype, operator: Callable[..., Tensor], x: Tensor, *others: Tensor, **options: Any
) -> Tensor:
    """Compute in the widest dtype and store in `dtype`, in one pass where the device can."""
    if torch.is_grad_enabled() or on_npu(x):  # a second derivative cannot follow `out=`
        return operator(x, *others, **options).to(dtype)
    return operator(x, *others, **options, out=torch.empty_like(x, dtype=dtype))
