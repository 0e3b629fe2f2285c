"""Every exported layer has a recording. A new one needs an entry in some file's `LAYERS`."""

import importlib
import pkgutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from mindspeed_mm.models import common
from mindspeed_mm.models.common.attention import (
    FlashAttention,
    JointAttention,
    MultiHeadSparseAttentionSBH,
    ParallelAttention,
)
from mindspeed_mm.models.common.conditioning import TextEmbedding, TimestepEmbedding
from mindspeed_mm.models.common.diffusion import DiTBlock, DualStreamBlock, SingleStreamBlock
from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.models.common.merging import PatchMerger
from mindspeed_mm.models.common.modulation import AdaptiveLayerNorm, Modulation, ModulationTable
from mindspeed_mm.models.common.module import MultiModalModule
from mindspeed_mm.models.common.moe import MixtureOfExperts
from mindspeed_mm.models.common.normalize import FP32LayerNorm, LlamaRMSNorm, RMSNorm
from mindspeed_mm.models.common.patches import PatchEmbedding
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.models.common.vocabulary import VocabParallelEmbedding, VocabParallelHead
from mindspeed_mm.parallel import Schedule
from tests.recorded.inputs import integers, normal

DIM, HEADS, INNER = 48, 6, 20
X, TEXT, CONDITION = normal(11, 2, DIM), normal(5, 2, DIM), normal(2, DIM)
PADDING = torch.arange(11) >= torch.tensor([[11], [7]])
ROPE = RotaryEmbedding(DIM // HEADS)
TABLE = ROPE.table(torch.arange(11), torch.float64)
ROTATED = {"sequence_dims": {0: 0, "rotary_pos_emb": (0, "cp")}, "constants": ["rotary_pos_emb"]}
TWO_STREAMS = ROTATED | {"sequence_dims": ROTATED["sequence_dims"] | {1: 0}}
SHARDED = {"sequence_dims": 0}


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = VocabParallelEmbedding(37, DIM)
        self.head = VocabParallelHead(DIM, 37, tied_to=self.embedding)

    def forward(self, ids):
        return self.head.logits(self.embedding(ids).tanh())


def linear_pair():
    return nn.Sequential(ColumnParallelLinear(DIM, INNER), nn.Tanh(), RowParallelLinear(INNER, 7))


def attention(key_dim=None, cls=ParallelAttention, **options):
    biases = {f"proj_{name}_bias": True for name in ("q", "k", "v", "out")}
    return partial(cls, DIM, key_dim, HEADS, DIM, **biases, **options)


# By name: what builds the layer, its inputs, and how they and its experts are sharded.
LAYERS = {
    "self_attention": (
        attention(use_qk_norm=True, norm_type="rmsnorm", rope=ROPE),
        {0: X, "mask": PADDING, "rotary_pos_emb": TABLE},
        ROTATED,
    ),
    "cross_attention": (attention(9, whole_key=True), (X, normal(5, 2, 9)), SHARDED),
    "sparse_attention": (
        attention(cls=MultiHeadSparseAttentionSBH, sparse1d=True, sparse_n=2, sparse_group=False),
        X,
        SHARDED,
    ),
    "flash_attention": (
        partial(FlashAttention, causal=True, sliding_window=4, context_parallel=True),
        [normal(11, 2, heads, 8, seed=seed) for seed, heads in enumerate((4, 2, 2))],
        {"sequence_dims": dict.fromkeys(range(3), (0, "cp"))},
    ),
    "joint_attention": (
        partial(JointAttention, DIM, HEADS, qk_norm="layernorm", rope=ROPE),
        {0: X, 1: TEXT, "rotary_pos_emb": TABLE},
        TWO_STREAMS,
    ),
    "transformer_layer": (
        partial(TransformerLayer, DIM, HEADS, INNER, num_key_value_heads=3, causal=True, rope=ROPE),
        {0: X, "rotary_pos_emb": TABLE},
        ROTATED,
    ),
    "dit_block": (
        partial(
            DiTBlock,
            *(DIM, HEADS, INNER),
            added_key_dim=9,
            qk_norm="rmsnorm",
            qk_norm_across_heads=True,
            rope=ROPE,
        ),
        {
            0: X,
            1: TEXT,
            2: normal(2, 6, DIM),
            "rotary_pos_emb": TABLE,
            "added_key": normal(3, 2, 9),
        },
        ROTATED,
    ),
    "dual_stream_block": (
        partial(DualStreamBlock, DIM, HEADS, INNER, rope=ROPE),
        {0: X, 1: TEXT, 2: CONDITION, "rotary_pos_emb": TABLE},
        TWO_STREAMS,
    ),
    "single_stream_block": (
        partial(SingleStreamBlock, DIM, HEADS, INNER, rope=ROPE),
        {0: X, 1: CONDITION, "rotary_pos_emb": TABLE},
        ROTATED,
    ),
    "feed_forward": (partial(FeedForward, DIM, inner_dim=INNER), X, SHARDED),
    "mixture": (partial(MixtureOfExperts, DIM, INNER, 7, 2), X, SHARDED | {"ep": 4}),
    "mixture_with_groups": (
        partial(
            MixtureOfExperts,
            *(DIM, INNER, 9, 3),
            score_function="sigmoid",
            num_groups=3,
            top_groups=2,
            scaling_factor=2.5,
            balancing_bias=True,
            float32_logits=True,
            shared_inner_dim=14,
            shared_gate=True,
        ),
        X,
        SHARDED | {"ep": 2},
    ),
    "sparse_transformer_layer": (
        partial(
            TransformerLayer,
            *(DIM, HEADS, INNER),
            activation_fn="swiglu",
            mlp_bias=False,
            moe={"num_experts": 7, "top_k": 2},
        ),
        X,
        SHARDED | {"ep": 4},
    ),
    "linear_pair": (linear_pair, X, SHARDED),
    "dropout": (partial(Dropout, 0.3), X, SHARDED),
    "rms_norm": (partial(RMSNorm, DIM), X, SHARDED),
    "llama_rms_norm": (partial(LlamaRMSNorm, DIM), X, SHARDED),
    "fp32_layer_norm": (partial(FP32LayerNorm, DIM), X, SHARDED),
    "adaptive_layer_norm": (partial(AdaptiveLayerNorm, DIM), (X, TEXT[:1], TEXT[1:2]), SHARDED),
    "modulation": (partial(Modulation, DIM, 7, 3), X, SHARDED),
    "modulation_table": (partial(ModulationTable, DIM, 6), normal(2, 1, DIM), {}),
    "text_embedding": (partial(TextEmbedding, DIM, INNER), TEXT, {}),
    "timestep_embedding": (partial(TimestepEmbedding, 16, INNER), torch.tensor([17, 937]), {}),
    "patch_embedding": (partial(PatchEmbedding, 3, INNER, (2, 3)), normal(2, 3, 4, 9), {}),
    "patch_merger": (partial(PatchMerger, DIM, INNER), normal(32, 2, DIM), SHARDED),
    "vocabulary": (LanguageModel, integers(37, 11, 2), {}),
}


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        pytest.param(torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(torch.float16, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(golden, name, dtype):
    build, inputs, sharding = LAYERS[name]
    layout = {"tp": 2, "cp": 2, "schedule": Schedule(overlap=True)}
    golden.module(build, inputs, **sharding, name=name, dtype=dtype, **layout)


def exported_layers():
    for found in pkgutil.walk_packages(common.__path__, f"{common.__name__}."):
        module = importlib.import_module(found.name)
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if isinstance(value, type) and issubclass(value, nn.Module):
                yield value


def test_every_exported_layer_has_a_recording():
    files = Path(__file__).parent.glob("test_*.py")
    suites = [importlib.import_module(f"tests.recorded.{file.stem}") for file in files]
    cases = [case for suite in suites for case in getattr(suite, "LAYERS", {}).values()]
    recorded = {type(module) for build, *_ in cases for module in build().modules()}
    assert set(exported_layers()) - recorded == {MultiModalModule}  # it has no forward
