"""What a Wan block asks of a GPU, and that the instrument counts right."""

import pytest
import torch
import torch.distributed as dist

from mindspeed_mm.models.common.diffusion import DiTBlock
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from tests.attention.cases import RING
from tests.cuda_counts import Counts, pretend_gpu

CUDNN = "_scaled_dot_product_cudnn_attention"


def count_wan_block(**layout):
    """Count forward plus backward for 8 heads of 128, 49,152 tokens and 512 of text."""
    with pretend_gpu(**layout) as parallel:
        rope = RotaryEmbedding((44, 42, 42), interleaved=True)
        norm = {"qk_norm": "rmsnorm", "qk_norm_across_heads": True}
        block = DiTBlock(1024, 8, 4096, **norm, rope=rope, parallel=parallel)
        x, text, modulation = (
            torch.empty(shape, dtype=torch.bfloat16)
            for shape in ((49152, 1, 1024), (512, 1, 1024), (1, 6, 1024))
        )
        x = parallel.split_sequence(x, 0).requires_grad_()
        table = parallel.split_sequence(rope.grid_table((48, 32, 32)), 0, over="cp")
        with Counts() as counts:
            out = block(x, text, modulation, table, partition=parallel.partition(49152))
            out.backward(torch.empty_like(out))
    return counts


def test_a_wan_block_on_one_gpu():
    counts = count_wan_block()
    assert counts.operators[CUDNN] == counts.operators[f"{CUDNN}_backward"] == 2
    assert counts.matmuls == 10 * 3 - 2  # the text needs no gradient
    assert counts.launches <= 114
    assert counts.elementwise_bytes <= 20.1e9
    assert not counts.collectives and counts.reads == 0


@pytest.mark.parametrize(
    ("layout", "collectives", "launches"),
    [
        (
            {"tensor_model_parallel_size": 4},
            {"all_gather": 12, "reduce_scatter": 12, "all_reduce": 8},
            345,
        ),
        ({"context_parallel_size": 4}, {"all_to_all": 16}, 220),
        ({"context_parallel_size": 4, **RING}, {"send": 20, "receive": 20}, 300),
    ],
    ids=["tp4", "cp4", "ring4"],
)
def test_a_wan_block_on_four_gpus(layout, collectives, launches):
    counts = count_wan_block(**layout)
    assert counts.operators[CUDNN] == counts.operators[f"{CUDNN}_backward"] >= 2
    assert counts.collectives == collectives
    assert counts.launches <= launches
    assert counts.reads == 0


def test_launches_bytes_and_reads():
    with pretend_gpu():
        x, row = torch.empty(100, 10), torch.empty(10)
        with Counts() as counts:
            total = (x + row.expand(100, 10)).T @ x
            torch.empty_like(x).copy_(x)
            torch.ones(3, device="cpu").sum().item()
            total[0, 0].item(), row.tolist()
    assert counts.operators == {"add": 1, "mm": 1, "copy_": 1}
    assert counts.elementwise_bytes == 4 * (2010 + 2000)
    assert counts.reads == 2


@pytest.mark.parametrize("sizes", [None, [3, 1]])
def test_collectives_by_kind(sizes):
    functional = torch.ops._c10d_functional
    with pretend_gpu(context_parallel_size=2) as parallel, Counts() as counts:
        x, group = torch.empty(4, 8), parallel.groups.cp
        ops = [dist.P2POp(op, x, 1, group.process_group) for op in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        dist.all_reduce(x, group=group.process_group)
        dist.all_to_all_single(x, x, sizes, sizes, group.process_group, async_op=True).wait()
        functional.wait_tensor(
            functional.all_to_all_single(x, sizes or [], sizes or [], group.name)
        )
        assert functional.all_gather_into_tensor(x, 2, group.name).shape == (8, 8)
    exchange = "all_to_all_v" if sizes else "all_to_all"
    once = dict.fromkeys(("send", "receive", "all_reduce", "all_gather"), 1)
    assert counts.collectives == once | {exchange: 2}
    assert counts.launches == 0
