"""Streams that each rank joins locally give what their whole concatenation gives."""

import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.models.common.diffusion import SingleStreamBlock
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.streams import JoinedStreams
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing import run_ranks


def compare(parallel, lengths, mask_rows):
    alone = ParallelContext.single_device(params_dtype=torch.float64)
    rope, total = RotaryEmbedding(4), sum(lengths)
    whole = SingleStreamBlock(8, 2, 12, rope=rope, parallel=alone)
    for parameter in whole.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    block = SingleStreamBlock(8, 2, 12, rope=rope)
    block.load_state_dict(whole.state_dict())
    x, upstream = torch.randn(2, total, 2, 8).double()
    condition, table = torch.randn(2, 8).double(), rope.table(torch.arange(total), torch.float64)
    mask = torch.rand(2, *mask_rows, total) < 0.3
    expected = whole(x, condition, table, mask=mask)
    expected.backward(upstream)

    cuts = [parallel.partition(length) for length in lengths]
    streams = JoinedStreams(*cuts)
    tokens = [parallel.split_sequence(part, 0) for part in x.split(lengths)]
    tables = [parallel.split_sequence(part, 0, over="cp") for part in table.split(lengths)]

    def run(table, mask):
        out = block(streams.join(*tokens), condition, table, mask=mask, partition=streams.partition)
        return torch.cat([parallel.gather_sequence(part, 0) for part in streams.split(out)])

    actual = run(streams.join_tables(*tables), streams.reorder_mask(mask))
    actual.backward(upstream)
    parallel.reduce_gradients(block)
    assert_close(actual, expected)
    assert_close(block.attn.q_norm.weight.grad, whole.attn.q_norm.weight.grad)
    assert not torch.allclose(run(torch.cat(tables), streams.reorder_mask(mask)), expected)
    assert not torch.allclose(run(streams.join_tables(*tables), mask), expected)

    with pytest.raises(ValueError, match="stream at index 0 has"):
        streams.join(*x.split(lengths))
    with pytest.raises(ValueError, match=r"table at index 0 covers .* over='cp'"):
        streams.join_tables(*table.split(lengths))
    with pytest.raises(ValueError, match="Split before you gather"):
        streams.split(x)
    with pytest.raises(ValueError, match="never sharded"):
        streams.reorder_mask(mask[..., :2])
    with pytest.raises(ValueError, match="1 tensors for"):
        streams.join(tokens[0])
    with pytest.raises(ValueError, match=r"JoinedStreams\.join_tables"):
        run(table, None)


@pytest.mark.parametrize(
    ("lengths", "mask_rows"), [((5, 7), ()), ((3, 9, 6), (18,))], ids=["padding", "three-streams"]
)
def test_a_single_stream_block_on_joined_streams(lengths, mask_rows):
    run_ranks(compare, lengths, mask_rows, tp=2, cp=2, params_dtype=torch.float64)
