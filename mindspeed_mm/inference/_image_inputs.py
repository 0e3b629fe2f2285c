"""Turn the images or videos of a step's sequences into inputs of the decoder."""

from __future__ import annotations

import inspect
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mindspeed_mm.backends.transfer import to_device

from ._sequence import SequenceInput, SequenceState

_VIDEO_INPUTS = ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts")


def takes_videos(model: Any) -> bool:
    """Say whether a model has all that generation from videos needs."""
    if getattr(model, "video_token_id", None) is None or not hasattr(model, "encode_videos"):
        return False
    if hasattr(model, "prompt_positions"):
        try:  # a subclass may have overridden it for images alone
            inspect.signature(model.prompt_positions).bind_partial(pixel_values_videos=None)
        except TypeError:
            return False
    return True


class ImageInputs:
    """Puts visual features where their tokens are, and gives M-RoPE its three positions."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._features: WeakKeyDictionary[SequenceState, Tensor] = WeakKeyDictionary()
        self._positions: WeakKeyDictionary[SequenceState, Tensor] = WeakKeyDictionary()

    def write_features(self, feeds: Sequence[SequenceInput], embeds: Tensor) -> dict[str, Tensor]:
        """Write into `embeds`, [t, d]. Return the keywords of `decode` that DeepStack needs."""
        start = 0
        keywords: dict[str, Tensor] = {}
        for feed in feeds:
            if (found := self._features_in(feed, embeds, start)) is not None:
                rows, features = found
                if features.dim() == 3:
                    features, deep = features[:, 0], features[:, 1:].transpose(0, 1)
                    if not keywords:
                        keywords["additions"] = embeds.new_zeros(len(deep), *embeds.shape)
                    keywords["additions"].index_copy_(1, rows, deep)
                embeds.index_copy_(0, rows, features)
            start += len(feed.tokens)
        return keywords

    def positions(self, feeds: Sequence[SequenceInput], indices: Tensor) -> Tensor:
        """Turn indices within sequences into positions, [t] or [3, t], on the host."""
        if not hasattr(self._model, "prompt_positions"):
            return indices
        pieces = zip(feeds, indices.split([len(feed.tokens) for feed in feeds]), strict=True)
        return torch.cat([self._by_axis(feed, own) for feed, own in pieces], 1)

    def _features_in(
        self, feed: SequenceInput, embeds: Tensor, first_row: int
    ) -> tuple[Tensor, Tensor] | None:
        """Return the rows of `embeds` that are visual tokens of `feed`, and their features."""
        sequence, end = feed.sequence, feed.start + len(feed.tokens)
        token_indices = sequence.images.token_indices if sequence.images else ()
        first, stop = bisect_left(token_indices, feed.start), bisect_left(token_indices, end)
        if first == stop:
            return None
        if sequence not in self._features:
            self._features[sequence] = self._encode(sequence, embeds)
        rows = torch.tensor(token_indices[first:stop], device="cpu") + (first_row - feed.start)
        features = self._features[sequence][first:stop].to(embeds.dtype)
        if stop == len(token_indices):
            del self._features[sequence]
        return to_device([rows], embeds.device)[0], features

    def _by_axis(self, feed: SequenceInput, positions: Tensor) -> Tensor:
        sequence = feed.sequence
        if sequence.images is None:
            return positions.expand(3, -1)
        if sequence not in self._positions:
            # The text after the last visual token counts on from the first position behind it.
            ids = torch.tensor([*sequence.tokens[: sequence.images.token_indices[-1] + 1], 0])
            known = self._model.prompt_positions(ids, **sequence.images.inputs)
            self._positions[sequence] = known.to(positions.device)
        known = self._positions[sequence]
        inside = positions.clamp(max=known.shape[1] - 1)
        return known[:, inside] + (positions - inside)

    def _encode(self, sequence: SequenceState, like: Tensor) -> Tensor:
        """Return the features of all visual tokens, in the order of the prompt."""
        assert sequence.images is not None
        images = {
            name: tensor.to(like if tensor.is_floating_point() else like.device)
            for name, tensor in sequence.images.inputs.items()
        }
        videos = {name: images.pop(name) for name in _VIDEO_INPUTS if name in images}
        if not videos:
            return self._model.encode_images(**images)
        if not images:
            return self._model.encode_videos(**videos)
        features = torch.cat(
            [self._model.encode_images(**images), self._model.encode_videos(**videos)]
        )
        tokens = [sequence.tokens[index] for index in sequence.images.token_indices]
        is_video = torch.tensor(tokens, device="cpu") == self._model.video_token_id
        rows = is_video.argsort(stable=True).argsort()
        return features[to_device([rows], features.device)[0]]
