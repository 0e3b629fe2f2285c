"""Idefics3: each tile of an image becomes a few tokens, which take the place of placeholders."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mindspeed_mm.backends.tracing import has_values
from mindspeed_mm.models import entry_point, hidden_keys
from mindspeed_mm.models.common.image_tokens import pixel_shuffle, place_features
from mindspeed_mm.models.common.patches import patchify
from mindspeed_mm.models.llama import LlamaDecoder, TextGenerator
from mindspeed_mm.models.llama.generator import Prediction
from mindspeed_mm.models.siglip import SiglipVisionModel
from mindspeed_mm.parallel import ParallelContext

from ._config import Idefics3Config


class _VisionTower(SiglipVisionModel):
    """SigLIP for padded tiles: the learned positions are stretched over a tile's real part."""

    def forward(self, tiles: Tensor, is_real: Tensor) -> Tensor:  # type: ignore[override]
        """Encode [n, channels, height, width], given its real patches as [n, rows, columns]."""
        side = self.positioning.rows
        rows, columns = _stretched(is_real[:, :, 0], side), _stretched(is_real[:, 0, :], side)
        positions = (rows[:, :, None] * side + columns[:, None, :]) * is_real
        x = self.patch_embedding(tiles) + self.position_embedding(positions.flatten(1))
        return self._encode(x, hidden_keys(is_real.flatten(1)))


def _stretched(is_real: Tensor, side: int) -> Tensor:
    """Spread the real patches of one axis, [n, patches], over `side` learned positions."""
    # Not in integers: the weights were trained with the borders as float32 rounds them.
    floats: dict[str, Any] = {"dtype": torch.float32, "device": is_real.device}
    step = is_real.sum(1, keepdim=True).float().reciprocal()
    fractions = torch.arange(is_real.shape[1], **floats) * step
    borders = torch.arange(1 / side, 1, 1 / side, **floats)[: side - 1]
    return (fractions[..., None] >= borders).sum(-1)


class Idefics3ForConditionalGeneration(TextGenerator):
    """A language model that reads images."""

    config: Idefics3Config
    file_names: ClassVar = {
        "vision_model": "model.vision_model",
        "connector": "model.connector.modality_projection.proj",
        "text_model": "model.text_model",
    }

    def __init__(self, config: Idefics3Config, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(config, parallel)
        self.image_token_id = config.image_token_id
        self.vision_model = _VisionTower(config.vision_config, parallel=self.parallel)
        self.connector = nn.Linear(
            config.vision_config.hidden_size * config.scale_factor**2,
            config.text_config.hidden_size,
            bias=False,
            dtype=self.parallel.params_dtype,
        )
        self.text_model = LlamaDecoder(config.text_config, parallel=self.parallel)
        self.lm_head = self.text_model.build_head(tied=config.tie_word_embeddings)

    @property
    def decoder(self) -> LlamaDecoder:
        return self.text_model

    @entry_point
    def encode_images(
        self, pixel_values: Tensor, pixel_attention_mask: Tensor | None = None
    ) -> Tensor:
        """Return the features of all image tokens, [tokens, d], in the order of the prompts.

        Args:
            pixel_values: [b, tiles, channels, height, width]. A tile of zeros is padding.
            pixel_attention_mask: [b, tiles, height, width], 0 where a pixel is padding.
        """
        channels = self.config.vision_config.num_channels
        self.check_inputs(
            pixel_values=(pixel_values, f"b tiles {channels} height width"),
            pixel_attention_mask=(pixel_attention_mask, "b tiles height width"),
        )
        tiles = pixel_values.flatten(0, 1).to(self.dtype)
        grid = self.vision_model.positioning.grid_of(*tiles.shape[2:])
        is_real = self._real_patches(tiles, pixel_attention_mask).unflatten(1, grid)
        count = len(tiles)
        if has_values(tiles):
            used = tiles.flatten(1).any(1).nonzero()[:, 0].tolist()
            # With no image at all the tower still runs, as sharded data parallelism waits for it.
            tiles, is_real, count = tiles[used or [0]], is_real[used or [0]], len(used)
        x = pixel_shuffle(self.vision_model(tiles, is_real), self.config.scale_factor, grid)
        return self.connector(x)[:count].flatten(0, 1)

    def _real_patches(self, tiles: Tensor, pixel_mask: Tensor | None) -> Tensor:
        if pixel_mask is None:
            pixel_mask = torch.ones_like(tiles[None, :, 0], dtype=torch.bool)
        patch_size = self.vision_model.patch_embedding.patch_size
        return patchify(pixel_mask.flatten(0, 1)[:, None].bool(), patch_size, crop=True).any(-1)

    @entry_point
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: float | Tensor | None = None,
        return_log_probs: bool = False,
    ) -> Prediction:
        """Return the `loss` if there are `labels`, else the `logits`, [b, s, vocabulary].

        It takes the processor's tensors, replicated on the ranks of a replica.

        Args:
            input_ids: [b, s].
            attention_mask: [b, s] with 0 on padding, or a 4-D mask that hides further keys.
            position_ids: [b, s]. Where they restart, a new packed document begins.
            inputs_embeds: [b, s, d], instead of `input_ids`.
            labels: [b, s], not shifted. -100 does not count.
            pixel_values: [b, tiles, channels, height, width]. A tile of zeros is padding.
            pixel_attention_mask: [b, tiles, height, width], 0 where a pixel is padding.
            logits_to_keep: how many last tokens get logits, or their indices. 0 means all.
            num_items_in_batch: what the summed loss is divided by, instead of the number of labels.
            return_log_probs: whether to return those of the labels, as `token_log_probs` does.
        """
        text = (input_ids, inputs_embeds, attention_mask, position_ids, labels)
        tokens = self.checked_tokens(
            *text,
            pixel_values=(pixel_values, "prompts tiles channels height width"),
            pixel_attention_mask=(pixel_attention_mask, "prompts tiles height width"),
        )
        if pixel_values is not None:
            features = self.encode_images(pixel_values, pixel_attention_mask)
            tokens = place_features(*self._embeddings_and_slots(tokens), features)
        elif pixel_attention_mask is not None:
            raise ValueError("pixel_attention_mask was given without pixel_values. Pass both.")
        elif self.parallel.dp_size > 1 and self.vision_model.layers.gathered_by_fsdp:
            tokens = self.depending_on(tokens, self.encode_images(self._blank_tile(tokens.device)))
        wanted = logits_to_keep, num_items_in_batch, return_log_probs
        return self.predict(tokens, attention_mask, position_ids, labels, *wanted)

    def _blank_tile(self, device: torch.device) -> Tensor:
        config = self.config.vision_config
        side = config.patch_size * self.config.scale_factor
        return torch.zeros(1, 1, config.num_channels, side, side, device=device)

    def _embeddings_and_slots(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        if tokens.dim() == 2:
            return self.embed_tokens(tokens), tokens == self.image_token_id
        placeholder = self.embed_tokens(torch.tensor([self.image_token_id], device=tokens.device))
        return tokens, (tokens == placeholder).all(-1)


class SmolVLMForConditionalGeneration(Idefics3ForConditionalGeneration):
    """The same model, under the name that SmolVLM2 gives it."""
