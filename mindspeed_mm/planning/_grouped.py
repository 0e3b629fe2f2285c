"""The fused grouped matmul that a plan assumes an accelerator to have."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from torch import Tensor

from mindspeed_mm.backends.grouped_kernel import GroupedKernel, Groups
from mindspeed_mm.backends.registry import BACKENDS

from ._meter import Meter


class _Metered(GroupedKernel):
    """One launch for all experts. A loop would also make the trace grow with their number."""

    most_groups = 2**31

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def multiply(self, x: Tensor, weight: Tensor, groups: Groups, transpose: bool) -> Tensor:
        out = x.new_empty(len(x), weight.shape[1 if transpose else 2])
        self._meter.charge(2 * x.numel() * out.shape[1], [x, weight, out])
        return out

    def contract(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        assert groups.on_device is not None
        out = left.new_empty(len(groups.on_device), left.shape[1], right.shape[1])
        self._meter.charge(2 * left.numel() * right.shape[1], [left, right, out])
        return out


@contextmanager
def fused_grouped_matmuls(meter: Meter) -> Iterator[None]:
    """Inside the block, "meta" has that kernel. Otherwise it loops, as the CPU does."""
    usual, backend, kernel = BACKENDS["meta"], ModuleType("planned"), _Metered(meter)
    vars(backend).update(vars(usual), choose_grouped_kernel=lambda *_: kernel)
    BACKENDS["meta"] = backend
    try:
        yield
    finally:
        BACKENDS["meta"] = usual
