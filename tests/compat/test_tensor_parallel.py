"""Megatron's linear layers, mappings and generators."""

from unittest import mock

import pytest
import torch
from torch import nn

from mindspeed_mm import compat
from mindspeed_mm.checkpoint import full_gradients, full_state_dict
from mindspeed_mm.compat import tensor_parallel as tp
from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.testing import run_ranks
from tests.recorded.inputs import normal

ROW = {"bias": True, "input_is_parallel": False, "skip_bias_add": False}


def linear(cls, *sizes, config=None, **options):
    config = config or compat.core_transformer_config_from_args(compat.get_args())
    return cls(*sizes, config=config, **{"init_method": config.init_method} | options)


@pytest.mark.parametrize("skip_bias_add", [False, True])
@pytest.mark.parametrize("cls", [tp.ColumnParallelLinear, tp.RowParallelLinear])
def test_a_linear_returns_the_pair(cls, skip_bias_add):
    def check(parallel):
        options = ROW if cls is tp.RowParallelLinear else {"gather_output": True}
        layer = linear(cls, 14, 10, stride=2, **options | {"skip_bias_add": skip_bias_add})
        plain = nn.Linear(14, 10).double()
        layer.load_state_dict(plain.state_dict() | {"_extra_state": None})
        layer.sequence_parallel = False  # as HunyuanVideo's code does between calls
        x, upstream = normal(5, 2, 14).double(), normal(5, 2, 10, seed=1).double()
        output, bias = layer(x)
        assert (bias is not None) == skip_bias_add
        if skip_bias_add:
            torch.testing.assert_close(output, x @ plain.weight.T)
            output = output + bias
        torch.testing.assert_close(output, plain(x))
        output.backward(upstream)
        plain(x).backward(upstream)
        parallel.reduce_gradients(layer)
        torch.testing.assert_close(full_gradients(layer), full_gradients(plain))

    run_ranks(check, tp=3, params_dtype=torch.float64)


@pytest.mark.parametrize("cls", [tp.ColumnParallelLinear, tp.RowParallelLinear])
def test_init_method_sees_the_full_weight_in_every_layout(cls):
    def weights(parallel, late):
        options = (ROW if cls is tp.RowParallelLinear else {}) | {
            "init_method": nn.init.orthogonal_
        }
        with torch.device("meta" if late else "cpu"):
            layer = linear(cls, 7, 5, **options)
        if late:
            parallel.materialize(parallel.fully_shard(layer))
        return full_state_dict(layer)

    torch.manual_seed(0)
    expected = {"weight": nn.init.orthogonal_(torch.empty(5, 7)), "bias": torch.zeros(5)}
    for state in run_ranks(weights, False, tp=3) + run_ranks(weights, True, tp=2, dp=2):
        torch.testing.assert_close(state, expected)


def test_a_linear_reads_its_config():
    def check(parallel):
        config = compat.core_transformer_config_from_args(compat.get_args())
        config.params_dtype, config.perform_initialization = torch.float16, False
        never = mock.Mock()
        layer = linear(tp.ColumnParallelLinear, 4, 6, config=config, init_method=never)
        assert layer.weight.dtype == torch.float16 and not never.called
        assert (layer.input_size, layer.output_size_per_partition) == (4, 3)
        x = torch.ones(1, 1, 4, dtype=torch.float16)
        assert layer(x)[0].shape == (2, 1, 3)
        assert layer(x, runtime_gather_output=True)[0].shape == (2, 1, 6)
        with pytest.raises(ValueError, match="weight= is not implemented"):
            layer(x, layer.weight)

        for error, message, options in [
            (ValueError, "is_expert=True is not implemented", {"is_expert": True}),
            (ValueError, "stride=4 must divide the 6", {"stride": 4}),
            (TypeError, r"do not take \['gather'\]", {"gather": True}),
        ]:
            with pytest.raises(error, match=message):
                linear(tp.ColumnParallelLinear, 4, 6, **options)
        config.tensor_model_parallel_size = 1
        with pytest.raises(ValueError, match="is 1, but the current context has 2"):
            linear(tp.ColumnParallelLinear, 4, 6, config=config)

    run_ranks(check, tp=2)


def slices(dim):
    return lambda xs: [x.tensor_split(len(xs), dim)[rank] for rank, x in enumerate(xs)]


def joined(dim):
    return lambda xs: [torch.cat(xs, dim)] * len(xs)


# By name: what all ranks get from all ranks' inputs, and the dim in which those inputs differ.
MAPPINGS = {
    "copy_to_tensor_model_parallel_region": (list, None),
    "reduce_from_tensor_model_parallel_region": (lambda xs: [sum(xs)] * 3, None),
    "scatter_to_tensor_model_parallel_region": (slices(-1), None),
    "scatter_to_sequence_parallel_region": (slices(0), None),
    "gather_from_tensor_model_parallel_region": (joined(-1), 2),
    "all_gather_last_dim_from_tensor_parallel_region": (joined(-1), 2),
    "gather_from_sequence_parallel_region": (joined(0), 0),
    "reduce_scatter_to_sequence_parallel_region": (lambda xs: sum(xs).tensor_split(3, 0), None),
    "reduce_scatter_last_dim_to_tensor_parallel_region": (
        lambda xs: sum(xs).tensor_split(3, -1),
        None,
    ),
}


def test_each_mapping_has_its_true_adjoint():
    def check(parallel):
        assert set(MAPPINGS) == set(tp.mappings.__all__)
        for name, (formula, uneven) in MAPPINGS.items():
            inputs = []
            for rank in range(3):
                shape = [rank if dim == uneven else n for dim, n in enumerate((7, 2, 5))]
                shape[1] += parallel.cp_rank
                inputs.append(normal(*shape, seed=rank).double().requires_grad_())
            expected = formula(inputs)
            upstreams = [normal(*y.shape, seed=5 + n).double() for n, y in enumerate(expected)]
            torch.autograd.backward(list(expected), upstreams)

            x = inputs[parallel.tp_rank].detach().requires_grad_()
            output = getattr(tp, name)(x)
            output.backward(upstreams[parallel.tp_rank])
            torch.testing.assert_close(output, expected[parallel.tp_rank], msg=name)
            torch.testing.assert_close(x.grad, inputs[parallel.tp_rank].grad, msg=name)

    run_ranks(check, tp=3, cp=2)


def test_sizes_that_do_not_fit_raise_on_every_rank():
    def check(parallel):
        x = torch.ones(2, 3 + (parallel.cp_rank == parallel.tp_rank == 1))
        with pytest.raises(ValueError, match="Only dim 0 may differ"):
            tp.gather_from_sequence_parallel_region(x)
        x = torch.ones(3, 2)
        own = tp.reduce_scatter_to_sequence_parallel_region(x, input_split_sizes=[0, 3])
        assert tp.gather_from_sequence_parallel_region(own, output_split_sizes=[0, 3]).equal(2 * x)
        with pytest.raises(ValueError, match=r"output_split_sizes=\[1, 1\]"):
            tp.gather_from_sequence_parallel_region(x, output_split_sizes=[1, 1])
        with pytest.raises(ValueError, match=r"input_split_sizes=\[1, 1\]"):
            tp.reduce_scatter_to_sequence_parallel_region(x, input_split_sizes=[1, 1])
        with pytest.raises(ValueError, match="stride=3"):
            tp.split_tensor_along_last_dim(x, 3)

    run_ranks(check, tp=2, cp=2)


def test_checkpoint_repeats_the_call_with_its_mask():
    def check(parallel):
        x, dropout = torch.ones(8, 2, 4, requires_grad=True), mock.Mock(wraps=Dropout(0.5))
        with tp.get_cuda_rng_tracker().fork():
            output, nothing = tp.checkpoint(lambda x, y: (dropout(x), y), False, x, None)
        output.sum().backward()
        assert dropout.call_count == 2 and nothing is None and x.grad.equal(output)
        with pytest.raises(ValueError, match="distribute_saved_activations=True"):
            tp.checkpoint(dropout, True, x)
        with pytest.raises(TypeError, match=r"checkpoint\(function, False, \*args\)"):
            tp.checkpoint(dropout, x)

    run_ranks(check, tp=2)


def test_checkpoint_lets_the_call_restore_a_layer():
    def check(parallel):
        layer = linear(tp.ColumnParallelLinear, 4, 6)

        def on_text(x):
            layer.sequence_parallel = False
            output, _ = layer(x)
            layer.sequence_parallel = True
            return output

        tp.checkpoint(on_text, False, normal(3, 2, 4).requires_grad_()).sum().backward()
        assert layer.sequence_parallel

    run_ranks(check, tp=2)


def test_a_fork_gives_each_rank_its_own_stream_on_the_device():
    def draws(parallel):
        device = torch.Generator()  # stands in for that of an accelerator
        with mock.patch("mindspeed_mm.backends.generators._accelerator_generator") as find:
            find.return_value = device
            compat.model_parallel_cuda_manual_seed(3)
            forked = []
            for _ in range(2):
                with tp.get_cuda_rng_tracker().fork():
                    forked.append(torch.rand((), generator=device).item())
        return forked, torch.rand((), generator=device).item()

    results = run_ranks(draws, tp=2, cp=2)
    assert len({value for forked, _ in results for value in forked}) == 8
    undisturbed = torch.rand((), generator=torch.Generator().manual_seed(3)).item()
    assert {after for _, after in results} == {undisturbed}
