"""Turn a generator's input tensors into a request for its decoder."""

from __future__ import annotations

from typing import Any

import numpy as np

from mindspeed_mm.inference.conversations import split_media
from mindspeed_mm.inference.decoder import Request
from mindspeed_mm.inference.images import count_pixels
from mindspeed_mm.inference.videos import as_video, is_encoded, survey_file

from ._errors import RequestError, Status
from ._generator_signature import LIST_INPUTS
from ._json import parse_json
from ._limits import Limits, too_large
from ._requests import limit_entries
from ._tensors import Arrays

_LONGEST_WORD = 256


def decoder_request(inputs: Arrays, limits: Limits) -> Request:
    """Return the inputs as the decoder takes them, if they are within the limits."""
    if ("text_input" in inputs) == ("messages" in inputs):
        problem = "is given twice" if "messages" in inputs else "'text_input' is missing"
        raise RequestError(f"The prompt {problem}. Give either text_input or messages.")
    fields = {name: x for name, x in inputs.items() if name not in ("messages", "return_token_ids")}
    if "messages" in inputs:
        fields |= _conversations(inputs, limits)
    _check_sizes(fields, limits)
    return Request(**fields)


def _conversations(inputs: Arrays, limits: Limits) -> Arrays:
    """Parse `messages`, and move their images and videos to the inputs that have the limits."""
    prompts, images, videos = np.empty(inputs["messages"].shape, object), [], []
    for row, (text,) in enumerate(inputs["messages"]):
        if len(text) > limits.max_json_bytes:
            raise too_large("The JSON of messages", "max_json_bytes", limits)
        pictures, clips = (
            list(filter(None, inputs[name][row])) if name in inputs else []
            for name in ("image_input", "video_input")
        )
        messages = parse_json(text, "The input 'messages'", limits)
        prompts[row, 0], pictures, clips = split_media(messages, pictures, clips, folder=None)
        if not all(isinstance(x, bytes) and x for x in limit_entries("images", pictures)):
            raise RequestError("An image in messages must be the bytes of its file, in base64.")
        if not all(map(is_encoded, limit_entries("videos", clips))):
            raise RequestError(
                "A video in messages must be the bytes of its file, or a list with those of its "
                "frames, in base64."
            )
        images.append(pictures)
        videos.append([as_video(clip) for clip in clips])
    return {"text_input": prompts, "image_input": _padded(images), "video_input": _padded(videos)}


def _padded(rows: list[list[Any]]) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + [b""] * (width - len(row)) for row in rows], object)


def _check_sizes(inputs: Arrays, limits: Limits) -> None:
    """Refuse what would take long to tokenise or to decode, before either begins."""
    for name in (name for name in LIST_INPUTS if name in inputs and LIST_INPUTS[name] == "BYTES"):
        if any(len(word) > _LONGEST_WORD for word in inputs[name].flat):
            raise RequestError(f"A word of {name} must have at most {_LONGEST_WORD} bytes.")
    images = [image for image in np.ravel(inputs.get("image_input", [])) if image]
    videos = [video for video in np.ravel(inputs.get("video_input", [])) if video]
    _require(len(images), "images", "max_images", limits, "Send fewer.")
    _require(len(videos), "videos", "max_videos", limits, "Send fewer.")
    pixels = sum(count_pixels(image, index) for index, image in enumerate(images))
    pixels += _frame_pixels(videos, limits)
    what = "pixels in its images" + " and frames" * bool(videos)
    _require(pixels, what, "max_image_pixels", limits, "Scale them down.")


def _frame_pixels(videos: list[Any], limits: Limits) -> int:
    """Return the pixels of the frames that the model gets, if the videos are within the limits."""
    frames = pixels = decoded = 0
    for index, video in enumerate(map(as_video, videos)):
        stills = video.source if isinstance(video.source, list) else []
        frames += len(stills)
        if not stills:
            survey = survey_file(video, index, limits.max_video_pixels - decoded)
            if (decoded := decoded + survey.decoded_pixels) > limits.max_video_pixels:
                raise too_large("What the request's videos decode to", "max_video_pixels", limits)
            frames += len(survey.ticks)
            pixels += len(survey.ticks) * survey.frame_pixels
        _require(frames, "frames", "max_video_frames", limits, "Send fewer, or lower their fps.")
        pixels += sum(count_pixels(still, number) for number, still in enumerate(stills))
    return pixels


def _require(count: int, what: str, limit: str, limits: Limits, remedy: str) -> None:
    if count > (most := getattr(limits, limit)):
        message = f"The request has {count} {what}, more than {limit}={most}. {remedy}"
        raise RequestError(message, Status.TOO_LARGE)
