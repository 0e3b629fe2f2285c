"""A model's repeated blocks, which are the units of recomputation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from mindspeed_mm.parallel import recompute


class Blocks(nn.ModuleList):
    """An `nn.ModuleList` for a model's repeated blocks. Run them as `for block in blocks.calls()`.

    That is how gradient checkpointing and the planner find them. A block's first argument must be
    its tokens. It returns a tensor, or a tuple of them in the order of its first arguments.
    """

    recomputes = False
    keep_attention = False

    @property
    def gathered_by_fsdp(self) -> bool:
        """Whether `fully_shard` gathers the blocks, so that all replicas must call them alike."""
        return any(hasattr(block, "unshard") for block in self)

    def calls(self) -> list[Callable[..., Any]]:
        """Return what to call for each block."""
        if not self.recomputes:
            return list(self)
        return [partial(recompute, block, keep_attention=self.keep_attention) for block in self]
