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
from ._recurrent import NO_DRAFTS
from ._requests import Images
from ._settings import DRAFT_FIELDS, Settings, given_fields, read_settings, unknown_names
from .conversations import Conversation, as_plain_text, split_media, user_message, with_media
from .images import read_image
from .videos import Clip, as_videos, read_video

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_NOT_FOR_THE_MODEL = (*_TEXT_INPUTS, "video_metadata")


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
        takes_videos: bool = False,
        takes_drafts: bool = True,
    ) -> None:
        # Calling a tokenizer resets its padding and truncation, so the caller's is left alone.
        self._processor = copy.deepcopy(processor)
        self.tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._limits, self._vocab_size, self._image_token_id = limits, vocab_size, image_token_id
        self._video_token_id, self._takes_videos = video_token_id, takes_videos
        self._takes_drafts = takes_drafts
        if not takes_drafts:  # only a request's own wish for drafts is refused
            defaults = {name: x for name, x in defaults.items() if name not in DRAFT_FIELDS}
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
        self.check_drafts(settings)
        return settings

    def check_drafts(self, settings: Settings) -> None:
        if settings.num_draft_tokens and not self._takes_drafts:
            raise ValueError(
                f"The request asks for {settings.num_draft_tokens} draft tokens, but the model "
                f"{NO_DRAFTS}. Leave out {', '.join(DRAFT_FIELDS[:-1])} and {DRAFT_FIELDS[-1]}."
            )

    def read(
        self, text: str | Conversation | None, token_ids: Any, images: Any, videos: Any, chat: bool
    ) -> tuple[tuple[int, ...], Images | None]:
        if (text is None) == (token_ids is None):
            raise ValueError("A prompt is either a text or token ids. Give one of the two.")
        if not isinstance(images, list | tuple):
            images = [] if images is None else [images]
        videos = as_videos(videos)
        inputs: dict[str, Any] = {}
        if isinstance(text, list | tuple):
            messages, images, videos = split_media(text, images, videos, folder=Path())
            token_ids, inputs = self._encode_chat(messages, images, videos)
        elif isinstance(text, str):
            self._check_text(text, len(images) + len(videos))
            if chat:
                message = user_message(text, len(images), len(videos))
                token_ids, inputs = self._encode_chat([message], images, videos)
            else:
                token_ids, inputs = self._encode(text, images, videos)
        elif text is not None:
            raise ValueError(
                f"The prompt must be a string or a list of messages, not a {type(text).__name__}."
            )
        elif images or videos or chat:
            raise ValueError(
                "Images, videos and the chat template need the prompt as text, not as ids."
            )
        ids = _checks.listed("The prompt", token_ids)
        self._check_length(len(ids), bool(images), bool(videos))
        checked = _checks.token_ids("The prompt", ids, self._vocab_size)
        kinds = ("image", self._image_token_id, images), ("video", self._video_token_id, videos)
        for kind, token, given in kinds:
            if (token in checked) != bool(given):
                raise ValueError(
                    f"The prompt has {checked.count(token)} {kind} tokens and {len(given)} "
                    f"{kind}s. Pass the {kind}s that it refers to, with the model's own processor."
                )
        if not (images or videos):
            return checked, None
        placeholders = self._image_token_id, self._video_token_id
        token_indices = tuple(i for i, token in enumerate(checked) if token in placeholders)
        return checked, Images(inputs, token_indices, _digest_of(inputs))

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

    def _check_length(self, length: int, has_images: bool, has_videos: bool) -> None:
        if length == 0:
            raise ValueError("The prompt is empty. Give it at least one token.")
        if length >= self._limits.max_input_len:
            included = " and ".join(["images"] * has_images + ["videos"] * has_videos)
            raise ValueError(
                f"The prompt is too long: it has {length} tokens"
                f"{f', {included} included' if included else ''}, and must have fewer than "
                f"max_input_len={self._limits.max_input_len}. Shorten it, "
                f"{'give fewer or smaller frames, ' * has_videos}or raise that limit."
            )

    def _encode(
        self, text: str, images: Sequence[Any], videos: Sequence[Any]
    ) -> tuple[list[int], dict[str, Any]]:
        # A prompt that its caller has templated has the special tokens already.
        bos = getattr(self.tokenizer, "bos_token", None)
        options: dict[str, Any] = {
            "add_special_tokens": not (bos and text.lstrip().startswith(bos))
        }
        if not (images or videos):
            return self.tokenizer(text, **options, verbose=False).input_ids, {}
        self._require_vision(images, videos)
        pictures, clips = self._read_media(text, images, videos)
        if pictures:
            options["images"] = [pictures]
        if clips:
            options |= {"videos": [[clip.frames for clip in clips]], **_video_options(clips)}
        return _split(self._processor(text=[text], **options, return_tensors="pt"))

    def _encode_chat(
        self, messages: list[dict[str, Any]], images: Sequence[Any], videos: Sequence[Any]
    ) -> tuple[list[int], dict[str, Any]]:
        self._require_vision(images, videos)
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
        self._check_text(text, len(images) + len(videos))
        if not has_parts:
            options = {"return_dict": True, "tokenizer_kwargs": {"verbose": False}}
            return self._apply_template(shown, tokenize=True, **options)["input_ids"], {}
        pictures, clips = self._read_media(text, images, videos)
        filled = with_media(messages, pictures, [clip.frames for clip in clips])
        options = {"return_dict": True, "return_tensors": "pt"}
        if clips:
            options["processor_kwargs"] = _video_options(clips)
        return _split(self._apply_template(filled, tokenize=True, **options))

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

    def _require_vision(self, images: Sequence[Any], videos: Sequence[Any]) -> None:
        if images and self._image_token_id is None:
            raise ValueError("The request has an image, but this model reads text only.")
        if videos and not self._takes_videos:
            raise ValueError(
                "The request has a video, but this model generates from no videos. Leave it out"
                f"{'' if self._image_token_id is None else ', or pass its frames as images'}."
            )
        if images and self._processor is self.tokenizer:
            raise ValueError("Images need the model's processor. Pass it in the tokenizer's place.")
        if videos and getattr(self._processor, "video_processor", None) is None:
            raise ValueError(
                f"Videos need the model's processor with its video part, but the engine has a "
                f"{type(self._processor).__name__} without one. Install torchvision, and pass the "
                "model's AutoProcessor in the tokenizer's place."
            )

    def _read_media(
        self, text: str, images: Sequence[Any], videos: Sequence[Any]
    ) -> tuple[list[Any], list[Clip]]:
        kinds = ("image", self._image_token_id, images), ("video", self._video_token_id, videos)
        for kind, token, given in kinds:
            if not given:
                continue
            placeholder = self.tokenizer.convert_ids_to_tokens(token)
            if text.count(placeholder) != len(given):
                raise ValueError(
                    f"The request has {len(given)} {kind}s, but its prompt has {placeholder} "
                    f"{text.count(placeholder)} times. Write it once per {kind}, or leave it out "
                    "and use the chat template."
                )
        pictures = [read_image(image, index) for index, image in enumerate(images)]
        return pictures, [read_video(video, index) for index, video in enumerate(videos)]


def _video_options(clips: Sequence[Clip]) -> dict[str, Any]:
    """Return the processor's keywords for frames that are sampled already."""
    options = {"do_sample_frames": False, "input_data_format": "channels_last"}
    return {"videos_kwargs": options | {"video_metadata": [clip.metadata() for clip in clips]}}


def _split(encoded: Mapping[str, Any]) -> tuple[list[int], dict[str, Any]]:
    """Return a processor's ids for one prompt, and what it made of the images and videos."""
    inputs = {name: value for name, value in encoded.items() if name not in _NOT_FOR_THE_MODEL}
    return encoded["input_ids"][0].tolist(), inputs


def _digest_of(inputs: Mapping[str, torch.Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(inputs.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()
