"""What all forms of the rule share."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import is_autocast_enabled


class Tokens(NamedTuple):
    """The inputs of `gated_delta_rule`, each [s, b, ...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor


def unit_length(x: Tensor) -> Tensor:
    """Normalise the last dim, with the epsilon that the published models were trained with."""
    return x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """The state sums up a whole sequence, so its matmuls must not be narrowed."""
    kind = like.device.type
    is_on = kind != "meta" and is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()
