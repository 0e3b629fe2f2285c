"""A generator's inputs and outputs, under the names of Triton's TensorRT-LLM models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mindspeed_mm.inference import Completion
from mindspeed_mm.inference._images import count_pixels

from ._errors import RequestError, Status
from ._limits import Limits
from ._requests import Signature
from ._tensors import Array, Arrays, TensorSpec

_MOST_WORDS = 64
_LONGEST_WORD = 256
_SCALARS = {
    "INT32": "min_length pad_id top_k beam_width num_draft_tokens",
    "UINT64": "random_seed",
    "FP32": "temperature top_p repetition_penalty presence_penalty frequency_penalty "
    "length_penalty",
    "BOOL": "stream exclude_input_in_output return_log_probs return_context_logits "
    "return_generation_logits",
}
_LISTS = {
    "stop_words": "BYTES",
    "bad_words": "BYTES",
    "end_id": "INT32",
    "embedding_bias_words": "BYTES",
    "embedding_bias_weights": "FP32",
}


def generator_signature(max_batch_size: int, vocabulary: int, limits: Limits) -> Signature:
    inputs = {"text_input": TensorSpec("BYTES", [1]), "max_tokens": TensorSpec("INT32", [1])}
    inputs["image_input"] = TensorSpec("BYTES", [range(limits.max_images + 1)], optional=True)
    for datatype, names in _SCALARS.items():
        inputs |= dict.fromkeys(names.split(), TensorSpec(datatype, [1], optional=True))
    for name, datatype in _LISTS.items():
        inputs[name] = TensorSpec(datatype, [range(_MOST_WORDS + 1)], optional=True)
    outputs = {
        "text_output": TensorSpec("BYTES", []),
        "finish_reason": TensorSpec("BYTES", []),
        "batch_index": TensorSpec("INT32", [1]),
        "cum_log_probs": TensorSpec("FP32", [1]),
        "output_log_probs": TensorSpec("FP32", [1, -1]),
        "context_logits": TensorSpec("FP32", [-1, vocabulary]),
        "generation_logits": TensorSpec("FP32", [1, -1, vocabulary]),
    }
    return Signature(inputs, outputs, max_batch_size, streams=True)


def check_sizes(inputs: Arrays, limits: Limits) -> None:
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
