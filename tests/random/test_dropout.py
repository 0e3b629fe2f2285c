from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.random import rand_per_sample, randint_per_sample, randn_like, set_random_seed
from mindspeed_mm.testing import run_ranks

ALONE = ParallelContext.single_device()
LAYOUTS = [
    {"tp": 2},
    {"cp": 2},
    {"tp": 2, "cp": 2},
    {"cp": 2, "dp": 2},
    {"tp": 2, "dp": 2, "sequence_parallel": False},
]


def seeded(function, *args, **kwargs):
    set_random_seed(3)
    return function(*args, **kwargs)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_masks_and_noise_are_those_of_one_device(layout):
    def check(parallel):
        def mine(x, dim, batch_dim, over="all"):
            samples = x.chunk(parallel.dp_size, batch_dim)[parallel.dp_rank]
            return samples if over is None else parallel.split_sequence(samples, dim, over)

        cases = [((64, 2, 32), 0, 1), ((4, 3, 5, 7), 1, 0), ((2, 3, 9, 5), -2, 0), ((6, 5), 0, 0)]
        for shape, dim, batch_dim in cases:
            x = torch.ones(shape, dtype=torch.float64)
            local, samples = mine(x, dim, batch_dim), mine(x, dim, batch_dim, None)
            expected = seeded(Dropout(parallel=ALONE, sequence_dim=dim), x)
            for partition in (None, parallel.partition(samples.shape[dim])):
                actual = seeded(Dropout(sequence_dim=dim), local, partition=partition)
                assert torch.equal(actual, mine(expected, dim, batch_dim))
            actual = seeded(Dropout(sequence_dim=dim, whole=True), samples)
            assert torch.equal(actual, mine(expected, dim, batch_dim, None))

            noise = seeded(randn_like, x, dim, parallel=ALONE)
            assert_close(seeded(randn_like, local, dim), mine(noise, dim, batch_dim))
            actual = seeded(randn_like, mine(x, dim, batch_dim, "cp"), dim, over="cp")
            assert_close(actual, mine(noise, dim, batch_dim, "cp"))
            actual = seeded(randn_like, samples, dim, whole=True)
            assert_close(actual, mine(noise, dim, batch_dim, None))

        for draw in (rand_per_sample, lambda n, **kw: randint_per_sample(1000, n, **kw)):
            expected = mine(seeded(draw, 8, parallel=ALONE), 0, 0, None)
            assert torch.equal(seeded(draw, len(expected)), expected)

    run_ranks(check, **layout)


def test_a_callers_own_cut_of_tokens_and_features():
    def check(parallel):
        x, tokens, features = torch.ones(9, 2, 3, 8), Partition((0, 9)), Partition((5, 3))
        layer = Dropout(feature_partition=features, sequence_parallel=False)

        def mine(x):
            chunk = parallel.split_sequence(x, 0, "cp", partition=tokens)
            return features.span(parallel.tp_rank).of(chunk, -1)

        assert torch.equal(seeded(layer, mine(x)), mine(seeded(Dropout(parallel=ALONE), x)))

    run_ranks(check, tp=2, cp=2)


def test_different_seeds_are_refused_on_every_rank():
    def check(parallel):
        set_random_seed(dist.get_rank())
        with pytest.raises(ValueError, match="call set_random_seed with one seed"):
            Dropout()(torch.ones(3, 2, 4))

    run_ranks(check, cp=2)


def test_nothing_is_drawn_or_sent_when_nothing_is_dropped():
    def check(parallel):
        x, state = torch.ones(3, 2, 4), torch.get_rng_state()
        with mock.patch.object(parallel, "gather_reports", side_effect=AssertionError):
            assert Dropout(0.0)(x) is x
            assert Dropout(0.5).eval()(x) is x
            assert torch.equal(torch.get_rng_state(), state)
            Dropout(0.5)(x, partition=parallel.partition(6))

    run_ranks(check, cp=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("p", [0.1, 0.9, 1.0])
def test_values_and_gradients_are_scaled_and_a_byte_is_saved_per_element(p, dtype):
    x = torch.rand(50, 2, 30).add(1).to(dtype).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = seeded(Dropout(p), x)
    assert sum(t.nbytes for t in saved if t.dim()) == x.numel()
    upstream = torch.randn_like(x)
    y.backward(upstream)
    factor = (y != 0).double() / (1 - p if p < 1 else 1)
    assert_close(y, (x * factor).to(dtype))
    assert_close(x.grad, (upstream * factor).to(dtype))
    assert (y == 0).double().mean().item() == pytest.approx(p, abs=0.03)


def assert_standard_normal(scores):
    """Many z-scores have a variance of 1, and no outlier."""
    assert scores.abs().max() < 5.7
    assert scores.square().mean().item() == pytest.approx(1, abs=5 * (2 / scores.numel()) ** 0.5)


@pytest.mark.parametrize("p", [0.5, 0.1])
def test_masks_look_independent(p):
    set_random_seed(0)
    masks = [Dropout(p)(torch.ones(256, 4, 1024)).eq(0).flatten(0, 1) for _ in range(2)]
    z, next_call = ((mask.float() - p) / (p * (1 - p)) ** 0.5 for mask in masks)
    assert abs(z.mean() * 1024) < 4
    assert abs((z * next_call).mean() * 1024) < 4
    for lines in (z, z.T):
        assert_standard_normal(lines.sum(1) / 32)
        pairs = torch.triu_indices(256, 256, 1)
        assert_standard_normal((lines[:256] @ lines[:256].T / 32)[tuple(pairs)])
    # A hash that is a plain sum or product of a row's and a column's would show in rectangles.
    rectangles = z[::2, ::2] * z[1::2, ::2] * z[::2, 1::2] * z[1::2, 1::2]
    assert abs(rectangles.mean() * 512) < 4


def test_noise_is_normal_and_timesteps_are_uniform():
    set_random_seed(0)
    noise = randn_like(torch.empty(256, 4, 256))
    uniform = rand_per_sample(noise.numel())
    steps = torch.linspace(0, 1, noise.numel())
    for values in (torch.special.ndtr(noise.flatten()), uniform):
        assert (values.sort().values - steps).abs().max() < 1.95 / 512  # Kolmogorov's test, 0.1%
    assert_standard_normal(noise.flatten())
    assert_standard_normal((noise[1:] * noise[:-1]).sum((1, 2)) / 32)
    assert abs(torch.corrcoef(torch.stack([uniform[1:], uniform[:-1]]))[0, 1]) < 4 / 512
    assert rand_per_sample(10000, dtype=torch.bfloat16).max() < 1
    assert randint_per_sample(3, 3000).bincount().tolist() == pytest.approx([1000] * 3, abs=100)


def test_no_tensor_outgrows_the_local_share_or_is_float64():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert result.numel() <= 5 * 2 * 4
            assert result.dtype != torch.float64
            return result

    def check(parallel):
        partition = Partition((5, 10**9)) if parallel.cp_rank == 0 else Partition((10**9, 5))
        with Watch():
            Dropout()(torch.ones(5, 2, 4), partition=partition)
            randn_like(torch.ones(5, 2, 4), partition=partition)

    run_ranks(check, cp=2)


def check_compiled(parallel, backend):
    layer = Dropout(0.3)

    def twice(x):
        partition = parallel.partition(x.shape[0])
        x = parallel.split_sequence(x, 0)
        return torch.stack([layer(x, partition=partition), layer(x, partition=partition)])

    compiled = torch.compile(twice, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (9, 12, 31):
            x = torch.randn(length, 3, 16, requires_grad=True)
            actual, expected = seeded(compiled, x), seeded(twice, x)
            assert_close(actual, expected)
            assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))


@pytest.mark.slow
def test_one_compiled_graph_serves_all_lengths():
    run_ranks(check_compiled, "aot_eager", cp=2)


@pytest.mark.slow
def test_inductor_gives_the_eager_mask_with_eager_draws():
    def check(parallel):
        with torch._inductor.config.patch(fallback_random=True):
            check_compiled(parallel, "inductor")

    run_ranks(check, cp=2)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"probability 1\.5"):
        Dropout(1.5)
    with pytest.raises(ValueError, match=r"batch_dim=3 must be dims .* \[2, 2, 2\]"):
        Dropout(batch_dim=3)(torch.ones(2, 2, 2))
    with pytest.raises(ValueError, match="has 2 features here"):
        Dropout(feature_partition=Partition((3,)))(torch.ones(2, 2, 2))
    with pytest.raises(ValueError, match=r"dtype torch\.int64"):
        randn_like(torch.ones(2, 2, dtype=torch.int64))
    with pytest.raises(ValueError, match="high=0"):
        randint_per_sample(0, 4)
