"""Normalise a list of chat messages for a chat template. Internal."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .videos import Video, as_video

Conversation = Sequence[Mapping[str, Any]]
_Found = dict[str, list[tuple[Any, Any]]]  # the source and the fps of each part, by its kind

_SOURCE_KEYS = {kind: (kind, "url", "path", "base64", f"{kind}_url") for kind in ("image", "video")}
_DATA_URL = re.compile(r"^data:(image|video)/[\w.+-]+;base64,")
_ONE = {"image": "an image", "video": "a video"}
_EXAMPLE = "{'role': 'user', 'content': 'Hello'}"


def is_conversation(prompt: Any) -> bool:
    """Tell one conversation from a list of prompts."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def user_message(text: str, images: int, videos: int = 0) -> dict[str, Any]:
    """Return a message in which image and video parts, to be filled in, go before the text."""
    parts = [{"type": kind} for kind in ["image"] * images + ["video"] * videos]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def split_media(
    messages: Any, images: Sequence[Any], videos: Sequence[Any], *, folder: Path | None
) -> tuple[list[dict[str, Any]], list[Any], list[Any]]:
    """Return a copy whose contents are lists of parts with no pixels, the images and the videos.

    Args:
        images: one for each image part that holds none, in order.
        videos: the same for the video parts.
        folder: where relative paths start. With None, a message must not name a file.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(
            f"The conversation is {messages!r:.80}. Give a list of messages, such as [{_EXAMPLE}]."
        )
    copies: list[dict[str, Any]] = []
    found: _Found = {"image": [], "video": []}
    for index, message in enumerate(messages):
        try:
            copies.append(_read_message(message, found, folder))
        except ValueError as error:
            raise ValueError(f"Message {index} of the conversation: {error}") from None
    return copies, _completed("image", found, images), _completed("video", found, videos)


def with_media(
    messages: list[dict[str, Any]], images: Sequence[Any], videos: Sequence[Any]
) -> list[dict[str, Any]]:
    """Undo `split_media`."""
    given = {"image": iter(images), "video": iter(videos)}

    def filled(part: dict[str, Any]) -> dict[str, Any]:
        kind = part["type"]
        return part | {kind: next(given[kind])} if kind in given else part

    return [
        m | {"content": [*map(filled, m["content"])]} if "content" in m else m for m in messages
    ]


def as_plain_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join each message's parts, since the template of a text model takes strings."""
    return [
        m | {"content": "".join(part["text"] for part in m["content"])} if "content" in m else m
        for m in messages
    ]


def from_base64(text: Any, kind: str = "image") -> bytes:
    """Decode base64, which may be a data URL and have line breaks."""
    try:
        return base64.b64decode("".join(_DATA_URL.sub("", text).split()), validate=True)
    except (TypeError, ValueError):
        raise ValueError(
            f"The {kind} {text!r:.80} must be the bytes of its file in base64."
        ) from None


def _completed(kind: str, found: _Found, separate: Sequence[Any]) -> list[Any]:
    """Return what the parts of one kind hold, with `separate` for those that hold nothing."""
    if (vacant := sum(source is None for source, _ in found[kind])) != len(separate):
        raise ValueError(
            f"The conversation has {vacant} {kind} part(s) without {_ONE[kind]}, but "
            f"{len(separate)} {kind}(s) are given separately. Write {{'type': '{kind}'}} once for "
            "each of those."
        )
    given = iter(separate)
    parts = [(next(given) if source is None else source, fps) for source, fps in found[kind]]
    return [source if fps is None else Video(as_video(source).source, fps) for source, fps in parts]


def _read_message(message: Any, found: _Found, folder: Path | None) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"{message!r:.80} must be a dict with a role, such as {_EXAMPLE}.")
    copy = _without_none(message)
    if "content" not in copy and "tool_calls" in copy:
        return copy
    content = copy.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple):
        raise ValueError(f"content={content!r:.80} must be a string, or a list of parts.")
    return copy | {"content": [_read_part(part, found, folder) for part in parts]}


def _read_part(part: Any, found: _Found, folder: Path | None) -> dict[str, Any]:
    fields = _without_none(part) if isinstance(part, Mapping) else {}
    if fields.get("type") == "text" and isinstance(fields.get("text"), str):
        return {"type": "text", "text": fields["text"]}
    kind = str(fields.get("type")).removesuffix("_url")
    keys = [key for key in _SOURCE_KEYS.get(kind, ()) if key in fields]
    if kind not in _SOURCE_KEYS or len(keys) > 1:
        choices = (
            f"{{'type': '{name}'}} with at most one of {', '.join(own)}"
            for name, own in _SOURCE_KEYS.items()
        )
        raise ValueError(
            f"The part {part!r:.80} is not supported. A part is {{'type': 'text', 'text': ...}}, "
            f"or {', or '.join(choices)}."
        )
    source = fields[keys[0]] if keys else None
    if kind == "video" and isinstance(source, list | tuple):
        source = [_source("image", keys[0], frame, folder) for frame in source]
    elif keys:
        source = _source(kind, keys[0], source, folder)
    found[kind].append((source, fields.get("fps") if kind == "video" else None))
    return {"type": kind}


def _source(kind: str, key: str, value: Any, folder: Path | None) -> Any:
    if isinstance(value, Mapping) and "url" in value:
        value = value["url"]
    if key == "base64" or (isinstance(value, str) and _DATA_URL.match(value)):
        return from_base64(value, kind)
    if value is not None and not isinstance(value, str | os.PathLike):
        return value
    if value is None or folder is None or "://" in os.fspath(value):
        allowed = "in base64" if folder is None else "itself, its path or its bytes"
        raise ValueError(
            f"The {kind} {value!r:.80} is not fetched or opened. Give the {kind} {allowed}."
        )
    return folder / value


def _without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A table gives every row every key, and fills them with None."""
    return {key: value for key, value in fields.items() if value is not None}
