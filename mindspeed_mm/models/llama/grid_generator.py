"""The base of models whose tower's tokens replace placeholders, at M-RoPE positions. Internal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.host import keep_host_values
from mindspeed_mm.models.common.image_tokens import place_features
from mindspeed_mm.models.common.patch_grids import (
    Grid,
    cell_offsets,
    check_patches,
    read_grids,
    row_positions,
)
from mindspeed_mm.models.entry import compare_inputs
from mindspeed_mm.parallel import ParallelContext

from ._decoder import LlamaDecoder
from .generator import Prediction, TextGenerator
from .grid_config import GridModelConfig

_IMAGE, _VIDEO = 1, 2  # as in the processor's mm_token_type_ids
_NAMES = {_IMAGE: "image", _VIDEO: "video"}

Media = tuple[Tensor | None, Tensor | None]  # pixel values and their grid_thw
Seconds = Tensor | Sequence[float] | None  # second_per_grid_ts


class GridGenerator(TextGenerator):
    """A `TextGenerator` that reads images and videos as Qwen's processors prepare them.

    A subclass builds `visual`, `language_model` and `lm_head`. The tower `visual` has `blocks`,
    and maps patches and their grids to replicated features, [tokens, d]. For DeepStack it returns
    a tuple, in which those are followed by this rank's slice of the features for each of the
    decoder's first layers, [tokens/(cp tp), d].
    """

    config: GridModelConfig
    visual: Any
    language_model: LlamaDecoder

    def __init__(self, config: GridModelConfig, parallel: ParallelContext | None) -> None:
        super().__init__(config, parallel)
        self.image_token_id, self.video_token_id = config.image_token_id, config.video_token_id

    @property
    def decoder(self) -> LlamaDecoder:
        return self.language_model

    def encode_images(
        self, pixel_values: Tensor, image_grid_thw: Tensor, mm_token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Map the processor's tensors for images to their features, [tokens, d], replicated.

        With DeepStack they are [tokens, 1 + k, d]: the embeddings, then the `additions` of
        `decode`.
        """
        inputs = {"pixel_values": pixel_values, "image_grid_thw": image_grid_thw}
        compare_inputs(self, inputs, only_when_due=True)
        return self._features({_IMAGE: (pixel_values, image_grid_thw)})

    def encode_videos(
        self,
        pixel_values_videos: Tensor,
        video_grid_thw: Tensor,
        second_per_grid_ts: Seconds = None,
    ) -> Tensor:
        """Do `encode_images` for videos. Their features do not depend on `second_per_grid_ts`."""
        inputs = {"pixel_values_videos": pixel_values_videos, "video_grid_thw": video_grid_thw}
        compare_inputs(self, inputs, only_when_due=True)
        return self._features({_VIDEO: (pixel_values_videos, video_grid_thw)})

    def prompt_positions(
        self,
        input_ids: Tensor,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        *,
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        second_per_grid_ts: Seconds = None,
    ) -> Tensor:
        """Return the positions of one prompt, [3, t]. Generation goes on from the largest plus 1.

        It takes the keywords of `encode_images` and of `encode_videos`.
        """
        kinds = self._token_kinds(input_ids.reshape(1, -1), None)
        grids = image_grid_thw, video_grid_thw
        return self._positions(kinds, None, *grids, second_per_grid_ts)[1:, 0]

    def _video_offsets(self, videos: list[Grid], seconds: Seconds) -> list[Tensor]:
        """Return the `cell_offsets` of each run of video tokens that these videos make."""
        raise NotImplementedError

    def _features(self, media: Mapping[int, Media]) -> Tensor:
        _, (features, *deep) = self._encode(media)
        if not deep:
            return features
        return torch.stack([features, *(self._gathered(x, len(features)) for x in deep)], 1)

    def _predict_with_media(
        self,
        text: tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None],
        images: Media,
        videos: Media,
        mm_token_type_ids: Tensor | None,
        seconds: Seconds,
        wanted: tuple[int | Tensor, float | Tensor | None, bool],
        output_router_logits: bool | None = None,
    ) -> Prediction:
        """Do all of `forward`. `text` is for `checked_tokens`, `wanted` the end of `predict`."""
        input_ids, inputs_embeds, attention_mask, position_ids, labels = text
        tokens = self.checked_tokens(
            *text,
            pixel_values=(images[0], "n p"),
            pixel_values_videos=(videos[0], "m p"),
            image_grid_thw=(images[1], "i 3"),
            video_grid_thw=(videos[1], "v 3"),
            mm_token_type_ids=(mm_token_type_ids, "b s"),
        )
        media = {_IMAGE: images, _VIDEO: videos}
        counts, encoded = self._encode(media)
        additions: Iterator[Tensor] | None = None
        if any(given is not None for given in (*images, *videos)):
            kinds = self._token_kinds(input_ids, mm_token_type_ids)
            tokens = tokens if input_ids is None else self.embed_tokens(input_ids)
            if counts:
                tokens = _placed(tokens, kinds, counts, encoded.pop(0))
            for kind, what in _NAMES.items():
                if kind not in counts and media[kind][1] is not None and inputs_embeds is None:
                    raise ValueError(f"{what}_grid_thw needs its pixel values, or inputs_embeds.")
            if position_ids is None:
                grids = images[1], videos[1]
                position_ids = self._positions(kinds, attention_mask, *grids, seconds)
            if encoded:
                # Lazily, so that a rank holds one layer's replicated features at a time.
                full = (self._gathered(x, sum(counts.values())) for x in encoded)
                additions = (_placed(_zeros_like(tokens), kinds, counts, x) for x in full)
        if not counts and self.parallel.dp_size > 1 and self.visual.blocks.gathered_by_fsdp:
            features, *deep = self._run_tower(*self._blank(tokens.device))
            tokens = self.depending_on(tokens, features)
            if deep:  # each joins at its own layer, or backward could reach other layers here
                additions = (self.depending_on(_zeros_like(tokens), x) for x in deep)
        return self.predict(
            tokens,
            attention_mask,
            position_ids,
            labels,
            *wanted,
            additions=additions,
            output_router_logits=output_router_logits,
        )

    def _encode(self, media: Mapping[int, Media]) -> tuple[dict[int, int], list[Tensor]]:
        """Return the number of tokens of each kind, and the tower's outputs for all of them.

        The tower runs once, as it may on other replicas.
        """
        merge = self.config.vision_config.spatial_merge_size
        counts, parts, grids = {}, [], []
        for kind, (pixels, grid_thw) in media.items():
            if pixels is not None:
                own = read_grids(grid_thw, merge, f"{_NAMES[kind]}_grid_thw")
                check_patches(pixels, own)
                counts[kind] = len(pixels) // merge**2
                parts.append(pixels)
                grids += own
        if not parts:
            return {}, []
        return counts, self._run_tower(parts[0] if len(parts) == 1 else torch.cat(parts), grids)

    def _run_tower(self, patches: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
        result = self.visual(patches, grids)
        return [result] if isinstance(result, Tensor) else list(result)

    def _blank(self, device: torch.device) -> tuple[Tensor, list[Grid]]:
        """Return the tower's smallest input, which makes one token."""
        tower = self.config.vision_config
        merge = tower.spatial_merge_size
        return torch.zeros(merge**2, tower.values_per_patch, device=device), [(1, merge, merge)]

    def _gathered(self, features: Tensor, count: int) -> Tensor:
        return self.parallel.gather_sequence(features, 0, partition=self.parallel.partition(count))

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
        seconds: Seconds,
    ) -> Tensor:
        """Return [4, b, s], the text's positions first. The others skip padding, which gets 0."""
        if attention_mask is not None and attention_mask.dim() != 2:
            raise ValueError("A 4-D attention_mask does not tell the padding. Pass position_ids.")
        merge = self.config.vision_config.spatial_merge_size
        images = read_grids(image_grid_thw, merge, "image_grid_thw")
        videos = read_grids(video_grid_thw, merge, "video_grid_thw")
        offsets = {
            _IMAGE: (cell_offsets(grid, merge) for grid in images),
            _VIDEO: iter(self._video_offsets(videos, seconds)),
        }
        real = torch.ones_like(kinds) if attention_mask is None else attention_mask
        positions = torch.zeros(4, *kinds.shape, dtype=torch.long, device="cpu")
        positions[0] = torch.arange(kinds.shape[1], device="cpu")  # a row is one document
        for row, (kind, kept) in enumerate(zip(kinds.cpu(), real.cpu().bool(), strict=True)):
            positions[1:, row, kept] = row_positions(kind[kept].tolist(), offsets)
        on_device = positions.to(kinds.device)
        keep_host_values(on_device, positions)
        return on_device


def _placed(x: Tensor, kinds: Tensor, counts: Mapping[int, int], features: Tensor) -> Tensor:
    """Write the features of each kind over its tokens in `x`, [b, s, d]."""
    for kind, own in zip(counts, features.split(list(counts.values())), strict=True):
        x = place_features(x, kinds == kind, own, _NAMES[kind])
    return x


def _zeros_like(x: Tensor) -> Tensor:
    return x.new_zeros(()).expand_as(x)
