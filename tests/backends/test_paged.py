import random
import warnings

import pytest
import torch

from mindspeed_mm.backends import (
    AttentionMask,
    FallbackWarning,
    PagedCache,
    PagedPlan,
    paged_attention,
    preferred_block_size,
)
from mindspeed_mm.backends import _paged as paged
from tests.backends.targets import HOPPER, TARGETS, Target, both, on
from tests.reference import attention_written_out

CPU = Target("cpu", torch.float32)
OLD_CUDA = Target("cuda", torch.float16, real=False, variant={"block_tables": False})
FA4 = Target("cuda", torch.float16, real=False, variant={"flash": "FA4"})
HAS_BLOCK_TABLES = torch.__version__ >= "2.13"

pytestmark = pytest.mark.filterwarnings("ignore:Every step of generation copies")


def generate(target, lengths, block_size, before=None, head_dim=8, shuffled=True, chunk=40):
    """Feed sequences in random chunks, and compare each token with the whole sequence's result."""
    rng = random.Random(0)
    counts = [-(-length // block_size) for length in lengths]
    free = list(range(sum(counts) + 2))
    if shuffled:
        rng.shuffle(free)
    cache = PagedCache(len(free), block_size, 2, head_dim, dtype=target.dtype, device=target.device)
    if cache.keys.is_cpu:  # as memory that was never written may be
        cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
    tables = [[free.pop(0) for _ in range(count)] for count in counts]
    inputs = [target.inputs(n, n, 1, 6, 2, head_dim) for n in lengths]
    mask = AttentionMask(before=before, after=0)
    expected = [attention_written_out(*tensors, mask, 0.2) for tensors in inputs]
    done = [0] * len(lengths)
    while waiting := [i for i, length in enumerate(lengths) if done[i] < length]:
        rng.shuffle(waiting)
        new = [min(rng.choice([1, 1, 1, 3, chunk]), lengths[i] - done[i]) for i in waiting]
        rows = {i: slice(done[i], done[i] + n) for i, n in zip(waiting, new, strict=True)}
        ends, blocks = [rows[i].stop for i in waiting], [tables[i] for i in waiting]
        plan = PagedPlan(new, ends, blocks, block_size=block_size, device=target.device)
        qkv = [torch.cat([inputs[i][part][rows[i], 0] for i in waiting]) for part in range(3)]
        wanted = torch.cat([expected[i][rows[i], 0] for i in waiting])
        for _layer in range(2):
            target.assert_close(
                paged_attention(*qkv, cache, plan, scale=0.2, before=before), wanted
            )
        for i in waiting:
            done[i] = rows[i].stop


@on([*TARGETS, FA4])
@pytest.mark.parametrize("before", [None, 5])
def test_decode_and_chunked_prefill_mix(target, before):
    generate(target, [1, 7, 20, 55, 90], block_size=4, before=before)


@on([CPU])
@pytest.mark.parametrize("lengths", [[100], [9, 30, 31, 50, 12, 70]])
def test_consecutive_blocks_and_small_batches(target, monkeypatch, lengths):
    monkeypatch.setattr(paged, "_CPU_BATCH_BYTES", 8000)
    generate(target, lengths, block_size=16, shuffled=False)


@on([*both("npu", torch.bfloat16), *both("cuda", torch.float16), OLD_CUDA, FA4])
@pytest.mark.parametrize("before", [None, 100])
def test_devices_read_the_preferred_blocks_in_place(target, before):
    generate(target, [3, 270], preferred_block_size(target.kind), before, head_dim=64, chunk=130)
    if not target.real and (HAS_BLOCK_TABLES or target.kind == "npu"):
        in_place = target not in (OLD_CUDA, FA4)
        assert {call.block_table is not None for call in target.calls} == {in_place}


@on([*both("cuda", torch.float16), HOPPER, OLD_CUDA])
@pytest.mark.parametrize("before", [None, 100, 1000])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_a_batch_decodes_long_sequences(target, kv_heads, before):
    """Few queries and many keys are where FlashAttention 2 splits the keys."""
    lengths, tables = [300, 520, 7], [[4, 0], [1, 5, 3], [2]]
    cache = PagedCache(6, 256, kv_heads, 64, dtype=target.dtype, device=target.device)
    cache.keys.normal_(), cache.values.normal_()
    plan = PagedPlan([1] * 3, lengths, tables, block_size=256, device=target.device)
    q, k, v = (target.randn(3, heads, 64) for heads in (4, kv_heads, kv_heads))
    out = paged_attention(q, k, v, cache, plan, before=before)
    mask = AttentionMask(before=before, after=0)
    for row, (length, table) in enumerate(zip(lengths, tables, strict=True)):
        stored = (x[table].flatten(0, 1)[:length, None] for x in (cache.keys, cache.values))
        target.assert_close(
            out[row], attention_written_out(q[row][None, None], *stored, mask)[0, 0]
        )
    if not target.real:
        (call,) = target.calls
        assert call.op == "_flash_attention_forward"
        if HAS_BLOCK_TABLES and target is not OLD_CUDA:  # it may split where that is right
            assert (call.num_splits is None) == (kv_heads == 2 and before != 100)


@pytest.mark.parametrize(
    ("target", "block_size", "reason"),
    [
        (HOPPER, 256, None),
        (HOPPER, 16, "blocks hold 16 tokens. Use a multiple of 256"),
        (OLD_CUDA, 256, "came with torch 2.13"),
        (FA4, 256, "FA4"),
        (Target("cuda", torch.float32, real=False), 256, "torch.float32 heads of 8"),
    ],
    indirect=["target"],
)
def test_a_gpu_that_copies_the_cache_says_so_once(target, block_size, reason):
    if not HAS_BLOCK_TABLES and target.dtype != torch.float32:
        reason = "came with torch 2.13"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        generate(target, [5], block_size, chunk=1)
    assert [reason in str(warning.message) for warning in caught] == ([True] if reason else [])
    assert all(warning.filename == __file__ for warning in caught)


def test_a_rank_without_heads_and_a_step_without_tokens():
    for heads, new in ((0, [2]), (2, [])):
        cache = PagedCache(1, 4, heads, 8, dtype=torch.float32, device="cpu")
        plan = PagedPlan(new, new, [[0]] * len(new), block_size=4, device="cpu")
        x = torch.ones(sum(new), heads, 8)
        assert paged_attention(x, x, x, cache, plan).shape == x.shape


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        (([2], [2, 3], [[0]]), "1 counts of new tokens, 2 lengths"),
        (([2], [5], [[0]]), "length 5, in 1 blocks of 4"),
        (([2], [1], [[0]]), "adds 2 tokens to reach length 1"),
        (([2], [2], [[-1]]), "holds -1"),
        (([2], [2], [[3]]), "needs a cache of 4 blocks.*has 3"),
        (([3], [3], [[0]]), r"\[3, 2, 8\].*\[2, 2, 8\]"),
    ],
)
def test_wrong_plans_are_refused(sequences, message):
    cache, x = PagedCache(3, 4, 2, 8, dtype=torch.float32, device="cpu"), torch.ones(2, 2, 8)
    with pytest.raises(ValueError, match=message):
        paged_attention(x, x, x, cache, PagedPlan(*sequences, block_size=4, device="cpu"))
