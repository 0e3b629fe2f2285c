"""Keep the attention masks of transformers symbolic.

transformers builds an S x S mask for a padded, windowed or packed batch. We put functions of our
own in front of its two registered ones for "sdpa". Outside a parallelized model, they only pass the
call on. A mask that we cannot read is built as usual.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mindspeed_mm.backends import AttentionMask

from .tensors.symbolic_mask import SymbolicMask
from .tensors.tracked import Dispatcher, Sharded

_running: ContextVar[Dispatcher | None] = ContextVar("running", default=None)


def has_cache(inputs: Mapping[str, Any]) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and any(isinstance(x, caches.Cache) for x in inputs.values())


@contextmanager
def symbolic_masks(dispatcher: Dispatcher | None) -> Iterator[None]:
    token = _running.set(dispatcher)
    try:
        yield
    finally:
        _running.reset(token)


def register_for(model: nn.Module) -> None:
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and any(isinstance(module, modeling.PreTrainedModel) for module in model.modules()):
        _register()


@cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for registry, ours in ((AttentionMaskInterface, _mask), (AttentionInterface, _attention)):
        original = registry()["sdpa"]
        registry.register("sdpa", wraps(original)(partial(ours, original)))


def _attention(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Under a mask, transformers would repeat the key heads, and we would send every copy."""
    if len(args) > 2 and all(isinstance(x, Sharded) and x.sharded_dim in (0, 2) for x in args[:3]):
        return original(
            SimpleNamespace(is_causal=getattr(module, "is_causal", True)), *args, **kwargs
        )
    return original(module, *args, **kwargs)


class _Unreadable(Exception):
    """The mask function is none of those that we know."""


@dataclass(frozen=True)
class _Pattern:
    """The keys that a query sees: a band, within the query's document."""

    before: int | None = None
    after: int | None = None
    documents: Tensor | None = None  # [b, s], a number for each token's document
    positions: Tensor | None = None  # [b, s], if the band counts these instead

    def narrowed(self, before: int | None = None, after: int | None = None) -> _Pattern:
        return replace(self, before=_least(self.before, before), after=_least(self.after, after))


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _read(function: Callable[..., Any], pattern: _Pattern) -> _Pattern:
    """Narrow a pattern by one of transformers' mask functions, which are closures."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        raise _Unreadable
    values = inspect.getclosurevars(function).nonlocals
    match function.__qualname__.partition(".")[0], values:
        case "bidirectional_mask_function", _:
            return pattern
        case "causal_mask_function", _:
            return pattern.narrowed(after=0)
        case "sliding_window_overlay", {"sliding_window": int(window)}:
            return pattern.narrowed(before=window - 1)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(window)}:
            return pattern.narrowed(window, window)
        case "packed_sequence_mask_function", {"packed_sequence_mask": documents}:
            if pattern.documents is None:
                return replace(pattern, documents=documents)
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": ids}:
            if pattern.positions is None and (band := _read(inner, _Pattern())).documents is None:
                return replace(pattern.narrowed(band.before, band.after), positions=ids)
        case "and_masks", {"mask_functions": functions}:
            for each in functions:
                pattern = _read(each, pattern)
            return pattern
    raise _Unreadable


def _segments(pattern: _Pattern) -> list[tuple[int, ...] | None]:
    """Return the documents' bounds in each sample. It waits for the device, as transformers has."""
    if pattern.documents is None:
        if pattern.positions is not None:
            raise _Unreadable
        return [None]
    steps = np.diff(pattern.documents.cpu().numpy())
    if (steps < 0).any():
        raise _Unreadable
    if (
        pattern.positions is not None
        and (np.diff(pattern.positions.cpu().numpy()) != 1)[steps == 0].any()
    ):
        raise _Unreadable
    return [(0, *(np.flatnonzero(row) + 1).tolist(), len(row) + 1) for row in steps]


def _mask(original: Callable[..., Tensor | None], *args: Any, **kwargs: Any) -> Tensor | None:
    build = partial(original, *args, **kwargs)
    if args or torch.compiler.is_compiling() or (dispatcher := _running.get()) is None:
        return build()
    try:
        return _symbolic(build, dispatcher, **kwargs)
    except _Unreadable:
        return build()


def _symbolic(
    build: Callable[..., Any],
    dispatcher: Dispatcher,
    *,
    batch_size: int,
    q_length: int | None = None,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] | None = None,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | None:
    if (
        q_length is None
        or mask_function is None
        or kv_offset
        or not isinstance(q_offset, int)
        or q_offset
    ):
        raise _Unreadable
    if attention_mask is not None and attention_mask.shape != (batch_size, kv_length):
        raise _Unreadable
    pattern = _read(mask_function, _Pattern())
    if q_length != kv_length and pattern != _Pattern():
        raise _Unreadable
    # transformers waits for the device here too.
    hidden = None if attention_mask is None or attention_mask.all() else attention_mask == 0
    is_plain = pattern.before is None and pattern.documents is None and pattern.after in (None, 0)
    may_skip = "allow_is_bidirectional_skip" if pattern.after is None else "allow_is_causal_skip"
    if hidden is None and is_plain and options.get(may_skip):
        return build(attention_mask=None)
    rows = _segments(pattern)
    masks = []
    for sample, bounds in enumerate(rows if len(set(rows)) > 1 else rows[:1]):
        keys = hidden if hidden is None or len(set(rows)) == 1 else hidden[sample : sample + 1]
        segments = None if bounds is None else (bounds, bounds)
        tensor = None if keys is None else keys[:, None, None]
        masks.append(AttentionMask(tensor, pattern.before, pattern.after, segments))
    dense = partial(build, allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return SymbolicMask.of(masks, (batch_size, 1, q_length, kv_length), device, dense, dispatcher)
