from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_state_dict
from mindspeed_mm.models.common.merging import PatchMerger
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import Schedule, get_parallel_context
from mindspeed_mm.testing import assert_matches_one_device, run_ranks
from tests.devices import EXACT

RING = {"cp": 3, "context_parallel_algo": "megatron_cp_algo"}
HYBRID = {
    "cp": 4,
    "context_parallel_algo": "hybrid_cp_algo",
    "ulysses_degree_in_cp": 2,
    "schedule": Schedule(overlap=True),
}
DECODER = {"norm_type": "rmsnorm", "activation_fn": "swiglu", "causal": True, "qk_norm": True}
RECURRENT = {
    "causal": True,
    "attention_bias": False,
    "delta_net": {"num_key_heads": 3, "key_head_dim": 5, "value_head_dim": 4},
}


def test_the_encoder_layer_is_that_of_torch():
    theirs = nn.TransformerEncoderLayer(12, 3, 7, 0.0, "gelu", 1e-6, True, norm_first=True).double()
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    names = {
        "self_attn.in_proj_": "attn.proj_qkv.",
        "self_attn.out_proj": "attn.proj_out",
        "linear1": "mlp.net.0.proj",
        "linear2": "mlp.net.2",
    }
    weights = theirs.state_dict()
    for old, new in names.items():
        weights = {key.replace(old, new): value for key, value in weights.items()}
    ours = TransformerLayer(12, 3, 7, fused_qkv=True, sequence_dim=1).double()
    ours.load_state_dict(weights)
    x, padding = torch.randn(2, 5, 12).double(), torch.arange(5) >= torch.tensor([[5], [2]])
    assert_close(ours(x, padding), theirs(x, src_key_padding_mask=padding))


@pytest.mark.parametrize("layout", [{"cp": 2}, RING, HYBRID], ids=["ulysses", "ring", "hybrid"])
@pytest.mark.parametrize("causal", [False, True])
def test_packed_documents_are_computed_as_if_each_were_alone(causal, layout):
    def check(parallel):
        layer = TransformerLayer(16, 4, 7, causal=causal).double()
        for parameter in layer.parameters():
            nn.init.normal_(parameter, std=0.3)

        def run(x, **packing):
            return parallel.gather_sequence(layer(parallel.split_sequence(x, 0), **packing), 0)

        x, borders = torch.randn(12, 2, 16).double(), [0, 7, 8, 12]
        packed = run(x, cu_seqlens=borders)
        assert_close(packed, torch.cat([run(document) for document in x.split([7, 1, 4])]))
        x[6] = torch.randn(2, 16)  # the last token of the first document
        edited = run(x, cu_seqlens=borders)
        assert torch.equal(edited[7:], packed[7:])
        assert (edited[:6] == packed[:6]).all() == causal
        build = partial(TransformerLayer, 16, 4, 7, causal=causal)
        assert_matches_one_device(build, {"x": x, "cu_seqlens": borders}, {"x": 0}, **EXACT)

    run_ranks(check, **layout)


def test_attention_gets_its_gate_its_sinks_and_its_rotary_width():
    options = {"output_gate": True, "learned_sinks": True, "rotary_dim": 2}
    attention = TransformerLayer(12, 3, 7, rope=RotaryEmbedding(2), **options).attn
    assert attention.proj_q.weight.shape == (24, 12)
    assert any("sinks" in key for key in attention.state_dict()) and attention._rotary_dim == 2


def test_a_delta_net_takes_the_place_of_attention_with_its_dropout():
    layer = TransformerLayer(12, 6, 7, dropout=0.5, sequence_dim=1, **RECURRENT).double().eval()
    for parameter in layer.mlp.parameters():
        nn.init.zeros_(parameter)
    x = torch.randn(2, 5, 12).double()
    update = layer.attn(layer.norm1(x).transpose(0, 1)).transpose(0, 1)
    assert_close(layer(x), x + update)
    dropped = layer.train()(x) - x
    assert 0 < (dropped == 0).sum() < x.numel()
    assert_close(dropped, 2 * update * (dropped != 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": False}, "Pass causal=True"),
        ({"attention_bias": True}, "no use for attention_bias=True"),
        ({"qk_norm": True, "sliding_window": 3}, "no use for qk_norm=True, sliding_window=3"),
    ],
)
def test_a_delta_net_refuses_the_options_of_attention(options, message):
    with pytest.raises(ValueError, match=message):
        TransformerLayer(12, 6, 7, **RECURRENT | options)


@pytest.mark.device
def test_dropout_on_batch_first_tokens_is_that_of_one_device():
    build = partial(TransformerLayer, 12, 3, 7, dropout=0.5, sequence_dim=1)
    assert_matches_one_device(build, torch.randn(2, 5, 12), 1, **EXACT, tp=2, cp=2)


class ModulatedPerToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.rope = RotaryEmbedding(8, sections=(2, 1, 1))
        self.layer = TransformerLayer(32, 4, 7, rope=self.rope, sequence_dim=1, **DECODER)

    def forward(self, x, ids, modulation):
        table = self.rope.table(ids.permute(2, 1, 0), x.dtype)
        table = get_parallel_context().split_sequence(table, 0, over="cp")
        shift, scale, gate, *rest = modulation.unbind(2)
        return gate * self.layer(x * (1 + scale) + shift, None, table) + sum(rest)


@pytest.mark.device
@pytest.mark.parametrize("tp", [1, 2])
def test_three_axis_ids_and_per_token_modulation_are_cut_along_the_tokens(tp):
    inputs = (torch.randn(2, 8, 32), torch.randint(9, (3, 2, 8)), torch.randn(2, 8, 6, 32))
    assert_matches_one_device(ModulatedPerToken, inputs, {0: 1, 2: 1}, **EXACT, tp=tp, cp=2)


def _one_graph(parallel):
    rope = RotaryEmbedding(4)
    options = {"rope": rope, "num_key_value_heads": 2, "fused_qkv": True, **DECODER}
    layer = TransformerLayer(16, 4, 7, **options).double()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)

    def step(run, x, table, partition):
        out = run(x, None, table, partition=partition)
        return out, torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])

    for length, stance in [(43, "default"), (20, "fail_on_recompile")]:
        x = parallel.split_sequence(torch.randn(length, 3, 16).double(), 0).clone()
        table = rope.table(parallel.split_sequence(torch.arange(length), 0, "cp"), x.dtype)
        inputs = x.requires_grad_(), table, parallel.partition(length)
        with torch.compiler.set_stance(stance):
            assert_close(step(compiled, *inputs), step(layer, *inputs))
    torch.compiler.reset()


@pytest.mark.slow
def test_a_layer_compiles_to_one_graph_for_all_lengths():
    run_ranks(_one_graph, tp=2)


@pytest.mark.parametrize("dim", [0, 1])
def test_the_merger_joins_consecutive_patches(dim):
    def check(parallel):
        merger, x = PatchMerger(3, 5, sequence_dim=dim).double(), torch.randn(2, 12, 3).double()
        w = full_state_dict(merger)
        joined = nn.functional.rms_norm(x, (3,), w["norm.weight"], 1e-6).reshape(2, 3, 12)
        expected = (
            nn.functional.gelu(joined @ w["mlp.net.0.proj.weight"].T) @ w["mlp.net.2.weight"].T
        )
        x = x.movedim(1, dim)
        mine = parallel.split_sequence(x, dim, partition=parallel.partition(3).scaled(4))
        assert_close(parallel.gather_sequence(merger(mine), dim).movedim(dim, 1), expected)
        with pytest.raises(ValueError, match=r"\[3, 3, 3, 3\] patches.*scaled\(4\)"):
            merger(parallel.split_sequence(x, dim))

    run_ranks(check, tp=2, cp=2)
