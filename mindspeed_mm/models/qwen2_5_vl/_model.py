"""Qwen2.5-VL: the tower's tokens take the place of the prompt's placeholders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from mindspeed_mm.models.common.patch_grids import Grid, cell_offsets
from mindspeed_mm.models.entry import entry_point
from mindspeed_mm.models.llama import LlamaDecoder
from mindspeed_mm.models.llama.generator import Prediction
from mindspeed_mm.models.llama.grid_generator import GridGenerator, Seconds
from mindspeed_mm.parallel import ParallelContext

from ._config import Qwen2_5_VLConfig
from ._tower import VisionTower


class Qwen2_5_VLForConditionalGeneration(GridGenerator):
    """Qwen2.5-VL, for images and videos."""

    config: Qwen2_5_VLConfig
    file_names: ClassVar = {
        "visual": ("visual", "model.visual"),
        "language_model": ("model", "model.language_model"),
    }

    def __init__(
        self, config: Qwen2_5_VLConfig, *, parallel: ParallelContext | None = None
    ) -> None:
        super().__init__(config, parallel)
        self.visual = VisionTower(config.vision_config, parallel=self.parallel)
        self.language_model = LlamaDecoder(config.text_config, parallel=self.parallel)
        tied = config.tie_word_embeddings or config.text_config.tie_word_embeddings
        self.lm_head = self.language_model.build_head(tied)

    @entry_point
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        second_per_grid_ts: Tensor | Sequence[float] | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: float | Tensor | None = None,
        return_log_probs: bool = False,
    ) -> Prediction:
        """Return the `loss` if there are `labels`, else the `logits`, [b, s, vocabulary].

        It takes the processor's tensors, replicated on the ranks of a replica.

        Args:
            input_ids: [b, s].
            attention_mask: [b, s] with 0 on padding, or a 4-D mask that hides further keys.
            position_ids: [b, s], [3, b, s] or [4, b, s]. By default they follow from the grids.
            inputs_embeds: [b, s, d], instead of `input_ids`.
            labels: [b, s], not shifted. -100 does not count.
            pixel_values: [patches, values], of all images end to end.
            pixel_values_videos: the same for the videos.
            image_grid_thw: [images, 3], the frames, rows and columns of each image's patches.
            video_grid_thw: the same for the videos.
            mm_token_type_ids: [b, s], 1 on images and 2 on videos. By default `input_ids` tell.
            second_per_grid_ts: [videos], the seconds from one frame of patches to the next.
            logits_to_keep: how many last tokens get logits, or their indices. 0 means all.
            num_items_in_batch: what the summed loss is divided by, instead of the number of labels.
            return_log_probs: whether to return those of the labels, as `token_log_probs` does.
        """
        return self._predict_with_media(
            (input_ids, inputs_embeds, attention_mask, position_ids, labels),
            (pixel_values, image_grid_thw),
            (pixel_values_videos, video_grid_thw),
            mm_token_type_ids,
            second_per_grid_ts,
            (logits_to_keep, num_items_in_batch, return_log_probs),
        )

    def _video_offsets(self, videos: list[Grid], seconds: Seconds) -> list[Tensor]:
        """A video is one run of tokens, whose time advances with its seconds."""
        config = self.config.vision_config
        seconds = [1] * len(videos) if seconds is None else seconds
        steps = config.tokens_per_second * torch.as_tensor(seconds, device="cpu")
        if steps.shape != (len(videos),):
            raise ValueError(
                f"second_per_grid_ts has the shape {list(steps.shape)}, but needs one number for "
                f"each of the {len(videos)} videos."
            )
        merge = config.spatial_merge_size
        return [cell_offsets(grid, merge, step) for grid, step in zip(videos, steps, strict=True)]
