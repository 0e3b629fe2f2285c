"""Fresh weights are drawn tile by tile, and reach their device in pieces."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_state_dict
from mindspeed_mm.models import from_config
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.models.llama import LlamaForCausalLM
from mindspeed_mm.random import weights as _weights
from mindspeed_mm.testing import run_ranks
from tests.planning.workloads import CASES, DECODER


def released_matrix(height, width):
    seed, matrix = int(torch.randint(2**62, ())), torch.empty(height, width)
    for down, strip in enumerate(matrix.split(512)):
        for across, tile in enumerate(strip.split(512, 1)):
            generator = torch.Generator().manual_seed(seed + down * width + across)
            tile.copy_(torch.empty(tile.shape).normal_(std=0.02, generator=generator))
    return matrix


@pytest.mark.parametrize("tiles", [1, 2, 64])
def test_seeds_keep_their_released_weights_in_pieces_of_any_size(tiles):
    def check(parallel):
        for kind in (ColumnParallelLinear, RowParallelLinear):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(_weights, "_TILES_IN_A_PIECE", tiles)
                torch.manual_seed(0)
                layer = kind(1300, 1100)
            torch.manual_seed(0)
            assert torch.equal(full_state_dict(layer)["weight"], released_matrix(1100, 1300))

    run_ranks(check, tp=2)


def assert_is_an_ordinary_build(config, architecture):
    """Return the model from `from_config`, and one from its plain constructor."""
    torch.manual_seed(0)
    model = from_config(config, torch.bfloat16, architecture=architecture)
    state = torch.get_rng_state()
    torch.manual_seed(0)
    plain = type(model)(model.config)
    assert torch.equal(torch.get_rng_state(), state)
    actual = model.state_dict()
    expected = {key: value.to(actual[key].dtype) for key, value in plain.state_dict().items()}
    assert_close(actual, expected, atol=0, rtol=0)
    return model, plain


@pytest.mark.parametrize("architecture", CASES)
def test_from_config_gives_the_weights_of_the_constructor(architecture):
    assert_is_an_ordinary_build(CASES[architecture][0], architecture)


def test_a_constructor_may_use_the_weights_of_its_layers():
    class Custom(LlamaForCausalLM):
        def __init__(self, config, **options):
            super().__init__(config, **options)
            first, second, _ = self.decoder.layers
            nn.init.trunc_normal_(self.lm_head.weight)
            first.attn.proj_out.weight.data.mul_(0.3)
            self.twin = copy.deepcopy(second.mlp)
            self.unregistered = [ColumnParallelLinear(3, 5)]

    model, plain = assert_is_an_ordinary_build(DECODER | {"pad_token_id": 3}, Custom)
    assert torch.equal(model.unregistered[0].weight, plain.unregistered[0].weight)
