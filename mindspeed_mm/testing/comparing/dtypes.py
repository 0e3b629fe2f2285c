"""How precise each dtype is. Internal."""

from collections.abc import Iterable

import torch

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def tolerance_for(dtypes: Iterable[torch.dtype]) -> float:
    """Return the tolerance of the coarsest of `dtypes`. Integers alone get none."""
    real = (dtype.to_real() if dtype.is_complex else dtype for dtype in dtypes)
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in real), default=0.0)


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the floating-point dtype with the fewest digits; float64 if there is none."""
    real = (d.to_real() for d in dtypes if d.is_floating_point or d.is_complex)
    return max(real, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def is_coarser(name: str, other: str) -> bool:
    """Compare two floating-point dtypes by their names, as files hold them."""
    return torch.finfo(getattr(torch, name)).eps > torch.finfo(getattr(torch, other)).eps


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
