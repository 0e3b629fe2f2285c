"""Keep a residual stream within the range of float16."""

from __future__ import annotations

import torch
from torch import Tensor


def clamp_float16(x: Tensor) -> Tensor:
    """Flux's residual streams outgrow float16."""
    limit = torch.finfo(torch.float16).max
    return x.clamp(-limit, limit) if x.dtype == torch.float16 else x
