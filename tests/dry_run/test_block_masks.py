"""What block masks, gates and sinks ask of an NPU, forward plus backward, in bfloat16."""

from collections import Counter
from functools import partial

import pytest
import torch

from mindspeed_mm.models.common.block_masks import frame_causal_mask, neighborhood_mask
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from tests.attention.cases import RING
from tests.dry_run.test_blocks import TOKENS, counted, inputs

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="the operator is newer")


def masked(parallel, build, **options):
    block = TransformerLayer(1024, 8, 2816, **options)
    return block, (inputs(parallel, 1024)[0], build(device=parallel.device)), {}


def attention_kernels(counts):
    return Counter(name for name in counts.kernels if "Attention" in name)


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "cp": 2}], ids=["one", "tp2-cp2"])
def test_whole_blocks_take_the_sparse_operator(layout):
    build = partial(frame_causal_mask, 32, TOKENS // 32, window=4, keep_first=1)
    kernels = attention_kernels(counted(partial(masked, build=build, learned_sinks=True), **layout))
    assert set(kernels) == {"aclnnBlockSparseAttention", "aclnnBlockSparseAttentionGrad"}
    assert max(kernels.values()) <= 2  # one for each group of heads


def test_the_ring_skips_the_blocks_that_are_hidden():
    build = partial(frame_causal_mask, 32, TOKENS // 32, window=4)
    kernels = attention_kernels(counted(partial(masked, build=build), cp=4, **RING))
    assert kernels == {"aclnnBlockSparseAttention": 2, "aclnnBlockSparseAttentionGrad": 2}


def test_partial_blocks_are_tiled_without_a_wait():
    build = partial(neighborhood_mask, (6, 64, 128), (3, 64, 9), block_size=1024)
    kernels = attention_kernels(counted(partial(masked, build=build, causal=True)))
    assert kernels and all(name.startswith("aclnnFlashAttentionScore") for name in kernels)


def gated_with_sinks(parallel):
    options = {"output_gate": True, "learned_sinks": True, "rotary_dim": 32, "causal": True}
    block = TransformerLayer(1024, 8, 2816, rope=RotaryEmbedding(32), **options)
    x, table, _ = inputs(parallel, 1024)
    return block, (x, None, table[..., :32]), {}


def test_the_fused_operator_takes_the_sinks():
    kernels = attention_kernels(counted(gated_with_sinks))
    assert kernels == {"aclnnFlashAttentionScoreV3": 1, "aclnnFlashAttentionScoreGradV3": 1}


def test_the_ring_adds_the_sinks_afterwards():
    assert "aclnnLogAddExp" in counted(gated_with_sinks, cp=2, **RING).kernels
