"""Qwen2.5-VL: the tower's tokens take the place of the prompt's placeholders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from mindspeed_mm.backends.host import keep_host_values
from mindspeed_mm.models.common.image_tokens import place_features
from mindspeed_mm.models.entry import compare_inputs, entry_point
from mindspeed_mm.models.llama import LlamaDecoder, TextGenerator
from mindspeed_mm.models.llama.generator import Prediction
from mindspeed_mm.parallel import ParallelContext

from ._config import Qwen2_5_VLConfig
from ._geometry import cell_offsets, read_grids, row_positions
from ._tower import VisionTower

_IMAGE, _VIDEO = 1, 2  # as in the processor's mm_token_type_ids
_NAMES = {_IMAGE: "image", _VIDEO: "video"}

Media = tuple[Tensor | None, Tensor | None]  # pixel values and their grid_thw


class Qwen2_5_VLForConditionalGeneration(TextGenerator):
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
        self.image_token_id, self.video_token_id = config.image_token_id, config.video_token_id
        self.visual = VisionTower(config.vision_config, parallel=self.parallel)
        self.language_model = LlamaDecoder(config.text_config, parallel=self.parallel)
        tied = config.tie_word_embeddings or config.text_config.tie_word_embeddings
        self.lm_head = self.language_model.build_head(tied)

    @property
    def decoder(self) -> LlamaDecoder:
        return self.language_model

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
        text = (input_ids, inputs_embeds, attention_mask, position_ids, labels)
        tokens = self.checked_tokens(
            *text,
            pixel_values=(pixel_values, "n p"),
            pixel_values_videos=(pixel_values_videos, "m p"),
            image_grid_thw=(image_grid_thw, "i 3"),
            video_grid_thw=(video_grid_thw, "v 3"),
            mm_token_type_ids=(mm_token_type_ids, "b s"),
        )
        media = {
            _IMAGE: (pixel_values, image_grid_thw),
            _VIDEO: (pixel_values_videos, video_grid_thw),
        }
        features = self._encode(media)
        if any(given is not None for pair in media.values() for given in pair):
            kinds = self._token_kinds(input_ids, mm_token_type_ids)
            tokens = tokens if input_ids is None else self.embed_tokens(input_ids)
            for kind, what in _NAMES.items():
                if kind in features:
                    tokens = place_features(tokens, kinds == kind, features[kind], what)
                elif media[kind][1] is not None and inputs_embeds is None:
                    raise ValueError(f"{what}_grid_thw needs its pixel values, or inputs_embeds.")
            if position_ids is None:
                grids = (image_grid_thw, video_grid_thw, second_per_grid_ts)
                position_ids = self._positions(kinds, attention_mask, *grids)
        if not features and self.parallel.dp_size > 1 and self.visual.blocks.gathered_by_fsdp:
            tokens = self.depending_on(tokens, self.visual(*self.visual.blank(tokens.device)))
        wanted = logits_to_keep, num_items_in_batch, return_log_probs
        return self.predict(tokens, attention_mask, position_ids, labels, *wanted)

    def encode_images(
        self, pixel_values: Tensor, image_grid_thw: Tensor, mm_token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Map the processor's tensors for images to their features, [tokens, d], replicated."""
        inputs = {"pixel_values": pixel_values, "image_grid_thw": image_grid_thw}
        compare_inputs(self, inputs, only_when_due=True)
        return self._encode({_IMAGE: (pixel_values, image_grid_thw)})[_IMAGE]

    def prompt_positions(
        self,
        input_ids: Tensor,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
    ) -> Tensor:
        """Return the positions of one prompt, [3, t]. Generation goes on from the largest plus 1.

        It takes the same keywords as `encode_images`.
        """
        kinds = self._token_kinds(input_ids.reshape(1, -1), None)
        return self._positions(kinds, None, image_grid_thw, None, None)[1:, 0]

    def _encode(self, media: Mapping[int, Media]) -> dict[int, Tensor]:
        """Return the features of each kind. The tower runs once, as it may on other replicas."""
        merge = self.config.vision_config.spatial_merge_size
        patches, grids = {}, []
        for kind, (pixels, grid_thw) in media.items():
            if pixels is not None:
                own = read_grids(grid_thw, merge, f"{_NAMES[kind]}_grid_thw")
                self.visual.check(pixels, own)
                patches[kind] = pixels
                grids += own
        if not patches:
            return {}
        parts = list(patches.values())
        features = self.visual(parts[0] if len(parts) == 1 else torch.cat(parts), grids)
        return dict(zip(patches, features.split([len(x) // merge**2 for x in parts]), strict=True))

    def _token_kinds(self, input_ids: Tensor | None, stated: Tensor | None) -> Tensor:
        if input_ids is None:
            if stated is None:
                raise ValueError("With inputs_embeds, images and videos need mm_token_type_ids.")
            return stated
        images, videos = input_ids == self.image_token_id, input_ids == self.video_token_id
        kinds = images * _IMAGE + videos * _VIDEO
        if stated is not None and (stated != kinds).any():
            raise ValueError(
                f"mm_token_type_ids must be {_IMAGE} just where input_ids are "
                f"{self.image_token_id}, and {_VIDEO} where they are {self.video_token_id}. "
                "Pad and cut the two alike, or leave mm_token_type_ids out."
            )
        return kinds

    def _positions(
        self,
        kinds: Tensor,
        attention_mask: Tensor | None,
        image_grid_thw: Tensor | None,
        video_grid_thw: Tensor | None,
        second_per_grid_ts: Tensor | Sequence[float] | None,
    ) -> Tensor:
        """Return [4, b, s], the text's positions first. The others skip padding, which gets 0."""
        if attention_mask is not None and attention_mask.dim() != 2:
            raise ValueError("A 4-D attention_mask does not tell the padding. Pass position_ids.")
        config = self.config.vision_config
        merge = config.spatial_merge_size
        images = read_grids(image_grid_thw, merge, "image_grid_thw")
        videos = read_grids(video_grid_thw, merge, "video_grid_thw")
        seconds = [1] * len(videos) if second_per_grid_ts is None else second_per_grid_ts
        steps = config.tokens_per_second * torch.as_tensor(seconds, device="cpu")
        if steps.shape != (len(videos),):
            raise ValueError(
                f"second_per_grid_ts has the shape {list(steps.shape)}, but needs one number for "
                f"each of the {len(videos)} videos."
            )
        offsets = {
            _IMAGE: (cell_offsets(grid, merge) for grid in images),
            _VIDEO: (cell_offsets(g, merge, step) for g, step in zip(videos, steps, strict=True)),
        }
        real = torch.ones_like(kinds) if attention_mask is None else attention_mask
        positions = torch.zeros(4, *kinds.shape, dtype=torch.long, device="cpu")
        positions[0] = torch.arange(kinds.shape[1], device="cpu")  # a row is one document
        for row, (kind, kept) in enumerate(zip(kinds.cpu(), real.cpu().bool(), strict=True)):
            positions[1:, row, kept] = row_positions(kind[kept].tolist(), offsets)
        on_device = positions.to(kinds.device)
        keep_host_values(on_device, positions)
        return on_device
