"""Turn a generator's input tensors into a request for its decoder."""

from __future__ import annotations

import numpy as np

from mindspeed_mm.inference.conversations import split_images
from mindspeed_mm.inference.decoder import Request
from mindspeed_mm.inference.images import count_pixels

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
    """Parse `messages`, and move their images to `image_input`, where the limits apply."""
    prompts, images = np.empty(inputs["messages"].shape, object), []
    for row, (text,) in enumerate(inputs["messages"]):
        if len(text) > limits.max_json_bytes:
            raise too_large("The JSON of messages", "max_json_bytes", limits)
        separate = list(filter(None, inputs["image_input"][row])) if "image_input" in inputs else []
        messages = parse_json(text, "The input 'messages'", limits)
        prompts[row, 0], found = split_images(messages, separate, folder=None)
        if not all(isinstance(image, bytes) and image for image in limit_entries("images", found)):
            raise RequestError("An image in messages must be the bytes of its file, in base64.")
        images.append(found)
    width = max(map(len, images))
    padded = [found + [b""] * (width - len(found)) for found in images]
    return {"text_input": prompts, "image_input": np.array(padded, object)}


def _check_sizes(inputs: Arrays, limits: Limits) -> None:
    """Refuse what would take long to tokenise or to decode, before either begins."""
    for name in (name for name in LIST_INPUTS if name in inputs and LIST_INPUTS[name] == "BYTES"):
        if any(len(word) > _LONGEST_WORD for word in inputs[name].flat):
            raise RequestError(f"A word of {name} must have at most {_LONGEST_WORD} bytes.")
    images = [image for image in np.ravel(inputs.get("image_input", [])) if image]
    if len(images) > limits.max_images:
        message = f"The request has {len(images)} images, more than max_images={limits.max_images}."
        raise RequestError(message, Status.TOO_LARGE)
    pixels = sum(count_pixels(image, index) for index, image in enumerate(images))
    if pixels > limits.max_image_pixels:
        raise RequestError(
            f"The request's images have {pixels} pixels, more than "
            f"max_image_pixels={limits.max_image_pixels}. Scale them down.",
            Status.TOO_LARGE,
        )
