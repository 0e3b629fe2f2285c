"""The check with which a block begins if it was given no partition.

It compares all arguments between the ranks. Any later check thus raises on all ranks or on none,
and the block's layers, which get the partition, need no message of their own.

Internal.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.calls import InputChecks
from mindspeed_mm.parallel.exchanges.tokens import describe_tokens
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.reports import RANDOM_STATE
from mindspeed_mm.random.seeds import generator_fingerprint

from .attention.call import LocalTokens, Replicated, Stream, gather_layouts, table_facts
from .dropout import Dropout


class Tokens(NamedTuple):
    """One stream of a block's call.

    Attributes:
        values: by name, what modulates the tokens: per sample, or per token and sharded like `x`.
        feature_dims: how many dims of `values` follow those of the samples or tokens.
    """

    name: str
    x: Tensor
    partition: Partition | None = None
    rotary: Tensor | None = None
    values: Mapping[str, Tensor] = {}
    feature_dims: int = 1


def block_checks(block: ParallelLayer, _: object = None) -> InputChecks:
    """A block must ask for the lengths of sharded tokens. Otherwise it only takes samples."""
    return InputChecks.ALWAYS if block.token_axes.size > 1 else InputChecks.WHEN_DUE


def partitions_of(
    block: ParallelLayer, streams: Sequence[Tokens], **replicated: Any
) -> list[Partition]:
    """Return how each stream is sharded. The ranks gather their lengths only if needed."""
    axes, dim = block.token_axes, block.sequence_dim
    missing = [tokens.partition is None for tokens in streams]
    alone = torch.compiler.is_compiling() or block.parallel.groups.replica_host.size == 1
    if not any(missing) or (axes.size == 1 and (alone or not all(missing))):
        return [block.token_layout(tokens.x, tokens.partition).partition for tokens in streams]

    def inspect() -> list[LocalTokens]:
        return [_inspect(tokens, dim) for tokens in streams]

    def common(shared: Replicated) -> dict[str, Any]:
        shared.everywhere.update(replicated)
        modules = list(block.modules())
        draws = any(isinstance(m, Dropout) and m.training and m.p > 0 for m in modules)
        facts = {RANDOM_STATE: generator_fingerprint() if draws else None}
        rope = next((m.rope for m in modules if getattr(m, "rope", None) is not None), None)
        for tokens in streams:
            shared.add(tokens.name, tokens.x, axes)
            sharded = {tokens.name: tokens.x}
            for name, value in tokens.values.items():
                if _is_per_token(value, tokens):
                    shared.add(name, value, axes)
                    sharded[name] = value
                else:
                    shared.everywhere[name] = value
            for name, x in sharded.items():
                facts |= {f"{name}'s {k}": v for k, v in describe_tokens(x, dim).items()}
            facts |= table_facts(tokens.name, tokens.rotary, rope, axes, shared)
        return facts

    described = [Stream(tokens.name, axes, tokens.partition) for tokens in streams]
    layouts = gather_layouts(block, "forward", described, inspect, common, block_checks(block))
    return [layout.partition for layout in layouts]


def _is_per_token(value: Tensor, tokens: Tokens) -> bool:
    return value.dim() == 2 + tokens.feature_dims


def _inspect(tokens: Tokens, dim: int) -> LocalTokens:
    for name, x in {tokens.name: tokens.x, **tokens.values}.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"The {name} is a {type(x).__name__}. Pass one tensor.")
    length = tokens.x.shape[dim]
    for name, value in tokens.values.items():
        if _is_per_token(value, tokens) and value.shape[dim] not in (1, length):
            raise ValueError(
                f"The {name} of the shape {list(value.shape)} does not fit tokens of the shape "
                f"{list(tokens.x.shape)}. Values per token must be sharded like the tokens, "
                "with parallel.split_sequence."
            )
    return LocalTokens(
        length, tokens.rotary.shape[0] if isinstance(tokens.rotary, Tensor) else None
    )
