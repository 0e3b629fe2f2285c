"""A generator's signature, with the names of Triton's TensorRT-LLM models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ._limits import Limits
from ._model_signature import Signature
from ._tensors import TensorSpec

_MOST_WORDS = 64
_SCALARS = {
    "INT32": "min_length pad_id top_k beam_width num_draft_tokens",
    "UINT64": "random_seed",
    "FP32": "temperature top_p repetition_penalty presence_penalty frequency_penalty "
    "length_penalty",
    "BOOL": "stream exclude_input_in_output return_log_probs return_context_logits "
    "return_generation_logits return_token_ids skip_special_tokens",
}
LIST_INPUTS = {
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
    for name, datatype in LIST_INPUTS.items():
        inputs[name] = TensorSpec(datatype, [range(_MOST_WORDS + 1)], optional=True)
    inputs["messages"] = prompt
    inputs["video_input"] = TensorSpec("BYTES", [range(limits.max_videos + 1)], optional=True)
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
