"""The functions of `communications` and `checkpoint` that only ported models call."""

import pytest
import torch
from torch import nn

from mindspeed_mm.models.common import communications as comm
from mindspeed_mm.models.common.checkpoint import auto_grad_checkpoint, set_grad_checkpoint
from mindspeed_mm.testing import run_ranks
from tests.recorded.inputs import normal


def test_each_packed_sequence_is_sharded():
    def check(parallel):
        lengths, group = [7, 1, 0, 5], parallel.cp_pg
        full, upstream = (normal(2, 13, 3, seed=seed).double() for seed in range(2))
        x = full.clone().requires_grad_()
        own = comm.split_each_sequence_in_packed_tensor(x, group, lengths, dim=1)
        chunks = [each.tensor_split(3, 1)[parallel.cp_rank] for each in full.split(lengths, 1)]
        assert own.equal(torch.cat(chunks, 1))
        sizes = comm.cal_split_sizes_multi(lengths, 3)
        output = comm.gather_sequence_chunks_to_packed_tensor(own.sin(), sizes, group, dim=1)
        output.backward(upstream)
        torch.testing.assert_close((output, x.grad), (full.sin(), upstream * full.cos()))
        with pytest.raises(ValueError, match=r"\[0, 7, 13\] must add up to 13"):
            comm.split_each_sequence_in_packed_tensor(x, group, [0, 7, 13], dim=1)

    run_ranks(check, cp=3)


def test_tensors_of_any_shapes_are_collected():
    def check(parallel):
        rank, group = parallel.cp_rank, parallel.cp_pg
        tensors = [normal(*shape).requires_grad_() for shape in [(2, 3), (0, 4), (5,)]]
        collected = comm.collect_tensors_across_ranks(tensors[rank], group)
        torch.testing.assert_close(collected, tensors)
        sum((rank + 1) * x.sum() for x in collected).backward()
        assert (tensors[rank].grad == 6).all()

        ranks = [torch.tensor(each) for each in range(3)]
        for dynamic in (False, True):
            lists = comm.collect_tensors_across_ranks((None, ranks[rank]), group, dynamic)
            assert lists == [[None] * 3, ranks]
        with pytest.raises(ValueError, match="Only the shapes may differ"):
            comm.collect_tensors_across_ranks(torch.ones(1) if rank else ranks[0], group)

    run_ranks(check, cp=3)


def test_the_first_rank_leaves_room_for_the_causal_padding():
    def check(parallel):
        video, group = torch.arange(9).view(1, 1, 9), parallel.cp_pg
        frames = [comm.split_tensor(video, group, rank, first_padding=3) for rank in range(3)]
        assert [x.flatten().tolist() for x in frames] == [[0], [1, 2, 3, 4], [5, 6, 7, 8]]
        with pytest.raises(ValueError, match="first_padding=9 must be from 0 to 6"):
            comm.split_tensor(video, group, 0, first_padding=9)

    run_ranks(check, cp=3)


@pytest.mark.parametrize(("marked", "calls"), [(None, 2), (True, 2), (False, 1)])
@pytest.mark.parametrize("is_list", [False, True])
def test_marked_modules_are_recomputed(marked, calls, is_list):
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), []
    module, x = model if is_list else model[0], normal(4, 3)
    (expected,) = torch.autograd.grad(module(x).square().sum(), model[0].weight)
    model[0].register_forward_pre_hook(lambda *_: seen.append(1))
    if marked is not None:
        set_grad_checkpoint(model, gc_step=2)
        module.grad_checkpointing = marked
    auto_grad_checkpoint(module, x, use_reentrant=False).square().sum().backward()
    assert len(seen) == calls and model[0].weight.grad.equal(expected)


def test_float32_attention_is_refused():
    with pytest.raises(ValueError, match="use_fp32_attention=True is not implemented"):
        set_grad_checkpoint(nn.Tanh(), use_fp32_attention=True)
