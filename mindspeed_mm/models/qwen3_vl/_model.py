"""Qwen3-VL: the tower feeds the prompt's placeholders, at the input as well as further in."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from mindspeed_mm.models.common.patch_grids import Grid, cell_offsets
from mindspeed_mm.models.entry import entry_point
from mindspeed_mm.models.llama import LlamaDecoder
from mindspeed_mm.models.llama.generator import Prediction
from mindspeed_mm.models.llama.grid_generator import GridGenerator, Seconds
from mindspeed_mm.parallel import ParallelContext

from ._tower import VisionTower
from .config import Qwen3VLConfig, Qwen3VLMoeConfig


class Qwen3VLForConditionalGeneration(GridGenerator):
    """Qwen3-VL with dense feed-forward layers, for images and videos."""

    config: Qwen3VLConfig
    file_names: ClassVar = {"visual": "model.visual", "language_model": "model.language_model"}
    _decoder_class: ClassVar[type[LlamaDecoder]] = LlamaDecoder

    def __init__(self, config: Qwen3VLConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(config, parallel)
        self.visual = VisionTower(config.vision_config, parallel=self.parallel)
        self.language_model = self._decoder_class(config.text_config, parallel=self.parallel)
        self.lm_head = self.language_model.build_head(config.tie_word_embeddings)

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
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: float | Tensor | None = None,
        return_log_probs: bool = False,
        output_router_logits: bool | None = None,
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
            logits_to_keep: how many last tokens get logits, or their indices. 0 means all.
            num_items_in_batch: what the summed loss is divided by, instead of the number of labels.
            return_log_probs: whether to return those of the labels, as `token_log_probs` does.
            output_router_logits: for a model with experts, whether to return the router's loss as
                `aux_loss`, and to add it to `loss`. None takes the config's setting.
        """
        return self._predict_with_media(
            (input_ids, inputs_embeds, attention_mask, position_ids, labels),
            (pixel_values, image_grid_thw),
            (pixel_values_videos, video_grid_thw),
            mm_token_type_ids,
            None,
            (logits_to_keep, num_items_in_batch, return_log_probs),
            output_router_logits,
        )

    def _video_offsets(self, videos: list[Grid], seconds: Seconds) -> list[Tensor]:
        """Each frame is placed like an image, since the text before it tells its time."""
        merge, offsets = self.config.vision_config.spatial_merge_size, []
        for frames, rows, columns in videos:
            offsets += [cell_offsets((1, rows, columns), merge)] * frames
        return offsets


class _MoeDecoder(LlamaDecoder):
    """The released files hold all experts of a layer in two tensors, which are transposed."""

    file_names: ClassVar = LlamaDecoder.file_names | {
        name: (f"{name}.mT", name) for name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    }


class Qwen3VLMoeForConditionalGeneration(Qwen3VLForConditionalGeneration):
    """Qwen3-VL with mixtures of experts, in all layers of its decoder or in some."""

    config: Qwen3VLMoeConfig
    _decoder_class = _MoeDecoder
