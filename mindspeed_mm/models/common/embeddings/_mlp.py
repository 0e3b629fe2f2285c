"""Replicated two-layer networks, under the keys that MindSpeed-MM gives them."""

from __future__ import annotations

from collections import OrderedDict

from torch import nn

from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.parallel import ParallelContext


def silu_mlp(in_features: int, width: int, parallel: ParallelContext) -> nn.Sequential:
    """The linear layers have the keys `0` and `2`."""
    first, second = (nn.Linear(n, width, dtype=parallel.params_dtype) for n in (in_features, width))
    return nn.Sequential(first, nn.SiLU(), second)


def named_mlp(
    widths: tuple[int, int, int], activation: nn.Module, drop: float, parallel: ParallelContext
) -> nn.Sequential:
    """The linear layers have the keys `fc1` and `fc2`. With dropout, the input is `[b, s, d]`."""
    (features, hidden, out), dtype = widths, parallel.params_dtype
    drop1, drop2 = (Dropout(drop, whole=True, parallel=parallel, sequence_dim=1) for _ in range(2))
    fc1, fc2 = nn.Linear(features, hidden, dtype=dtype), nn.Linear(hidden, out, dtype=dtype)
    return nn.Sequential(OrderedDict(fc1=fc1, act=activation, drop1=drop1, fc2=fc2, drop2=drop2))
