"""The attention layers that `mindspeed-mm verify` checks, each with fixed data."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.models.common.attention import AttnType, ParallelAttention
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing.comparing.parity import Key, Parity, ShardDim
from mindspeed_mm.testing.comparing.seeded import seeded_normal

GOLDEN_FOLDER = Path(__file__).parents[1] / "golden"

_BATCH, _WIDTH, _KEY_WIDTH, _HEAD_SIZE = 2, 96, 40, 64


def seeded_weight(name: str, *shape: int) -> Tensor:
    """Return a parameter that keeps activations near 1. The shipped outputs depend on this."""
    if len(shape) == 2:
        return seeded_normal(name, *shape, std=shape[1] ** -0.5)
    noise = seeded_normal(name, *shape, std=0.05)
    return (noise + name.endswith("norm.weight")).bfloat16().double()


@dataclass(frozen=True)
class Case:
    name: str
    summary: str
    tokens: int
    heads: int
    options: dict[str, Any] = field(default_factory=dict)  # for ParallelAttention
    keys: int | None = None  # the length of a separate key
    mask: str | None = None  # "padding" or "additive"
    layout: str = "sbh"

    def layer(self, parallel: ParallelContext | None = None) -> ParallelAttention:
        biases: dict[str, Any] = {f"proj_{part}_bias": True for part in ("q", "k", "v", "out")}
        return ParallelAttention(
            _WIDTH,
            None if self.keys is None else _KEY_WIDTH,
            self.heads,
            self.heads * _HEAD_SIZE,
            attention_type=AttnType.self_attn if self.keys is None else AttnType.cross_attn,
            parallel=parallel,
            **biases | self.options,
        )

    def weights(self) -> dict[str, Tensor]:
        with torch.device("meta"):
            shapes = self.layer(ParallelContext.single_device()).state_dict()
        return {name: seeded_weight(name, *meta.shape) for name, meta in shapes.items()}

    def inputs(self) -> dict[Key, Any]:
        query = seeded_normal("query", self.tokens, _BATCH, _WIDTH)
        inputs: dict[Key, Any] = {"query": query.movedim(0, self.layout.index("s"))}
        keys = self.keys or self.tokens
        if self.keys is not None:
            inputs["key"] = seeded_normal("key", keys, _BATCH, _KEY_WIDTH)
        if self.mask == "padding":
            inputs["mask"] = torch.arange(keys) >= torch.tensor([[keys], [keys // 3]])
        elif self.mask == "additive":
            inputs["mask"] = seeded_normal("mask", _BATCH, self.heads, self.tokens, keys)
        return inputs | {"input_layout": self.layout}

    def parity(self, dtype: torch.dtype) -> Parity:
        weights = self.weights()

        def build() -> ParallelAttention:
            layer = self.layer()
            layer.load_state_dict(weights)
            return layer

        dim = (
            self.layout.index("s"),
            "all" if self.options.get("sequence_parallel", True) else "cp",
        )
        shard_dims: dict[Key, ShardDim] = {"query": dim}
        if self.keys is not None and not self.options.get("whole_key"):
            shard_dims["key"] = dim
        return Parity(build, self.inputs(), shard_dims, dim, constants=["mask"], dtype=dtype)


_QK_NORM = {"use_qk_norm": True, "norm_type": "layernorm"}
_GROUPED = {"num_key_value_heads": 2, "causal": True, "is_qkv_concat": True, "fa_layout": "bnsd"}
_MULTI_QUERY = {"num_key_value_heads": 1, "sequence_parallel": False}

CASES = (
    Case("even", "64 tokens, 8 heads, QK norm", 64, 8, _QK_NORM),
    Case("uneven", "61 tokens, 6 heads", 61, 6, {"fa_layout": "bsnd"}),
    Case("short", "3 tokens, 3 heads", 3, 3),
    Case("grouped", "causal, 10 heads on 2", 45, 10, _GROUPED),
    Case("multi-query", "4 heads on 1, no SP", 27, 4, _MULTI_QUERY),
    Case(
        "padding",
        "a key mask, batch first",
        37,
        4,
        {"fa_layout": "tnd"},
        mask="padding",
        layout="bsh",
    ),
    Case("additive", "a float mask per head", 19, 5, mask="additive"),
    Case("cross", "23 keys, sharded", 41, 4, {"is_kv_concat": True}, keys=23),
    Case("whole-key", "13 masked keys, full", 41, 4, {"whole_key": True}, keys=13, mask="padding"),
)
