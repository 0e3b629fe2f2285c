"""Turn what a caller asks for into a checked request. Nothing here communicates."""

from __future__ import annotations

import copy
import hashlib
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from . import _checks
from ._config import Limits
from ._requests import Images
from ._settings import Settings, given_fields, read_settings, unknown_names
from .conversations import Conversation, as_plain_text, split_images, user_message, with_images
from .images import read_image

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class PromptReader:
    """Tokenises and checks prompts, and completes their settings from `defaults`."""

    def __init__(
        self,
        processor: Any,
        limits: Limits,
        *,
        vocab_size: int,
        image_token_id: int | None,
        defaults: Mapping[str, Any],
        video_token_id: int | None = None,
    ) -> None:
        # Calling a tokenizer resets its padding and truncation, so the caller's is left alone.
        self._processor = copy.deepcopy(processor)
        self.tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._limits, self._vocab_size, self._image_token_id = limits, vocab_size, image_token_id
        self._video_token_id = video_token_id
        eos = defaults.get("eos_token_id", [])
        ends = {self.tokenizer.eos_token_id, *([eos] if isinstance(eos, int) else eos)}
        ends = {token for token in ends if token is not None and token < vocab_size}
        self._defaults = {**defaults, "eos_token_id": sorted(ends)}
        self._warned: set[str] = set()

    def settings(self, generation_config: Any, prompt_length: int) -> Settings:
        given = given_fields(generation_config)
        defaults = dict(self._defaults)
        for name in ("max", "min"):
            if f"{name}_length" in given:
                defaults.pop(f"{name}_new_tokens", None)
        room = min(self._limits.max_output_len, self._limits.max_seq_len - prompt_length)
        sizes = {"prompt_length": prompt_length, "room": room, "vocab_size": self._vocab_size}
        try:
            settings = read_settings(defaults | given, **sizes)
        except ValueError as error:
            name = str(error).removeprefix("The setting ").partition("=")[0]
            if name in given or name not in defaults:
                raise
            raise ValueError(
                f"{error} {name} comes from the model's generation config: change it there, or "
                "override it in the generation_config of add_request."
            ) from None
        for name in unknown_names(defaults | given):  # any value but False was refused
            if name not in self._warned:
                self._warned.add(name)
                warnings.warn(
                    f"The setting {name}=False has no effect, since neither the engine nor "
                    "transformers' GenerationConfig knows that name. Leave it out.",
                    stacklevel=3,
                )
        return settings

    def read(
        self, text: str | Conversation | None, token_ids: Any, images: Any, chat: bool
    ) -> tuple[tuple[int, ...], Images | None]:
        if (text is None) == (token_ids is None):
            raise ValueError("A prompt is either a text or token ids. Give one of the two.")
        if not isinstance(images, list | tuple):
            images = [] if images is None else [images]
        inputs: dict[str, Any] = {}
        if isinstance(text, list | tuple):
            messages, images = split_images(text, images, folder=Path())
            token_ids, inputs = self._encode_chat(messages, images)
        elif isinstance(text, str):
            self._check_text(text, len(images))
            if chat:
                token_ids, inputs = self._encode_chat([user_message(text, len(images))], images)
            else:
                token_ids, inputs = self._encode(text, images)
        elif text is not None:
            raise ValueError(
                f"The prompt must be a string or a list of messages, not a {type(text).__name__}."
            )
        elif images or chat:
            raise ValueError("Images and the chat template need the prompt as text, not as ids.")
        ids = _checks.listed("The prompt", token_ids)
        self._check_length(len(ids), bool(images))
        checked = _checks.token_ids("The prompt", ids, self._vocab_size)
        if self._video_token_id in checked:
            raise ValueError(
                f"The prompt has the video token {self._video_token_id}, but generation takes no "
                "videos. Pass the frames as images, or leave the token out."
            )
        token_indices = tuple(i for i, token in enumerate(checked) if token == self._image_token_id)
        if bool(token_indices) != bool(images):
            raise ValueError(
                f"The prompt has {len(token_indices)} image tokens and {len(images)} images. "
                "Pass the images that it refers to, with the model's own processor."
            )
        return checked, Images(inputs, token_indices, _digest_of(inputs)) if images else None

    def _check_text(self, text: str, images: int) -> None:
        if not text and not images:
            raise ValueError("The prompt is empty. Give it at least one character.")
        limit = self._limits.max_input_len
        # Tokenising a text that cannot fit would take long.
        if images >= limit or (len(text) > limit and len(text) > limit * self._longest_token):
            raise ValueError(
                f"The prompt is too long: {len(text)} characters and {images} images cannot be "
                f"fewer than max_input_len={limit} tokens. Shorten it."
            )
        try:
            text.encode()
        except UnicodeError as error:
            raise ValueError(f"The prompt is not valid Unicode: {error}.") from None

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _check_length(self, length: int, has_images: bool) -> None:
        if length == 0:
            raise ValueError("The prompt is empty. Give it at least one token.")
        if length >= self._limits.max_input_len:
            raise ValueError(
                f"The prompt is too long: it has {length} tokens"
                f"{', images included' if has_images else ''}, and must have fewer than "
                f"max_input_len={self._limits.max_input_len}. Shorten it, or raise that limit."
            )

    def _encode(self, text: str, images: Sequence[Any]) -> tuple[list[int], dict[str, Any]]:
        # A prompt that its caller has templated has the special tokens already.
        bos = getattr(self.tokenizer, "bos_token", None)
        options = {"add_special_tokens": not (bos and text.lstrip().startswith(bos))}
        if not images:
            return self.tokenizer(text, **options, verbose=False).input_ids, {}
        self._require_vision()
        pictures = self._pictures(text, images)
        return _split(
            self._processor(text=[text], images=[pictures], **options, return_tensors="pt")
        )

    def _encode_chat(
        self, messages: list[dict[str, Any]], images: Sequence[Any]
    ) -> tuple[list[int], dict[str, Any]]:
        if images:
            self._require_vision()
        if not getattr(self._processor, "chat_template", None):
            raise ValueError("This model has no chat template. Pass the prompt as plain text.")
        if len(messages) >= self._limits.max_input_len:  # the template would take long
            raise ValueError(
                f"The prompt is too long: {len(messages)} messages cannot be fewer than "
                f"max_input_len={self._limits.max_input_len} tokens. Shorten it."
            )
        has_parts = self._processor is not self.tokenizer
        shown = messages if has_parts else as_plain_text(messages)
        text = self._apply_template(shown, tokenize=False)
        self._check_text(text, len(images))
        if not has_parts:
            options = {"return_dict": True, "tokenizer_kwargs": {"verbose": False}}
            return self._apply_template(shown, tokenize=True, **options)["input_ids"], {}
        filled = with_images(messages, self._pictures(text, images) if images else [])
        return _split(
            self._apply_template(filled, tokenize=True, return_dict=True, return_tensors="pt")
        )

    def _apply_template(self, messages: list[dict[str, Any]], **options: Any) -> Any:
        # As in transformers' pipelines, an answer that the caller has begun is continued.
        begun = messages[-1]["role"] == "assistant"
        try:
            return self._processor.apply_chat_template(
                messages, add_generation_prompt=not begun, continue_final_message=begun, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(
                f"The model's chat template or processor refuses the conversation: {error}"
            ) from error

    def _require_vision(self) -> None:
        if self._image_token_id is None:
            raise ValueError("The request has an image, but this model reads text only.")
        if self._processor is self.tokenizer:
            raise ValueError("Images need the model's processor. Pass it in the tokenizer's place.")

    def _pictures(self, text: str, images: Sequence[Any]) -> list[Any]:
        placeholder = self.tokenizer.convert_ids_to_tokens(self._image_token_id)
        if text.count(placeholder) != len(images):
            raise ValueError(
                f"The request has {len(images)} images, but its prompt has {placeholder} "
                f"{text.count(placeholder)} times. Write it once per image, or leave it out and "
                "use the chat template."
            )
        return [read_image(image, index) for index, image in enumerate(images)]


def _split(encoded: Mapping[str, Any]) -> tuple[list[int], dict[str, Any]]:
    """Return a processor's ids for one prompt, and what it made of the images."""
    inputs = {name: value for name, value in encoded.items() if name not in _TEXT_INPUTS}
    return encoded["input_ids"][0].tolist(), inputs


def _digest_of(inputs: Mapping[str, torch.Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(inputs.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()
