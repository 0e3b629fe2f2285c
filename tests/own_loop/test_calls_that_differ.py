"""A layer's call that is wrong on one rank, or whose replicated inputs differ, raises on all."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from mindspeed_mm.models.common.attention import (
    FlashAttention,
    JointAttention,
    MultiHeadSparseAttentionSBH,
    ParallelAttention,
)
from mindspeed_mm.models.common.diffusion import DiTBlock, DualStreamBlock, SingleStreamBlock
from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.models.common.merging import PatchMerger
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.testing import run_ranks

LAYOUTS = {"cp2": {"cp": 2}, "tp2": {"tp": 2}, "tp2-no-sp": {"tp": 2, "sequence_parallel": False}}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def cases(parallel):
    """Return each layer's builder, a right call, and which of its arguments all ranks share."""
    torch.manual_seed(0)
    rope, split = RotaryEmbedding(4), partial(parallel.split_sequence, dim=0)
    x, text, condition = split(torch.randn(7, 2, 8)), torch.randn(3, 2, 8), torch.randn(2, 8)
    mask, both = (torch.arange(n) >= torch.tensor([[n], [n - 2]]) for n in (7, 10))
    own = {"mask": mask, "rotary_pos_emb": split(rope.table(torch.arange(7)), over="cp")}
    wan = {"text": text, "modulation": torch.randn(2, 6, 8), "added_key": text + 1}
    sizes, sparse = (8, None, 2, 8), {"sparse1d": True, "sparse_n": 2}
    found = [
        (partial(TransformerLayer, 8, 2, 12, rope=rope), {"x": x, **own}, ["mask"]),
        (partial(ParallelAttention, *sizes, whole_key=True), {"query": x, "key": text}, ["key"]),
        (
            partial(MultiHeadSparseAttentionSBH, *sizes, **sparse),
            {"query": x, "mask": mask, "frames": 7, "height": 1, "width": 1},
            ["mask"],
        ),
        (
            partial(JointAttention, 8, 2, whole_text=True),
            {"image": x, "text": text, "mask": both},
            ["text", "mask"],
        ),
        (
            partial(DiTBlock, 8, 2, 12, added_key_dim=8, rope=rope),
            {"x": x, **wan, **own},
            [*wan, "mask"],
        ),
        (
            partial(DualStreamBlock, 8, 2, 12),
            {"image": x, "text": split(text), "condition": condition, "mask": both},
            ["condition", "mask"],
        ),
        (
            partial(SingleStreamBlock, 8, 2, 12, rope=rope),
            {"x": x, "condition": condition, **own},
            ["condition", "mask"],
        ),
        (partial(Dropout, 0.5), {"x": x}, []),
    ]
    if parallel.cp_size > 1:
        heads = dict.fromkeys(("query", "key", "value"), x.unflatten(2, (2, 4)))
        flash = partial(FlashAttention, context_parallel=True)
        found.append((flash, heads | {"attention_mask": mask}, ["attention_mask"]))
    elif parallel.sequence_parallel:
        found.append((partial(FeedForward, 8), {"hidden_states": x}, []))
        found.append((partial(ColumnParallelLinear, 8, 6), {"x": x}, []))
        found.append((partial(PatchMerger, 8, 6, 1), {"x": x}, []))
    return found


def mistakes(arguments):
    yield arguments | {"bogus": 1}, "bogus"
    yield dict(list(arguments.items())[1:]), "missing 1 required"
    for name, value in arguments.items():
        yield arguments | {name: value[..., :-1] if torch.is_tensor(value) else value + 1}, None
        yield arguments | {name: "nonsense"}, None


@layouts
def test_any_bad_argument_on_one_rank_raises_on_all(layout):
    def program(parallel):
        for build, arguments, _ in cases(parallel):
            for wrong, words in mistakes(arguments):
                layer = build()
                with pytest.raises(Exception, match=words) as caught:
                    layer(**wrong if dist.get_rank() == 1 else arguments)
                told = [None, None]
                dist.all_gather_object(told, str(caught.value))
                assert told[0].endswith(told[1])
            layer(**arguments)

    run_ranks(program, **layout, timeout=120)


def test_a_transformer_layer_goes_on_as_torchs_after_a_wrong_width_on_one_rank():
    def program(parallel):
        theirs = torch.nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", 1e-6, norm_first=True)
        layer, x = TransformerLayer(8, 2, 12, fused_qkv=True), torch.randn(7, 2, 8).double()
        names = {
            "self_attn.in_proj_": "attn.proj_qkv.",
            "self_attn.out_proj": "attn.proj_out",
            "linear1": "mlp.net.0.proj",
            "linear2": "mlp.net.2",
        }
        state = theirs.double().state_dict()
        for old, new in names.items():
            state = {key.replace(old, new): value for key, value in state.items()}
        layer.load_state_dict(state)
        mine = parallel.split_sequence(x, 0)
        for _ in range(3):
            with pytest.raises((RuntimeError, ValueError), match=r"\b7\b"):
                layer(mine[..., :7] if dist.get_rank() else mine)
            assert_close(layer(mine), parallel.split_sequence(theirs(x), 0))

    run_ranks(program, tp=2, params_dtype=torch.float64, timeout=120)


@layouts
def test_replicated_inputs_that_differ_are_named(layout):
    def program(parallel):
        for build, arguments, shared in cases(parallel):
            for name in shared:
                mine = arguments[name].flip(0) if dist.get_rank() else arguments[name]
                with pytest.raises(ValueError, match=f"input {name} differs .* seed .* loader"):
                    build()(**arguments | {name: mine})

    run_ranks(program, **layout, timeout=120)


def test_settings_positions_and_tokens_that_tensor_parallel_ranks_share():
    def program(parallel):
        rank, rope, x = dist.get_rank(), RotaryEmbedding(4), torch.randn(4, 2, 8)
        with pytest.raises(ValueError, match=r"causal differs .*False on rank 0, but True"):
            TransformerLayer(8, 2, 12, causal=rank == 1)(x)
        layer = TransformerLayer(8, 2, 12, rope=rope)
        with pytest.raises(ValueError, match="rotary_pos_emb of the query differs"):
            layer(x, None, rope.table(torch.arange(4) + rank))
        with pytest.raises(ValueError, match="cu_seqlens differs"):
            layer(x, cu_seqlens=torch.tensor([0, 1 + rank, 4]))
        with pytest.raises(ValueError, match="input query differs"):
            layer(x.roll(rank, 1))

    run_ranks(program, tp=2, sequence_parallel=False)


@pytest.mark.parametrize(("layout", "messages"), [("cp2", 1), ("tp2-no-sp", 0)])
def test_a_blocks_messages_in_the_steady_state(layout, messages):
    def program(parallel):
        for build, arguments, _ in cases(parallel)[4:7]:
            block, cuts = build(), {"partition": parallel.partition(7)}
            if isinstance(block, DualStreamBlock):
                cuts["text_partition"] = parallel.partition(3)
            block(**arguments), block(**arguments)
            with mock.patch.object(
                parallel, "gather_reports", wraps=parallel.gather_reports
            ) as spy:
                assert_close(block(**arguments), block(**arguments, **cuts))
            assert spy.call_count == messages

    run_ranks(program, **LAYOUTS[layout])


def test_a_wrong_dim_on_one_rank_of_a_gather():
    def program(parallel):
        with pytest.raises(IndexError):
            parallel.gather_sequence(torch.ones(3, 2), 5 * dist.get_rank())

    run_ranks(program, cp=2)
