import random

import pytest
import torch

from mindspeed_mm.backends import (
    AttentionMask,
    PagedCache,
    PagedPlan,
    paged,
    paged_attention,
    preferred_block_size,
)
from tests.backends.targets import TARGETS, Target, both, on
from tests.reference import attention_written_out

CPU = Target("cpu", torch.float32)
OLD_CUDA = Target("cuda", torch.float16, real=False, variant={"block_tables": False})
FA4 = Target("cuda", torch.float16, real=False, variant={"flash": "FA4"})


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
    if not target.real:
        in_place = target not in (OLD_CUDA, FA4)
        assert {call.block_table is not None for call in target.calls} == {in_place}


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
