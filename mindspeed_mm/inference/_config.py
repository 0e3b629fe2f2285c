"""The engine's limits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import NamedTuple

import torch

from mindspeed_mm.models.llama import TextGenerator
from mindspeed_mm.models.llama.experts import has_experts
from mindspeed_mm.parallel import ParallelContext

from ._budget import CacheBudget
from ._checks import flag, integer

_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp64": torch.float64,
}
_MOST_SEQUENCES = 256


@dataclass
class InferenceConfig:
    """The limits of an engine. A limit that is None follows from the model and the cache.

    Args:
        max_batch_size: how many requests run at once. The others wait. A model with gated delta
            nets keeps a recurrent state for each.
        max_input_len: a prompt of this many tokens or more is refused.
        max_output_len: a request ends after this many new tokens, whatever it asks for.
        max_seq_len: a request ends when its prompt and completion are this long together.
        block_size: the tokens per cache block. None means the size that the device's kernel reads
            in place.
        dtype: a torch dtype, or "fp32", "fp16", "bf16" or "fp64". If it differs from the model's,
            the engine works on a copy.
        tp_size: if given, it must be that of the model's context.
        pp_size: must be 1.
        max_batch_tokens: the most tokens in one step, without drafts. Longer prompts go in chunks.
        num_blocks: the size of the KV cache in blocks.
        cache_bytes: the size of each rank's KV cache in bytes, instead of `num_blocks`. It
            includes the recurrent states.
        share_prefixes: whether requests that start alike share cache blocks. They never do in a
            model with a recurrent state.
        pack_weights: whether, on an x86 CPU, float32 weights whose values fit 16 bits get a second
            copy of half the size. Decoding then reads less, and still computes in float32.
    """

    max_batch_size: int | None = None
    max_input_len: int | None = None
    max_output_len: int | None = None
    max_seq_len: int | None = None
    block_size: int | None = None
    dtype: torch.dtype | str | None = None
    tp_size: int | None = None
    pp_size: int = 1
    _: KW_ONLY
    max_batch_tokens: int = 1024
    num_blocks: int | None = None
    cache_bytes: int | None = None
    share_prefixes: bool = True
    pack_weights: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, bool):
                flag(field.name, value)
            elif field.name != "dtype" and value is not field.default:
                integer(field.name, value, 1)
        if isinstance(self.dtype, str):
            self.dtype = _DTYPES.get(self.dtype, self.dtype)
        if self.dtype is not None and self.dtype not in _DTYPES.values():
            raise ValueError(
                f"dtype={self.dtype!r} must be one of {list(_DTYPES)}, or its torch dtype."
            )
        if self.pp_size != 1:
            raise ValueError(f"pp_size={self.pp_size} is not supported. Use tensor parallelism.")
        if self.num_blocks and self.cache_bytes:
            raise ValueError("num_blocks and cache_bytes both size the cache. Give one of them.")
        if self.max_seq_len and _asked_length(self) > self.max_seq_len:
            raise ValueError(
                f"max_input_len={self.max_input_len} plus max_output_len={self.max_output_len} "
                f"must fit into max_seq_len={self.max_seq_len}."
            )


class Limits(NamedTuple):
    """A config with every size filled in."""

    max_batch_size: int
    max_input_len: int
    max_output_len: int
    max_seq_len: int
    max_batch_tokens: int
    block_size: int
    num_blocks: int


def _asked_length(config: InferenceConfig) -> int:
    return (config.max_input_len or 0) + (config.max_output_len or 0)


def check_layout(config: InferenceConfig, parallel: ParallelContext) -> None:
    if parallel.cp_size > 1 or parallel.pp_size > 1:
        raise ValueError(
            f"Generation supports neither context nor pipeline parallelism, but the model is in "
            f"{parallel}. Load its weights into a model with tensor and data parallelism only."
        )
    if config.tp_size not in (None, parallel.tp_size):
        raise ValueError(
            f"tp_size={config.tp_size}, but the model is in {parallel}. Leave tp_size out, or call "
            f"initialize_model_parallel({config.tp_size}) in a world of that size first."
        )


def check_experts(model: TextGenerator) -> None:
    """Replicas have their own requests, so one could not count on another to run its experts."""
    parallel = model.parallel
    if parallel.groups.experts_span_replicas and has_experts(model):
        raise ValueError(
            f"Each replica generates on its own, but expert_model_parallel_size={parallel.ep_size} "
            f"spreads the experts over several replicas in {parallel}. Load the weights into a "
            f"model whose expert_model_parallel_size divides its tensor_model_parallel_size="
            f"{parallel.tp_size}, or raise the latter."
        )


def limits_of(
    config: InferenceConfig, model_length: int, block_size: int, budgets: Sequence[CacheBudget]
) -> Limits:
    """Fill in a config, so that the longest request fits every rank's cache when it runs alone."""
    required = config.max_seq_len or _asked_length(config)
    complete = config.max_seq_len or (config.max_input_len and config.max_output_len)
    length = required if complete else max(model_length, required)
    required = max(required, 2)
    fewest, per_request = (-(-tokens // block_size) for tokens in (required, length))
    states = min(budget.affordable_states(fewest, per_request) for budget in budgets)
    batch = config.max_batch_size or min(_MOST_SEQUENCES, states)
    affordable = min(budget.affordable_blocks(batch) for budget in budgets)
    blocks = config.num_blocks or min(affordable, batch * per_request)
    if blocks < fewest:
        per_state = 0 if config.num_blocks else max(budget.per_state for budget in budgets)
        raise ValueError(
            f"The cache holds {blocks} blocks of {block_size} tokens, but one request may need "
            f"{required} tokens. {_remedy(batch, per_state)}"
        )
    length = min(length, blocks * block_size)
    return Limits(
        max_batch_size=config.max_batch_size or min(batch, blocks),
        max_input_len=config.max_input_len or length,
        max_output_len=config.max_output_len or length,
        max_seq_len=length,
        max_batch_tokens=config.max_batch_tokens,
        block_size=block_size,
        num_blocks=blocks,
    )


def _remedy(batch: int, bytes_per_state: int) -> str:
    lengths = "max_seq_len, max_input_len and max_output_len"
    if not bytes_per_state:
        return f"Raise num_blocks or cache_bytes, or lower {lengths}."
    return (
        f"The recurrent states take {batch * bytes_per_state} bytes of its memory first, for "
        f"max_batch_size={batch}. Raise cache_bytes, or lower max_batch_size, {lengths}."
    )
