"""An attention mask that is built only if something other than attention reads it. Internal."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mindspeed_mm.backends import AttentionMask

from .aliases import Aliases
from .tracked import Dispatcher, Tracked


class SymbolicMask(Tracked):
    """Passes for a boolean `[b, 1, sq, sk]` in which True shows a key.

    Attributes:
        masks: what it stands for: one mask for the batch, or one for each sample.
        blank: a tensor with its shape, dtype and device, but without memory.
    """

    masks: Sequence[AttentionMask]
    blank: Tensor
    _build: Callable[[], Tensor]

    @classmethod
    def of(
        cls,
        masks: Sequence[AttentionMask],
        shape: Sequence[int],
        device: torch.device | str,
        build: Callable[[], Tensor],
        dispatcher: Dispatcher,
    ) -> SymbolicMask:
        blank = torch.empty((), dtype=torch.bool, device=device).expand(shape)
        mask = cls.around(blank, dispatcher, Aliases())
        mask.masks, mask.blank, mask._build, mask._local = masks, blank, build, None
        return mask

    @property
    def local(self) -> Tensor:
        if self._local is None:
            self._local = self._build()
        return self._local

    @property
    def described(self) -> Tensor:
        return self.blank
