from typing import NamedTuple

import pytest
import torch
from torch import nn

from mindspeed_mm.models.common.attention import AttnType, ParallelAttention
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.parallel import get_parallel_context
from mindspeed_mm.testing import assert_matches_one_device, run_ranks


def tokens(length, width=12):
    generator = torch.Generator().manual_seed(length)
    return torch.randn(length, 2, width, dtype=torch.float64, generator=generator)


def mlp():
    layers = [nn.LayerNorm(12), ColumnParallelLinear(12, 7), nn.Tanh(), RowParallelLinear(7, 12)]
    return nn.Sequential(*layers).double()


class Result(NamedTuple):
    tokens: torch.Tensor
    nothing: None
    mean: torch.Tensor


class Reader(nn.Module):
    """Inputs by position and by keyword, and outputs; some are sharded, some replicated."""

    def __init__(self):
        super().__init__()
        self.parallel = get_parallel_context()
        self.attention = ParallelAttention(
            12, 5, 3, 12, proj_k_bias=True, attention_type=AttnType.cross_attn, whole_key=True
        )

    def forward(self, x, gain, *, text, mask):
        assert not mask.requires_grad
        x = gain * self.attention(x, text, mask)
        return Result(x, None, self.parallel.gather_sequence(x, 0).mean(0))


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.gain = nn.Parameter(torch.ones(12, dtype=torch.float64))
        self.gate = nn.Parameter(torch.zeros(12, dtype=torch.float64))

    def forward(self, x):
        return self.fault(self, x, get_parallel_context().cp_rank)


def wrong_gradient(x, rank):
    return x + rank * (x - x.detach())


def test_it_starts_ranks_and_returns_the_whole_output():
    output = assert_matches_one_device(mlp, tokens(7), 0, tp=2, cp=2)
    torch.manual_seed(0)
    torch.testing.assert_close(output, mlp()(tokens(7)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_mixed_inputs_and_outputs(dtype):
    inputs = {0: tokens(3), 1: 0.5, "text": tokens(4, 5), "mask": tokens(4)[..., 0].T}
    options = {"output_dims": [0, None], "constants": ["mask"], "dtype": dtype, "perturb": 0.1}
    output = assert_matches_one_device(Reader, inputs, {0: 0}, **options, tp=2, cp=2)
    assert (output.tokens.shape, output.mean.shape) == ((3, 2, 12), (2, 12))
    assert output.tokens.dtype == dtype


def test_on_ranks_it_takes_the_current_context_and_leaves_it_so():
    def check(parallel):
        state = torch.get_rng_state()
        assert_matches_one_device(mlp, (tokens(5),), 0)
        return get_parallel_context() is parallel and torch.equal(torch.get_rng_state(), state)

    assert run_ranks(check, tp=2, dp=2, sequence_parallel=False) == [True] * 4


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda m, x, rank: x * m.gain - x.mean(0), r"output: \d+ of 120 elements differ"),
        (lambda m, x, rank: x * m.gain + rank * 1e-8, r"output: 48 of 120 elements differ"),
        (lambda m, x, rank: x[:2] * m.gain, r"output has shape \[4, 2, 12\], not \[2, 2, 12\]"),
        (lambda m, x, rank: wrong_gradient(x, rank) * m.gain, "the gradient of input 0: 48 of"),
        (lambda m, x, rank: x * wrong_gradient(m.gain, rank), "the gradient of gain: 12 of 12"),
    ],
)
def test_every_rank_sees_a_fault(fault, complaint):
    def check(parallel):
        with pytest.raises(AssertionError, match=complaint):
            assert_matches_one_device(lambda: Faulty(fault), tokens(5), 0)

    run_ranks(check, cp=2)


def test_perturbing_uncovers_what_a_zero_gate_hides():
    def build():
        return Faulty(lambda m, x, rank: x * m.gain + m.gate.detach() * rank)

    assert_matches_one_device(build, tokens(5), 0, cp=2)
    with pytest.raises(AssertionError, match="output: 48 of 120"):
        assert_matches_one_device(build, tokens(5), 0, cp=2, perturb=0.1)


def test_an_input_can_keep_its_dtype():
    class Clock(nn.Module):
        def forward(self, x, timestep):
            return x, timestep

    inputs = tokens(5), torch.tensor([937.0])
    options = {"output_dims": [0, None], "constants": [1], "dtype": torch.bfloat16, "cp": 2}
    assert assert_matches_one_device(Clock, inputs, 0, **options)[1] == 936
    x, timestep = assert_matches_one_device(Clock, inputs, 0, keep_dtype=[1], **options)
    assert (x.dtype, timestep.item()) == (torch.bfloat16, 937)


def test_wrong_calls_are_refused():
    with pytest.raises(TypeError, match=r"lambda: Sequential\(...\)"):
        assert_matches_one_device(mlp(), tokens(5), 0, tp=2)
    with pytest.raises(TypeError, match=r"sequence_dims=\[0\] must be"):
        assert_matches_one_device(mlp, tokens(5), [0], tp=2)
    with pytest.raises(ValueError, match="world_size is no layout"):
        assert_matches_one_device(mlp, tokens(5), 0, world_size=2)
    with pytest.raises(ValueError, match=r"called tp, .*context_parallel_size"):
        assert_matches_one_device(mlp, tokens(5), 0, context_parallel_size=2)
    with pytest.raises(ValueError, match="no layout to compare"):
        assert_matches_one_device(mlp, tokens(5), 0)
    with pytest.raises(ValueError, match=r"\['y'\] are not among the inputs, which are \['x'\]"):
        assert_matches_one_device(mlp, {"x": tokens(5)}, {"y": 0}, tp=2)
    with pytest.raises(ValueError, match="an entry for each of 1 tensors"):
        assert_matches_one_device(mlp, tokens(5), 0, output_dims=[0, 0], tp=2)
