"""The NPU's stand-in refuses what the vendor's pages forbid, and our calls keep within that."""

import pytest
import torch

from mindspeed_mm.backends import AttentionMask, PagedCache, PagedPlan, paged_attention
from mindspeed_mm.backends.npu import _paged as paged
from tests.backends.targets import Target, both, on
from tests.reference import attention_written_out

NPU = Target("npu", torch.float16, real=False)
COMPRESSED = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def attend_after_a_shared_prefix(target, new_tokens, before=None):
    """Each sequence has the same two full blocks, and then one of its own."""
    count = len(new_tokens)
    cache = PagedCache(2 + count, 128, 1, 64, dtype=target.dtype, device=target.device)
    prefix = [target.randn(256, 1, 64) for _ in "kv"]
    cache.write(torch.arange(256, device=target.device), *prefix)
    tables = [[0, 1, 2 + index] for index in range(count)]
    lengths = [256 + new for new in new_tokens]
    plan = PagedPlan(new_tokens, lengths, tables, block_size=128, device=target.device)
    qkv = [target.randn(sum(new_tokens), heads, 64) for heads in (2, 1, 1)]
    outs = paged_attention(*qkv, cache, plan, before=before).split(new_tokens)
    for out, q, *own in zip(outs, *(x.split(new_tokens) for x in qkv), strict=True):
        k, v = (torch.cat(parts)[:, None] for parts in zip(prefix, own, strict=True))
        expected = attention_written_out(q[:, None], k, v, AttentionMask(None, before, 0))
        target.assert_close(out, expected[:, 0])


@on(both("npu", torch.float16))
@pytest.mark.parametrize("before", [None, 20])
def test_sequences_that_share_blocks_take_several_calls(target, before):
    attend_after_a_shared_prefix(target, [1, 5, 1, 2, 3], before)
    if not target.real:  # seven blocks hold two sequences of three
        assert [call.actual_seq_lengths for call in target.calls] == [[1, 6], [1, 3], [3]]


@on([NPU])
def test_a_call_has_no_more_sequences_than_the_operator_takes(target, monkeypatch):
    monkeypatch.setattr(paged, "_MAX_PAGED_SEQUENCES", 1)
    attend_after_a_shared_prefix(target, [1, 2, 1, 1])
    assert [call.actual_seq_lengths for call in target.calls] == [[1], [2], [1], [1]]


@on([NPU])
def test_a_sequence_too_long_to_decode_in_place_is_gathered(target, monkeypatch):
    monkeypatch.setattr(paged, "_MAX_DECODED_KEYS", 256)
    attend_after_a_shared_prefix(target, [1, 2])
    assert {call.op for call in target.calls} == {"npu_fusion_attention"}


def int32(rows):
    return torch.tensor(rows, dtype=torch.int32)


@on([NPU])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actual_seq_lengths_kv": [129, 5]}, "3 blocks, more than the cache"),
        ({"actual_seq_lengths_kv": [262_145, 5]}, "at most 262144 keys"),
        ({"actual_seq_lengths": [2] * 4097, "actual_seq_lengths_kv": [1] * 4097}, "at most 4096"),
        ({"actual_seq_lengths": [1, 1]}, "cumulative"),
        ({"block_table": int32([[0, 1], [2, 0]])}, "outside the cache"),
        ({"atten_mask": None}, "needs a mask"),
        ({"atten_mask": COMPRESSED.T}, "True above the diagonal"),
    ],
)
def test_the_paged_stand_in_refuses(target, change, message):
    q, cache = target.randn(2, 1, 64), target.randn(2, 128, 64)
    call = {"input_layout": "TND", "block_size": 128, "block_table": int32([[0, 1], [1, 0]])}
    call |= {"actual_seq_lengths": [1, 2], "actual_seq_lengths_kv": [3, 5]}
    call |= {"atten_mask": COMPRESSED, "sparse_mode": 3}
    torch.ops.npu.npu_fused_infer_attention_score(q, cache, cache, **call)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.npu.npu_fused_infer_attention_score(q, cache, cache, **call | change)


@on([NPU])
@pytest.mark.parametrize(
    ("tokens", "change", "message"),
    [
        (4, {"actual_seq_kvlen": [4]}, "equally long"),
        (4, {"actual_seq_qlen": [3, 4]}, "every row must see a key"),
        (4, {"sparse_mode": 9}, "sparse_mode is 9"),
        (4, {"softmax_layout": "NTD"}, "empty or TND"),
        (1025, {"actual_seq_kvlen": range(1, 1026)}, "at most 1024 sequences"),
        (2**20 + 1, {}, "at most 1M packed tokens"),
    ],
)
def test_the_packed_stand_in_refuses(target, tokens, change, message):
    x = target.randn(1, 1, 8).expand(tokens, 1, 8)
    call = {"actual_seq_qlen": [2, tokens], "actual_seq_kvlen": [2, tokens]}
    call |= {"atten_mask": COMPRESSED, "sparse_mode": 3}
    with pytest.raises(RuntimeError, match=message):
        torch.ops.npu.npu_fusion_attention(x, x, x, 1, "TND", **call | change)
