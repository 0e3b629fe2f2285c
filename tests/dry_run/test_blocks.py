"""What blocks at real sizes ask of an NPU and of HCCL, forward plus backward, in bfloat16."""

from collections import Counter
from functools import partial

import pytest
import torch

from mindspeed_mm.models.common.attention import MultiHeadSparseAttentionSBH
from mindspeed_mm.models.common.diffusion import DiTBlock, DualStreamBlock, SingleStreamBlock
from mindspeed_mm.models.common.lora import add_lora
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import recompute
from tests.attention.cases import RING
from tests.dry_run import counting, run_dry

TOKENS, TEXT, HEAD_DIM = 49_152, 512, 128


def inputs(parallel, width):
    """Return this rank's tokens, a rotary table for them, and a maker of further inputs."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=parallel.device)

    def leaf(*shape):
        return empty(*shape).requires_grad_()

    x = leaf(TOKENS // parallel.tp_size // parallel.cp_size, 1, width)
    return x, empty(TOKENS // parallel.cp_size, 1, 2, HEAD_DIM, dtype=torch.float32), leaf


def wan(parallel, heads=8, inner=2816, **options):
    width, rope = heads * HEAD_DIM, RotaryEmbedding((44, 42, 42), interleaved=True)
    norm = {"qk_norm": "rmsnorm", "qk_norm_across_heads": True}
    block = DiTBlock(width, heads, inner, **norm, rope=rope, **options)
    x, table, leaf = inputs(parallel, width)
    added = {"added_key": leaf(257, 1, width)} if options else {}
    return block, (x, leaf(TEXT, 1, width), leaf(1, 6, width), table), added


def wan_with_lora(parallel):
    block, *rest = wan(parallel)
    add_lora(block)
    return block, *rest


def dual_stream(parallel):
    x, table, leaf = inputs(parallel, 1024)
    block = DualStreamBlock(1024, 8, 4096, rope=RotaryEmbedding(HEAD_DIM, interleaved=True))
    text = parallel.partition(TEXT)
    return block, (x, leaf(text.sizes[0], 1, 1024), leaf(1, 1024), table), {"text_partition": text}


def single_stream(parallel):
    x, table, leaf = inputs(parallel, 1024)
    block = SingleStreamBlock(1024, 8, 4096, rope=RotaryEmbedding(HEAD_DIM, interleaved=True))
    return block, (x, leaf(1, 1024), table), {}


def sparse(parallel):
    layer = MultiHeadSparseAttentionSBH(1024, None, 8, 1024, sparse1d=True, sparse_n=4)
    return layer, inputs(parallel, 1024)[:1], {}


def decoder(parallel):
    x, table, _ = inputs(parallel, 1024)
    options = {"causal": True, "fused_qkv": True, "rope": RotaryEmbedding(HEAD_DIM)}
    block = TransformerLayer(1024, 8, 2816, activation_fn="swiglu", **options)
    return block, (x, None, table), {}


def count_a_step(parallel, build, call=lambda block, *args, **options: block(*args, **options)):
    """Count the second step. The first forms communicators and compares the layers' structure."""
    with torch.device("meta"):
        block, args, options = build(parallel)
    block.to_empty(device=parallel.device)
    leaves = [*block.parameters(), *args, *options.values()]
    leaves = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    for _ in range(2):
        with counting() as counts:
            out = call(block, *args, **options, partition=parallel.partition(TOKENS))
            outs = [out] if torch.is_tensor(out) else out
            torch.autograd.grad(outs, leaves, [torch.empty_like(y) for y in outs])
    return counts


def counted(*args, **layout):
    every_rank = run_dry(count_a_step, *args, **layout, params_dtype=torch.bfloat16)
    for counts in every_rank:
        assert counts.host_messages == counts.device_waits == counts.fallbacks == []
        assert "HcclAlltoAllV" not in counts.collectives
    return max(every_rank, key=lambda counts: len(counts.kernels))


@pytest.mark.parametrize(
    ("layout", "collectives", "overlapped", "kernels"),
    [
        ({}, {}, 0, 120),
        ({"tp": 4}, {"HcclAllGather": 12, "HcclReduceScatter": 12, "HcclAllReduce": 8}, 24, 345),
        ({"cp": 4}, {"HcclAlltoAll": 16}, 16, 220),
        ({"cp": 4, **RING}, {"HcclBatchSendRecv": 20}, 18, 300),
    ],
    ids=["one", "tp4", "cp4", "ring4"],
)
def test_a_wan_block(layout, collectives, overlapped, kernels):
    counts = counted(wan, **layout)
    assert Counter(counts.collectives) == collectives
    assert len(counts.overlapped_collectives) >= overlapped
    assert len(counts.kernels) <= kernels


def test_a_checkpointed_wan_14b_block_on_eight_tensor_parallel_ranks():
    build = partial(wan, heads=40, inner=13_824)
    counts = counted(build, partial(recompute, keep_attention=False), tp=8)
    assert len(counts.collectives) <= 60


@pytest.mark.parametrize("layout", [{"tp": 4}, {"cp": 4}], ids=["tp4", "cp4"])
@pytest.mark.parametrize(
    "build",
    [wan_with_lora, partial(wan, added_key_dim=1024), dual_stream, single_stream, sparse, decoder],
    ids=["lora", "added-key", "joint", "single-stream", "sparse", "decoder"],
)
def test_every_kind_of_attention_overlaps(build, layout):
    counts = counted(build, **layout)
    assert len(counts.overlapped_collectives) >= (14 if "cp" in layout else 5)


def test_a_causal_ring_deals_its_tokens_by_sends_and_receives():
    assert set(counted(decoder, cp=4, **RING).collectives) == {"HcclBatchSendRecv"}


@pytest.mark.parametrize("layout", [{}, {"tp": 4}], ids=["one", "tp4"])
def test_swiglu_reads_the_product_where_it_lies(layout):
    kernels = counted(decoder, **layout).kernels
    before = [kernels[i - 1] for i, name in enumerate(kernels) if name == "aclnnSwiGlu"]
    assert before and set(before) <= {"aclnnAddmm", "aclnnMm"}
