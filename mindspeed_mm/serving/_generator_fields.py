"""A generator's inputs and outputs, under the names of Triton's TensorRT-LLM models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mindspeed_mm.inference import Completion
from mindspeed_mm.inference.conversations import split_images
from mindspeed_mm.inference.decoder import Request
from mindspeed_mm.inference.images import count_pixels

from ._errors import RequestError, Status
from ._json import parse_json
from ._limits import Limits, too_large
from ._requests import Signature, few
from ._tensors import Array, Arrays, TensorSpec

_MOST_WORDS = 64
_LONGEST_WORD = 256
_SCALARS = {
    "INT32": "min_length pad_id top_k beam_width num_draft_tokens",
    "UINT64": "random_seed",
    "FP32": "temperature top_p repetition_penalty presence_penalty frequency_penalty "
    "length_penalty",
    "BOOL": "stream exclude_input_in_output return_log_probs return_context_logits "
    "return_generation_logits return_token_ids skip_special_tokens",
}
_LISTS = {
    "stop_words": "BYTES",
    "bad_words": "BYTES",
    "end_id": "INT32",
    "embedding_bias_words": "BYTES",
    "embedding_bias_weights": "FP32",
}


def generator_signature(
    max_batch_size: int, vocabulary: int, tokenizer: Any, limits: Limits
) -> Signature:
    prompt = TensorSpec("BYTES", [1], optional=True)
    inputs = {"text_input": prompt, "max_tokens": TensorSpec("INT32", [1])}
    inputs["image_input"] = TensorSpec("BYTES", [range(limits.max_images + 1)], optional=True)
    for datatype, names in _SCALARS.items():
        inputs |= dict.fromkeys(names.split(), TensorSpec(datatype, [1], optional=True))
    for name, datatype in _LISTS.items():
        inputs[name] = TensorSpec(datatype, [range(_MOST_WORDS + 1)], optional=True)
    inputs["messages"] = prompt
    outputs = {
        "text_output": TensorSpec("BYTES", []),
        "finish_reason": TensorSpec("BYTES", []),
        "batch_index": TensorSpec("INT32", [1]),
        "cum_log_probs": TensorSpec("FP32", [1]),
        "output_log_probs": TensorSpec("FP32", [1, -1]),
        "context_logits": TensorSpec("FP32", [-1, vocabulary]),
        "generation_logits": TensorSpec("FP32", [1, -1, vocabulary]),
        "output_ids": TensorSpec("INT32", [1, -1]),
        "sequence_length": TensorSpec("INT32", [1]),
    }
    return Signature(inputs, outputs, max_batch_size, True, _token_describer(tokenizer))


def _token_describer(tokenizer: Any) -> Callable[[int], tuple[str, bool]]:
    def describe(token: int) -> tuple[str, bool]:
        once, twice = (
            tokenizer.decode([token] * count, clean_up_tokenization_spaces=False)
            for count in (1, 2)
        )
        special = bool(once) and not tokenizer.decode([token], skip_special_tokens=True)
        # Some tokenizers drop the space of a text's first token.
        return twice[len(once) :] if twice.endswith(once) else once, special

    return describe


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
        beside = list(filter(None, inputs["image_input"][row])) if "image_input" in inputs else []
        messages = parse_json(text, "The input 'messages'", limits)
        prompts[row, 0], found = split_images(messages, beside, folder=None)
        if not all(isinstance(image, bytes) and image for image in few("images", found)):
            raise RequestError("An image in messages must be the bytes of its file, in base64.")
        images.append(found)
    width = max(map(len, images))
    padded = [found + [b""] * (width - len(found)) for found in images]
    return {"text_input": prompts, "image_input": np.array(padded, object)}


def _check_sizes(inputs: Arrays, limits: Limits) -> None:
    """Refuse what would take long to tokenise or to decode, before either begins."""
    for name in (name for name in _LISTS if name in inputs and _LISTS[name] == "BYTES"):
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


def outputs_of(index: int, text: str, result: Completion | None) -> Arrays:
    """Return one prompt's row of the outputs. `result` is None until its last piece."""
    outputs = {
        "text_output": np.array([text.encode(errors="replace")], object),
        "batch_index": np.array([[index]], np.int32),
    }
    if result is not None:
        outputs["finish_reason"] = np.array([result.finish_reason.encode()], object)
        if result.logits is not None:
            outputs["generation_logits"] = result.logits.float().numpy()[None, None]
        if result.prompt_logits is not None:
            outputs["context_logits"] = result.prompt_logits.float().numpy()[None]
    return outputs


def log_probs_of(so_far: Sequence[float], first_new: int) -> Arrays:
    return {
        "cum_log_probs": np.array([[sum(so_far)]], np.float32),
        "output_log_probs": np.array([[so_far[first_new:]]], np.float32),
    }


def token_ids_of(tokens: Sequence[int]) -> Arrays:
    return {
        "output_ids": np.array([[tokens]], np.int32),
        "sequence_length": np.array([[len(tokens)]], np.int32),
    }


def stacked(rows: Sequence[Arrays]) -> Arrays:
    """Join the rows of a request's prompts. Numbers that a row lacks are 0."""

    def join(name: str) -> Array:
        held = {index: row[name][0, ...] for index, row in enumerate(rows) if name in row}
        shape = [max(sizes) for sizes in zip(*(x.shape for x in held.values()), strict=True)]
        whole = np.zeros([len(rows), *shape], next(iter(held.values())).dtype)
        for index, array in held.items():
            corner: Any = (index, *map(slice, array.shape), ...)
            whole[corner] = array
        return whole

    return {name: join(name) for name in dict.fromkeys(name for row in rows for name in row)}
