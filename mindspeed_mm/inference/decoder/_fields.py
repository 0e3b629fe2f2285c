"""Read one prompt of a `Request`, with its settings as the engine names them."""

from __future__ import annotations

from typing import Any

import numpy as np

from mindspeed_mm.inference.conversations import Conversation, split_media
from mindspeed_mm.inference.videos import is_encoded

from ._types import Request, values_of

_RENAMED = {
    "max_tokens": "max_new_tokens",
    "min_length": "min_new_tokens",
    "random_seed": "seed",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "return_context_logits": "output_prompt_logits",
    "return_generation_logits": "output_logits",
    "num_draft_tokens": "num_draft_tokens",
    "skip_special_tokens": "skip_special_tokens",
}
# What the engine lacks, with the values that leave it off.
_UNSUPPORTED: dict[str, set[Any]] = {
    "beam_width": {1},
    "length_penalty": {0, 1},
    "decoder_text_input": {"", b""},
    "prompt_embedding_table": set(),
    "prompt_vocab_size": {0},
    "prompt_table_extra_id": {0},
}


class Row:
    """One prompt of a request. A field that has a single row applies to all prompts."""

    def __init__(self, request: Request, index: int) -> None:
        self._request, self.index = request, index

    def _array(self, name: str) -> Any:
        array, batch = getattr(self._request, name), len(self._request.text_input)
        if array is None or np.size(array) == 0:
            return None
        array = np.atleast_1d(array)
        if len(array) not in (1, batch):
            raise ValueError(
                f"{name} has the shape {list(array.shape)}, but text_input has {batch} prompts. "
                "Give it a row per prompt, or one row for all."
            )
        return array[self.index % len(array), ...]

    def values(self, name: str) -> list[Any]:
        return values_of(self._array(name))

    def scalar(self, name: str) -> Any:
        values = self.values(name)
        if len(values) > 1:
            raise ValueError(f"{name} has {len(values)} values per prompt. Make it [batch, 1].")
        return values[0] if values else None

    def prompt(self) -> tuple[str | Conversation, list[Any], list[Any]]:
        """Return the text or the conversation, its images and its videos."""
        value = self.scalar("text_input")
        if isinstance(value, list):
            return split_media(value, self._images(), self._videos(), folder=None)
        return _string("text_input", value), self._images(), self._videos()

    def words(self, name: str) -> list[str]:
        """Return the words of a field. Empty ones are padding."""
        return [_string(name, word) for word in self.values(name) if word]

    def _images(self) -> list[Any]:
        """Return encoded images, or uint8 pixels. A request never names a file."""
        row = self._array("image_input")
        if row is not None and row.dtype == np.uint8 and row.ndim in (3, 4):
            return list(row) if row.ndim == 4 else [row]
        if row is not None and row.dtype.kind not in "OS":
            raise ValueError(
                f"image_input holds {row.dtype} of shape {list(row.shape)} per prompt. Pass the "
                "bytes of image files, [batch, images], or uint8 [batch, height, width, 3]."
            )
        images = values_of(row)
        if any(isinstance(image, str) for image in images):
            raise ValueError("image_input holds text. Pass the bytes of the file, not its name.")
        return [image for image in images if not (isinstance(image, bytes) and not image)]

    def _videos(self) -> list[Any]:
        videos = [x for x in self.values("video_input") if not (isinstance(x, bytes) and not x)]
        if not all(map(is_encoded, videos)):
            raise ValueError(
                "video_input must hold the bytes of video files, [batch, videos], not their names."
            )
        return videos

    def generation_config(self, tokenizer: Any) -> dict[str, Any]:
        for name, off in _UNSUPPORTED.items():
            if not off.issuperset(self.values(name)):
                raise ValueError(f"{name} is not supported. Leave it out of the request.")
        config = {theirs: self.scalar(ours) for ours, theirs in _RENAMED.items()}
        # -1 turns the end token off.
        if ends := self.values("end_id"):
            config["eos_token_id"] = [token for token in ends if token != -1]
        bad = [ids for word in self.words("bad_words") for ids in _spellings(tokenizer, word)]
        return config | {
            "stop_strings": self.words("stop_words") or None,
            "bad_words_ids": bad or None,
            "sequence_bias": self._biases(tokenizer) or None,
            **self._sampling(),
        }

    def _sampling(self) -> dict[str, Any]:
        """In this interface 0 turns top_k or top_p off, and turning both off is greedy."""
        top_k, top_p, temperature = map(self.scalar, ("top_k", "top_p", "temperature"))
        asked = top_k or top_p or (temperature is not None and (top_k, top_p) != (0, 0))
        return {
            "do_sample": bool(asked) and top_k != 1,
            "top_k": top_k or 0,
            "top_p": top_p or 1.0,
            "temperature": 1.0 if temperature is None else temperature,
        }

    def _biases(self, tokenizer: Any) -> list[tuple[list[int], float]]:
        words, weights = self.values("embedding_bias_words"), self.values("embedding_bias_weights")
        if len(words) != len(weights):
            raise ValueError(
                f"embedding_bias_words has {len(words)} words, but embedding_bias_weights has "
                f"{len(weights)} weights. Give one weight per word."
            )
        return [
            ([token], weight)
            for word, weight in zip(words, weights, strict=True)
            for token in _encode(tokenizer, _string("embedding_bias_words", word))
        ]


def _spellings(tokenizer: Any, word: str) -> list[list[int]]:
    """Inside a sentence, a word's first token includes the space before it."""
    return [_encode(tokenizer, text) for text in dict.fromkeys((word, " " + word.lstrip(" ")))]


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def _string(name: str, value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise ValueError(f"{name} must hold strings, but holds {value!r:.80}.")
    try:
        return (value if isinstance(value, bytes) else value.encode()).decode()
    except UnicodeError as error:
        raise ValueError(f"{name} is not valid UTF-8: {error}.") from None
