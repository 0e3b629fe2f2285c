"""The names, keys and shapes that ported code relies on."""

import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.backends import AttentionMask
from mindspeed_mm.models.common.attention import AttnType, FlashAttention, ParallelAttention
from mindspeed_mm.models.common.communications import all_to_all
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing import run_ranks
from tests.attention.cases import RING
from tests.reference import attention_written_out


def shapes(layer):
    return {name: list(tensor.shape) for name, tensor in layer.state_dict().items()}


def test_the_state_dict_of_one_rank():
    def check(parallel):
        norm = {"use_qk_norm": True, "norm_type": "layernorm"}
        layer = ParallelAttention(6, 10, 4, 16, True, False, False, True, **norm)
        assert shapes(layer) == {
            "proj_q.weight": [8, 6],
            "proj_q.bias": [8],
            "proj_k.weight": [8, 10],
            "proj_v.weight": [8, 10],
            "proj_out.weight": [6, 8],
            "proj_out.bias": [6],
            **{f"{x}_norm.{kind}": [4] for x in "qk" for kind in ("weight", "bias")},
        }
        assert {p.dtype for p in layer.parameters()} == {torch.bfloat16}
        layer.load_state_dict(layer.state_dict() | {"proj_q._extra_state": None}, strict=True)
        cross = ParallelAttention(
            6, 10, 4, 16, attention_type=AttnType.cross_attn, is_kv_concat=True
        )
        assert shapes(cross)["proj_kv.weight"] == [16, 10]

    run_ranks(check, tp=2, params_dtype=torch.bfloat16)


def test_a_fused_shard_holds_its_q_rows_then_its_k_rows_then_its_v_rows():
    def rows(parallel):
        layer = ParallelAttention(1, None, 2, 4, is_qkv_concat=True)
        whole = {
            "proj_qkv.weight": torch.arange(12.0)[:, None],
            "proj_out.weight": torch.ones(1, 4),
        }
        torch.nn.Sequential(layer).load_state_dict({f"0.{k}": v for k, v in whole.items()})
        return layer.proj_qkv.weight.flatten().tolist()

    assert run_ranks(rows, tp=2) == [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]]


def test_the_stages_hold_a_chunk_of_tokens_and_a_block_of_heads():
    def check(parallel):
        layer = ParallelAttention(6, None, 4, 20)
        q, k, v = layer.function_before_core_attention(torch.randn(3, 2, 6))
        assert q.shape == k.shape == v.shape == (6, 2, 2, 5)
        assert (layer.head_dim, layer.num_attention_heads_per_partition, layer.cp_size) == (5, 2, 2)
        out = layer.core_attention_flash(q, k, v, None)
        assert out.shape == (6, 2, 10)
        assert layer.function_after_core_attention(out, "bsh").shape == (2, 3, 6)

    run_ranks(check, tp=2, cp=2, device="cpu")


def test_a_layer_on_one_device_can_be_pickled_and_scales_as_told(tmp_path):
    layer = ParallelAttention(
        4, None, 2, 8, softmax_scale=0.0, parallel=ParallelContext.single_device()
    )
    torch.save(layer, tmp_path / "layer.pt")
    out = torch.load(tmp_path / "layer.pt", weights_only=False)(torch.randn(5, 1, 4))
    assert_close(out, out[:1].expand_as(out))  # every query weighs all keys alike


@pytest.mark.parametrize("fa_layout", ["sbh", "bsnd", "bnsd", "tnd"])
def test_flash_attention_takes_heads_and_returns_features(fa_layout):
    q, (k, v) = torch.randn(5, 2, 4, 8).double(), torch.randn(2, 7, 2, 2, 8).double()
    mask = torch.rand(2, 1, 5, 7) < 0.3
    expected = attention_written_out(q, k, v, AttentionMask(mask), scale=0.7).flatten(2)
    assert_close(FlashAttention(0.7, fa_layout=fa_layout)(q, k, v, mask), expected)


@pytest.mark.parametrize("way", ["by hand", "asked", "ring"])
def test_flash_attention_over_context_parallel_ranks(way):
    def check(parallel):
        whole = torch.randn(3, 7, 2, 4, 8).double()
        qkv = parallel.split_sequence(whole, 1).unbind()
        if way == "by hand":
            out = FlashAttention(causal=True)(*(all_to_all(x, parallel.cp_pg, 2, 0) for x in qkv))
            out = all_to_all(out, parallel.cp_pg, 0, 2)
        else:
            out = FlashAttention(causal=True, context_parallel=way == "asked" or None)(*qkv)
        expected = attention_written_out(*whole, AttentionMask(after=0)).flatten(2)
        assert_close(parallel.gather_sequence(out, 0), expected)

    run_ranks(check, cp=2, device="cpu", **(RING if way == "ring" else {}))


def test_each_fusing_flag_belongs_to_one_kind_of_attention():
    def projections(kind, **flag):
        layer = ParallelAttention(6, None, 4, 16, attention_type=kind, **flag)
        return [name.removesuffix(".weight") for name in layer.state_dict()]

    apart = ["proj_q", "proj_k", "proj_v", "proj_out"]
    assert projections(AttnType.self_attn, is_kv_concat=True) == apart
    assert projections(AttnType.cross_attn, is_qkv_concat=True) == apart
