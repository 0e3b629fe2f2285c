"""A wrong call raises on every rank, and names the values."""

import pytest
import torch

from mindspeed_mm.models.common.attention import FlashAttention, ParallelAttention
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.parallel import ParallelContext, Partition, initialize_model_parallel
from mindspeed_mm.testing import run_ranks
from tests.attention.cases import HalfTurn


def layer(**options):
    return ParallelAttention(8, None, 4, 16, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_attention_heads": 3}, "hidden_size=16 must be a multiple of num_attention_heads=3"),
        ({"num_key_value_heads": 3}, "heads=4 must be a multiple of num_key_value_heads=3"),
        ({"use_qk_norm": True}, "needs a norm_type in .*, got None"),
        ({"fa_layout": "bhs"}, "fa_layout='bhs'"),
        ({"dropout": 1.5}, "dropout 1.5"),
        ({"sliding_window": 0}, "sliding_window=0"),
        ({"attention_type": "self"}, "attention_type='self'"),
    ],
)
def test_a_wrong_argument_is_refused_when_the_layer_is_built(options, message):
    sizes = {"query_dim": 8, "key_dim": None, "num_attention_heads": 4, "hidden_size": 16}
    with pytest.raises(ValueError, match=message):
        ParallelAttention(**sizes | options)


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="casual"):
        layer(casual=True)


def tokens(length=2, batch=2, width=8):
    return torch.randn(length, batch, width)


def hidden(*shape):
    return torch.zeros(shape, dtype=torch.bool)


# What the last rank alone does wrong; the others pass two tokens and nothing else.
ONE_RANK = {
    "batch": (lambda: {"query": tokens(batch=3)}, r"batch size differs .* \[2, 2, 2, 3\]"),
    "dtype": (lambda: {"query": tokens().double()}, "dtype differs .*float64"),
    "width": (lambda: {"query": tokens(width=7)}, r"\[2, 2, 7\].*query_dim=8"),
    "mask": (lambda: {"mask": hidden(2, 8)}, r"mask differs .*\[2, 8\]"),
    "layout": (lambda: {"input_layout": "hbs"}, "'hbs' must be"),
    "other layout": (lambda: {"input_layout": "bsh"}, "input_layout differs .*'sbh', 'bsh'"),
    "tuple": (lambda: {"query": (tokens(),)}, "query is a tuple"),
    "rope": (lambda: {"rotary_pos_emb": torch.ones(4, 1, 1, 4)}, "built without a rope"),
    "key": (lambda: {"key": tokens()}, "presence of a key"),
    "integers": (lambda: {"mask": hidden(2, 8).long()}, "int64.*attention_mask == 0"),
}


def test_a_wrong_call_on_one_rank_raises_on_all():
    def call(parallel):
        attention, last = layer(), torch.distributed.get_rank() == 3
        for wrong, message in ONE_RANK.values():
            with pytest.raises((ValueError, TypeError), match=message):
                attention(**{"query": tokens()} | (wrong() if last else {}))
        assert attention(tokens()).shape == (2, 2, 8)

    run_ranks(call, tp=2, cp=2, device="cpu", timeout=60)


def test_ranks_that_differ_in_keys_tables_or_heads_raise_before_they_exchange():
    def call(parallel):
        odd = torch.distributed.get_rank() == 3
        with pytest.raises(ValueError, match=r"key's dtype differs .*float64"):
            layer()(tokens(), tokens().double() if odd else tokens())
        with pytest.raises(ValueError, match="rotary tables differs"):
            layer(rope=HalfTurn())(tokens(), rotary_pos_emb=None if odd else torch.ones(4, 1, 1, 4))

        flash = FlashAttention(context_parallel=True)
        with pytest.raises(ValueError, match=r"query differs .*2 heads of 4.*6 heads of 4"):
            flash(*torch.randn(3, 2, 2, 6 if odd else 2, 4))
        with pytest.raises(ValueError, match=r"mask \[2, 4\].*mask \[2, 2\]"):
            flash(*torch.randn(3, 2, 2, 2, 4), hidden(2, 2 if odd else 4))
        heads = 2 + parallel.tp_rank  # TP ranks may differ
        out = flash(*torch.randn(3, 2, 2, heads, 4), hidden(2, heads, 4, 4))
        assert out.shape == (2, 2, 4 * heads)

    run_ranks(call, tp=2, cp=2, device="cpu", timeout=60)


EVERY_RANK = {
    "local mask": ({}, {"mask": hidden(2, 2)}, r"shape \[2, 2\].* 8 keys"),
    "mask heads": ({}, {"mask": hidden(2, 2, 8, 8)}, "4 heads"),
    "mask list": ({}, {"mask": [hidden(2, 8)]}, "mask is a list"),
    "documents": ({}, {"cu_seqlens": [0, 3, 7]}, r"cu_seqlens=\[0, 3, 7\].* 8 queries"),
    "table": (
        {"rope": HalfTurn()},
        {"rotary_pos_emb": torch.ones(8, 1, 1, 4)},
        "covers 8 .* has 4",
    ),
    "partition": (
        {},
        {"partition": Partition((3, 3, 3, 3))},
        "has 2 tokens here.* gives this rank 3",
    ),
    "runs": ({}, {"partition": Partition((2, 2, 2))}, "has 3 slices"),
    "fused": ({"is_qkv_concat": True}, {"key": tokens()}, "is_qkv_concat takes no key"),
    "no key": ({"whole_key": True}, {}, "needs a key"),
}


def test_arguments_that_do_not_fit_the_whole_sequence_raise():
    def call(parallel):
        for options, arguments, message in EVERY_RANK.values():
            with pytest.raises((ValueError, TypeError), match=message):
                layer(**options)(tokens(), **arguments)

    run_ranks(call, tp=2, cp=2, device="cpu", timeout=60)


def test_a_key_that_should_be_whole_but_is_cut_raises():
    def call(parallel):
        with pytest.raises(ValueError, match=r"key has the lengths \[3, 2\]"):
            layer(whole_key=True)(tokens(), parallel.split_sequence(tokens(5), 0))

    run_ranks(call, cp=2, device="cpu")


def test_ranks_with_different_seeds_cannot_drop_out():
    def call(parallel):
        attention = layer(dropout=0.1, attention_dropout=0.0)
        torch.manual_seed(parallel.cp_rank)
        with pytest.raises(ValueError, match="set_random_seed"):
            attention(tokens())

    run_ranks(call, cp=2, device="cpu")


def test_a_state_dict_of_another_size_raises():
    def load(parallel):
        other = ParallelAttention(8, None, 4, 24, parallel=ParallelContext.single_device())
        with pytest.raises(RuntimeError, match=r"proj_q.weight has shape \[24, 8\].*\[16, 8\]"):
            layer().load_state_dict(other.state_dict())

    run_ranks(load, tp=2)


def test_a_layer_that_was_built_before_the_groups_raises():
    def too_early():
        early, chosen = layer(), layer(parallel=ParallelContext.single_device())
        initialize_model_parallel(context_parallel_size=2, device="cpu")
        with pytest.raises(
            RuntimeError, match=r"built before initialize_model_parallel.*afterwards"
        ):
            early(tokens())
        assert chosen(tokens()).shape == (2, 2, 8)

    run_ranks(too_early, world_size=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotary_dim": 6}, "rotary_dim=6 must be an integer from 1 to the head size, 4"),
        ({"rotary_dim": 2.0}, "rotary_dim=2.0 must be an integer"),
        ({"rotary_dim": 2}, "rotary_dim=2 needs rope="),
        ({"rotary_dim": 2, "rope": RotaryEmbedding(4)}, r"Build it as RotaryEmbedding\(2\)"),
    ],
)
def test_a_rotary_dim_must_fit_the_head_and_the_rope(options, message):
    with pytest.raises(ValueError, match=message):
        ParallelAttention(8, None, 2, 8, **options, parallel=ParallelContext.single_device())


def test_sinks_and_gates_are_not_dropped_in_silence():
    alone, x = ParallelContext.single_device(), torch.randn(3, 1, 8)
    layer = ParallelAttention(8, None, 2, 8, learned_sinks=True, output_gate=True, parallel=alone)
    with pytest.raises(ValueError, match="A cache has no sinks"):
        layer(x, cache=object())
    layer.function_before_core_attention = lambda *_: [x.view(3, 1, 2, 4)] * 3
    with pytest.raises(ValueError, match="each must be followed by its gate, 8 in all"):
        layer(x)
    layer.core_attention_flash = FlashAttention(parallel=alone)
    with pytest.raises(ValueError, match="A FlashAttention has no sinks"):
        layer(x)
