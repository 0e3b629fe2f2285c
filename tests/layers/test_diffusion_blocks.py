from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mindspeed_mm.models.common.conditioning import timestep_features
from mindspeed_mm.models.common.diffusion import DiTBlock, DualStreamBlock, SingleStreamBlock
from mindspeed_mm.models.common.modulation import AdaptiveLayerNorm, gated_residual
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.testing import assert_matches_one_device, run_ranks
from tests.devices import EXACT
from tests.layers.diffusion_layouts import layouts

ROPE = RotaryEmbedding((4, 2, 2), interleaved=True)
matches = partial(assert_matches_one_device, **EXACT)


def table(*tokens):
    return ROPE.table(torch.randint(9, (*tokens, 3)), dtype=torch.float64)


def test_timestep_features_are_those_of_diffusers():
    theirs = pytest.importorskip("diffusers.models.embeddings").get_timestep_embedding
    steps = torch.tensor([0, 3, 999])
    expected = theirs(steps, 32, flip_sin_to_cos=True, downscale_freq_shift=0)
    assert_close(timestep_features(steps, 32), expected)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(("kind", "norm"), [("layernorm", F.layer_norm), ("rmsnorm", F.rms_norm)])
def test_float32_modulation_rounds_once(kind, norm, affine):
    torch.manual_seed(0)
    x, (shift, scale) = torch.randn(5, 2, 8).bfloat16(), torch.randn(2, 1, 2, 8)
    layer = AdaptiveLayerNorm(8, norm_type=kind, elementwise_affine=affine).bfloat16()
    expected = norm(x.double(), (8,), eps=1e-6) * (1 + scale) + shift
    assert torch.equal(layer(x, shift, scale), expected.bfloat16())
    assert torch.equal(gated_residual(x, x, scale), (x.double() * (1 + scale)).bfloat16())


def test_uncut_modulation_is_refused():
    with pytest.raises(ValueError, match="sharded like the tokens"):
        gated_residual(torch.zeros(1, 2, 8), torch.zeros(1, 2, 8), torch.zeros(4, 2, 8))


@pytest.mark.device
@layouts
def test_dit_block_with_positions_and_modulation_per_token(layout):
    def check(parallel):
        inputs = {
            "x": torch.randn(2, 8, 32),
            "text": torch.randn(2, 5, 6),
            "modulation": torch.randn(2, 8, 6, 32),
            "rotary_pos_emb": table(8, 2),
            "text_mask": torch.arange(5) >= torch.tensor([[2], [5]]),
            "added_key": torch.randn(2, 3, 7),
        }
        options = {"text_dim": 6, "added_key_dim": 7, "qk_norm": "layernorm", "rope": ROPE}
        build = partial(DiTBlock, 32, 4, 21, sequence_dim=1, **options)
        cuts = {"x": 1, "modulation": 1, "rotary_pos_emb": (0, "cp")}
        matches(build, inputs, cuts, constants=["rotary_pos_emb"])

    run_ranks(check, **layout)


@pytest.mark.device
@layouts
@pytest.mark.parametrize("dim", [0, 1])
def test_joint_blocks_with_a_condition_per_token(layout, dim):
    def check(parallel):
        def tokens(length, width):
            return torch.randn(length, 2, width).movedim(0, dim)

        options = {"condition_dim": 5, "rope": ROPE, "sequence_dim": dim}
        image, condition, rotary = tokens(7, 24), tokens(7, 5), table(7)
        inputs = {0: image, 1: condition, 2: rotary, "mask": torch.rand(2, 7) < 0.3}
        single = partial(SingleStreamBlock, 24, 3, 13, **options)
        matches(single, inputs, {0: dim, 1: dim, 2: (0, "cp")}, constants=[2])
        inputs = {0: image, 1: tokens(3, 24), 2: condition, 3: rotary}
        inputs |= {"text_condition": torch.randn(2, 5), "mask": torch.rand(2, 10) < 0.3}
        dual = partial(DualStreamBlock, 24, 3, 13, **options)
        matches(dual, inputs, {0: dim, 1: dim, 2: dim, 3: (0, "cp")}, constants=[3])

    run_ranks(check, **layout)


def _call(block, parallel, length):
    """Return a block's arguments for this rank."""

    def cut(tokens):
        x = parallel.split_sequence(torch.randn(tokens, 2, 32), 0).clone()
        return x, parallel.partition(tokens)

    x, partition = cut(length)
    rotary = parallel.split_sequence(table(length).float(), 0, over="cp").clone()
    if block is DiTBlock:
        return (x, torch.randn(5, 2, 32), torch.randn(2, 6, 32), rotary), {"partition": partition}
    if block is SingleStreamBlock:
        return (x, torch.randn(2, 32), rotary), {"partition": partition}
    text, text_partition = cut(length - 10)
    cuts = {"partition": partition, "text_partition": text_partition}
    return (x, text, torch.randn(2, 32), rotary), cuts


@pytest.mark.slow
@pytest.mark.parametrize("block", [DiTBlock, DualStreamBlock, SingleStreamBlock])
def test_one_graph_serves_every_length(block):
    def check(parallel):
        graphs = []
        layer = block(32, 4, 24, qk_norm="rmsnorm", rope=ROPE)
        compiled = torch.compile(
            layer, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
        )
        for length in (55, 71):
            args, cuts = _call(block, parallel, length)
            assert_close(compiled(*args, **cuts), layer(*args, **cuts))
        torch.compiler.reset()
        assert len(graphs) == 1

    run_ranks(check, tp=2, cp=2)


@pytest.mark.device
def test_dropout_is_the_same_in_every_layout():
    def check(parallel):
        image, text = torch.randn(2, 7, 24), torch.randn(2, 3, 24)
        dit = partial(DiTBlock, 24, 3, 13, dropout=0.3, sequence_dim=1)
        matches(dit, (image, text, torch.randn(2, 6, 24)), 1)
        dual = partial(DualStreamBlock, 24, 3, 13, dropout=0.3, sequence_dim=1)
        matches(dual, (image, text, torch.randn(2, 24)), {0: 1, 1: 1})

    run_ranks(check, tp=2, cp=2)
