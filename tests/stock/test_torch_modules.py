"""Models that are made of torch's own layers."""

import pytest
import torch
from torch import nn

from mindspeed_mm import parallelize, stock
from mindspeed_mm.testing import assert_matches_untouched, run_ranks
from tests.stock.pairs import assert_same, no_warning

WIDTH, HEADS, LENGTH = 12, 4, 7
PADDING = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [4]])
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def encoder(nested=False):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested)


@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"src_key_padding_mask": PADDING},
        {"mask": FUTURE, "is_causal": True},
        {"mask": FUTURE, "is_causal": True, "src_key_padding_mask": PADDING},
        {"mask": torch.stack([FUTURE.triu(1 + i) for i in range(2 * HEADS)])},
    ],
    ids=["plain", "padded", "causal", "both", "per head"],
)
def test_an_encoder_runs_sharded(masks):
    inputs = {"src": torch.randn(2, LENGTH, WIDTH), **masks}
    summary = assert_matches_untouched(encoder, inputs, dtype=torch.float64, cp=3)
    assert summary.sent_bytes and not summary.gathers_in_blocks


@pytest.mark.parametrize("need_weights", [False, True])
def test_cross_attention_gathers_only_to_return_its_weights(need_weights):
    query, key, value = (torch.randn(s, 2, d) for s, d in [(LENGTH, WIDTH), (4, 5), (4, 6)])
    summary = assert_matches_untouched(
        lambda: nn.MultiheadAttention(WIDTH, HEADS, bias=False, kdim=5, vdim=6),
        (query, key, value, None, need_weights),
        blocks=lambda model: [model],
        dtype=torch.float64,
        cp=3,
    )
    assert bool(summary.gathers_in_blocks) == need_weights


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_run_replicated_with_one_warning():
    @torch.no_grad()
    def check(_):
        model, x = encoder(nested=True).eval(), torch.randn(2, LENGTH, WIDTH)
        expected = model(x, src_key_padding_mask=PADDING)
        parallelize(model)
        with pytest.warns(stock.ReplicationWarning, match="TransformerEncoder ran replicated"):
            assert_same([model(x, src_key_padding_mask=PADDING)], [expected])
        with no_warning():
            model(x, src_key_padding_mask=PADDING)

    run_ranks(check, cp=3)


def test_a_block_that_takes_token_ids_warns():
    def check(_):
        model = nn.Sequential(nn.Embedding(9, WIDTH), nn.Linear(WIDTH, WIDTH))
        parallelize(model, blocks=[model])
        with pytest.warns(stock.ReplicationWarning, match="first input of its block Sequential"):
            model(torch.arange(LENGTH)[None])

    run_ranks(check, cp=3)


def test_a_full_graph_is_refused_with_a_remedy():
    def check(_):
        model, x = encoder().eval(), torch.randn(2, LENGTH, WIDTH)
        compiled = torch.compile(lambda x: x.tanh(), backend="eager", fullgraph=True)
        model.layers[0].activation = compiled
        parallelize(model)
        with pytest.raises(stock.ShardingError, match=r"EncoderLayer calls.*fullgraph.*replicate"):
            model(x)
        model.layers[0].activation = lambda x: compiled(stock.replicate(x))
        model(x)

    run_ranks(check, cp=2)


def test_the_compiler_does_not_trace_the_rules():
    def check(_):
        model, graphs = encoder().eval(), []
        model.layers[0].activation = torch.compile(
            lambda x: x - x.mean(1, keepdim=True), backend=lambda g, _: graphs.append(g) or g
        )
        parallelize(model)(torch.randn(2, LENGTH, WIDTH))
        assert not graphs

    run_ranks(check, cp=2)
