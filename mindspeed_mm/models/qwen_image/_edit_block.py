"""The block of a config with `zero_cond_t`, whose reference images count as free of noise."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.models.common.diffusion import DualStreamBlock
from mindspeed_mm.models.common.modulation import gated_residual, spread
from mindspeed_mm.parallel import Partition


class TwoTimes(NamedTuple):
    conditions: Tensor  # [2 b, d]: those of the samples' times, then those of the time 0
    is_reference: Tensor  # [s/(cp tp), 1, 1]


class EditBlock(DualStreamBlock):
    """Gives each image token one of two modulations.

    A condition per token would do the same, but for a matmul that costs half as much as the block.
    """

    def forward(  # type: ignore[override]
        self,
        image: Tensor,
        text: Tensor,
        times: TwoTimes,
        *tables: Tensor,
        mask: Tensor | None,
        partition: Partition,
        text_partition: Partition,
    ) -> tuple[Tensor, Tensor]:
        noisy, clean = map(spread, self.modulation(times.conditions).chunk(2))
        values = [torch.where(times.is_reference, *pair) for pair in zip(clean, noisy, strict=True)]
        text_values = spread(self.text_modulation(times.conditions.chunk(2)[0]))
        normed = self.norm(image, *values[:2]), self.norm(text, *text_values[:2])
        update, text_update = self.attn(
            *normed, mask, *tables, partition=partition, text_partition=text_partition
        )
        image = gated_residual(image, update, values[2])
        text = gated_residual(text, text_update, text_values[2])
        update = self.mlp(self.norm(image, *values[3:5]), partition=partition)
        text_update = self.text_mlp(self.norm(text, *text_values[3:5]), partition=text_partition)
        image = gated_residual(image, update, values[5])
        return image, gated_residual(text, text_update, text_values[5])
