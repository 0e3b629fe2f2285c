"""Count the bytes of activations that this rank sends to other ranks. Internal."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(eq=False)
class Traffic:
    sent_bytes: int = 0


_meters: list[Traffic] = []  # not per thread, since backward may run on another


@contextmanager
def metering() -> Iterator[Traffic]:
    _meters.append(traffic := Traffic())
    try:
        yield traffic
    finally:
        _meters.remove(traffic)


def note_sent(x: Tensor, share: float = 1.0) -> None:
    """Count `share` times the bytes of `x`."""
    if not torch.compiler.is_compiling():
        for traffic in _meters:
            traffic.sent_bytes += round(x.numel() * x.element_size() * share)
