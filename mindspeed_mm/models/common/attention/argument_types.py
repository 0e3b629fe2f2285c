"""The types that appear in the signatures of attention layers. Internal."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from mindspeed_mm.models.common.linear import ColumnParallelLinear

CumulativeLengths = Sequence[int] | Tensor
Mask = Tensor | BlockMask


class AttnType(Enum):
    """The kind of an attention layer, with the values of Megatron's enum.

    In `ParallelAttention` it decides only which fusing flag applies.

    Attributes:
        self_attn: `is_qkv_concat` applies.
        cross_attn: `is_kv_concat` applies. Sparse attention is then dense.
    """

    self_attn = 1
    cross_attn = 2


def as_attention_type(value: Any) -> AttnType:
    """Take Megatron's enum too, which has the same values."""
    try:
        return AttnType(getattr(value, "value", value))
    except ValueError:
        raise ValueError(f"attention_type={value!r} must be one of {list(AttnType)}.") from None


class Rope(Protocol):
    """What an attention layer needs of its `rope`.

    One that sets `same_for_all_heads = True` may be given a few heads at a time.
    """

    def apply_rotary_pos_emb(self, tokens: Tensor, freqs: Tensor, /) -> Tensor:
        """Rotate [s/cp, b, h/tp, e] by a table that has the positions on dim 0."""


class KeyValueCache(Protocol):
    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, /) -> Tensor:
        """Store `layer`'s new keys and values, and attend to all. Shapes are [s, b, h/tp, e]."""


class SideBranch(NamedTuple):
    """A feed-forward branch that reads attention's gathered tokens, and shares its `proj_out`."""

    linear: ColumnParallelLinear
    activation: nn.Module
