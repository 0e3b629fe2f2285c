"""Build a generator's output tensors from the results of its engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mindspeed_mm.inference import Completion

from ._tensors import Array, Arrays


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
        padded = np.zeros([len(rows), *shape], next(iter(held.values())).dtype)
        for index, array in held.items():
            corner: Any = (index, *map(slice, array.shape), ...)
            padded[corner] = array
        return padded

    return {name: join(name) for name in dict.fromkeys(name for row in rows for name in row)}
