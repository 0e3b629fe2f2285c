"""Normalise a list of chat messages for a chat template. Internal."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Conversation = Sequence[Mapping[str, Any]]

_SOURCE_KEYS = ("image", "url", "path", "base64", "image_url")
_DATA_URL = re.compile(r"^data:image/[\w.+-]+;base64,")
_EXAMPLE = "{'role': 'user', 'content': 'Hello'}"


def is_conversation(prompt: Any) -> bool:
    """Tell one conversation from a list of prompts."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def user_message(text: str, images: int) -> dict[str, Any]:
    """Return a message in which `images` parts, to be filled in, go before the text."""
    parts = [{"type": "image"} for _ in range(images)]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def split_images(
    messages: Any, images: Sequence[Any], *, folder: Path | None
) -> tuple[list[dict[str, Any]], list[Any]]:
    """Return a copy whose contents are lists of parts with no image in them, and the images.

    Args:
        images: one for each image part that holds none, in order.
        folder: where relative paths start. With None, a message must not name a file.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(
            f"The conversation is {messages!r:.80}. Give a list of messages, such as [{_EXAMPLE}]."
        )
    copies: list[dict[str, Any]] = []
    sources: list[Any] = []
    for index, message in enumerate(messages):
        try:
            copies.append(_read_message(message, sources, folder))
        except ValueError as error:
            raise ValueError(f"Message {index} of the conversation: {error}") from None
    if (vacant := sum(source is None for source in sources)) != len(images):
        raise ValueError(
            f"The conversation has {vacant} image part(s) without an image, but {len(images)} "
            "image(s) are given separately. Write {'type': 'image'} once for each of those."
        )
    given = iter(images)
    return copies, [next(given) if source is None else source for source in sources]


def with_images(messages: list[dict[str, Any]], images: Sequence[Any]) -> list[dict[str, Any]]:
    """Undo `split_images`."""
    given = iter(images)

    def filled(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [p | {"image": next(given)} if p["type"] == "image" else p for p in parts]

    return [m | {"content": filled(m["content"])} if "content" in m else m for m in messages]


def as_plain_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join each message's parts, since the template of a text model takes strings."""
    return [
        m | {"content": "".join(part["text"] for part in m["content"])} if "content" in m else m
        for m in messages
    ]


def from_base64(text: Any) -> bytes:
    """Decode base64, which may be a data URL and have line breaks."""
    try:
        return base64.b64decode("".join(_DATA_URL.sub("", text).split()), validate=True)
    except (TypeError, ValueError):
        raise ValueError(
            f"The image {text!r:.80} must be the bytes of an image file in base64."
        ) from None


def _read_message(message: Any, sources: list[Any], folder: Path | None) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"{message!r:.80} must be a dict with a role, such as {_EXAMPLE}.")
    copy = _without_none(message)
    if "content" not in copy and "tool_calls" in copy:
        return copy
    content = copy.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple):
        raise ValueError(f"content={content!r:.80} must be a string, or a list of parts.")
    return copy | {"content": [_read_part(part, sources, folder) for part in parts]}


def _read_part(part: Any, sources: list[Any], folder: Path | None) -> dict[str, Any]:
    fields = _without_none(part) if isinstance(part, Mapping) else {}
    kind, keys = fields.get("type"), [key for key in _SOURCE_KEYS if key in fields]
    if kind == "text" and isinstance(fields.get("text"), str):
        return {"type": "text", "text": fields["text"]}
    if kind in ("video", "video_url"):
        raise ValueError(
            f"The part {part!r:.80} is not supported: generation takes no videos. Give its frames "
            "as images, each in a part of its own."
        )
    if kind not in ("image", "image_url") or len(keys) > 1:
        raise ValueError(
            f"The part {part!r:.80} is not supported. A part is {{'type': 'text', 'text': ...}}, "
            f"or {{'type': 'image'}} with at most one of {', '.join(_SOURCE_KEYS)}."
        )
    sources.append(_source(keys[0], fields[keys[0]], folder) if keys else None)
    return {"type": "image"}


def _source(key: str, value: Any, folder: Path | None) -> Any:
    if isinstance(value, Mapping) and "url" in value:
        value = value["url"]
    if key == "base64" or (isinstance(value, str) and _DATA_URL.match(value)):
        return from_base64(value)
    if value is not None and not isinstance(value, str | os.PathLike):
        return value
    if value is None or folder is None or "://" in os.fspath(value):
        allowed = "in base64" if folder is None else "itself, its path or its bytes"
        raise ValueError(
            f"The image {value!r:.80} is not fetched or opened. Give the image {allowed}."
        )
    return folder / value


def _without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A table gives every row every key, and fills them with None."""
    return {key: value for key, value in fields.items() if value is not None}
