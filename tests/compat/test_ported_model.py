"""A model that is written for Megatron gives plain torch's outputs and gradients."""

import pytest
import torch

from mindspeed_mm import compat
from mindspeed_mm.checkpoint import full_gradients, full_state_dict
from mindspeed_mm.testing import run_ranks
from tests.compat.megatron_dit import CHANNELS, TEXT, DiT, written_out
from tests.recorded.inputs import normal


def batch(replica):
    shapes = (13, 2, CHANNELS), (4, 2, TEXT), (2, 1), (13, 2, CHANNELS)
    *inputs, upstream = (normal(*shape, seed=replica + 9 * n) for n, shape in enumerate(shapes))
    return [x.double() for x in inputs], upstream.double()


def compare(tp, cp, sequence_parallel, recompute):
    args = compat.parse_args(None, True)
    args.tensor_model_parallel_size, args.context_parallel_size = tp, cp
    args.sequence_parallel, args.recompute_granularity = sequence_parallel, recompute
    args.params_dtype, args.init_method_std = torch.float64, 0.2
    compat.set_args(args)
    parallel = compat.initialize_model_parallel(tp, context_parallel_size=cp)
    compat.model_parallel_cuda_manual_seed(1234)
    model = DiT().double()
    state = {key: x + 0.1 * torch.randn_like(x) for key, x in full_state_dict(model).items()}
    model.load_state_dict(state)

    inputs, upstream = batch(compat.mpu.get_data_parallel_rank())
    output = model(*inputs)
    output.backward(upstream)
    parallel.reduce_gradients(model)

    weights = {key: x.clone().requires_grad_() for key, x in state.items()}
    exact = {"rtol": 1e-9, "atol": 1e-9}
    torch.testing.assert_close(output, written_out(weights, *inputs), **exact)
    replicas = compat.mpu.get_data_parallel_world_size()
    for inputs, upstream in map(batch, range(replicas)):
        written_out(weights, *inputs).backward(upstream / replicas)
    expected = {key: x.grad for key, x in weights.items()}
    torch.testing.assert_close(full_gradients(model), expected, **exact)


@pytest.mark.parametrize(
    ("ranks", "tp", "cp", "sequence_parallel", "recompute"),
    [(8, 2, 4, True, None), (8, 2, 2, True, "full"), (4, 2, 2, False, None), (1, 1, 1, True, None)],
)
def test_it_matches_plain_torch(ranks, tp, cp, sequence_parallel, recompute):
    run_ranks(compare, tp, cp, sequence_parallel, recompute, world_size=ranks)


def test_the_testing_kit_guards_it_without_any_arguments(golden):
    golden.module(DiT, tuple(x.float() for x in batch(0)[0]), tp=2, cp=2)
