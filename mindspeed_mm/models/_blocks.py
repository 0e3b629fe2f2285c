"""A model's repeated blocks, which are the units of recomputation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from mindspeed_mm.parallel import recompute


class Blocks(nn.ModuleList):
    """A list of blocks. A model runs them through `calls`, so that one switch serves all models."""

    recomputes = False
    keep_attention = False

    def calls(self) -> list[Callable[..., Any]]:
        """Return what to call for each block."""
        if not self.recomputes:
            return list(self)
        return [partial(recompute, block, keep_attention=self.keep_attention) for block in self]
