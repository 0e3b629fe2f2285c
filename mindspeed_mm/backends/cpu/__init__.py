"""The CPU's fused operators. Internal."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mindspeed_mm.backends.kernel import Case, Kernel

from ._flash import CpuFlashKernel
from ._paged import attend_to_pages as attend_to_pages

PAGE_SIZE = 16

FLASH = CpuFlashKernel()


def choose_kernel(case: Case) -> Kernel | str:
    """Return the fused kernel for the case, or the reason why there is none."""
    return "the fused CPU kernel has no dropout" if case.has_dropout else FLASH


def choose_grouped_kernel(device: torch.device, dtype: torch.dtype, widths: Sequence[int]) -> None:
    """A loop is no fallback here. torch's own operator is one too, but refuses many widths."""
