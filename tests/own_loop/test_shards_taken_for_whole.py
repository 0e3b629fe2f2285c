"""Outside code that takes a shard for the whole weight is told so, with a remedy that works."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from mindspeed_mm import checkpoint
from mindspeed_mm.checkpoint.weights import load_weights
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.models.common.lora import add_lora, merge_lora
from mindspeed_mm.parallel import full_parameter, gathered_parameters, shard_parameter
from mindspeed_mm.testing import run_ranks
from tests.own_loop.sharded_net import SETTINGS, assert_same, batch, no_warnings, twins, xavier


def warns_of_initialisation():
    return pytest.warns(UserWarning, match=r"initialisation.*same random.*gathered_parameters")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("inner", [12, 11], ids=["even", "uneven"])
def test_drawing_into_shards_warns_once_on_every_rank(inner, dtype):
    def check(parallel):
        draws = [nn.init.xavier_uniform_, nn.init.kaiming_normal_, lambda w: w.data.normal_()]
        for draw in draws:
            for layer in (ColumnParallelLinear(8, inner), RowParallelLinear(inner, 8)):
                torch.manual_seed(0)
                layer.load_state_dict(layer.state_dict())
                draw(layer.weight)
                with warns_of_initialisation():
                    parallel.reduce_gradients(layer)
                with no_warnings():
                    for _ in range(3):
                        parallel.reduce_gradients(layer)

    run_ranks(check, tp=2, params_dtype=dtype)


def test_drawing_into_fsdps_pieces_warns():
    def check(parallel):
        model = parallel.fully_shard(nn.Linear(8, 7))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # DTensor's, that it cannot draw on a CPU
            xavier(model)
        with warns_of_initialisation():
            parallel.reduce_gradients(model)

    run_ranks(check, dp=2)


def test_values_that_are_rightly_alike_do_not_warn():
    def attention():
        return ParallelAttention(8, 8, 4, 16, num_key_value_heads=1, proj_q_bias=True)

    def check(parallel):
        models = [attention(), attention(), *(ColumnParallelLinear(8, 12) for _ in range(5))]
        own, adapted, constant, loaded, read, assigned, written = models
        add_lora(adapted, 4)
        nn.init.constant_(constant.weight, 0.1)
        twice = {"weight": torch.randn(6, 8).repeat(2, 1), "bias": torch.randn(6).repeat(2)}
        loaded.load_state_dict(twice)
        loaded.bfloat16()
        load_weights(read, twice)
        load_weights(assigned, twice, assign=True)
        with torch.no_grad(), gathered_parameters(written):
            written.weight.copy_(twice["weight"])
        own.slopes = nn.Parameter(0.5 ** torch.arange(16.0))
        shard_parameter(own, "slopes")
        with no_warnings():
            for model in models:
                parallel.reduce_gradients(model)

    run_ranks(check, tp=2)


@pytest.mark.parametrize(
    ("wrapper", "layout"), [("plain", {"tp": 2}), ("fully_shard", {"dp": 2})], ids=["tp", "fsdp"]
)
def test_another_ranks_shards_are_refused(wrapper, layout, tmp_path):
    def check(parallel):
        torch.manual_seed(0)
        model = nn.Sequential(ColumnParallelLinear(4, 12), nn.Tanh(), RowParallelLinear(12, 4))
        if wrapper != "plain":
            parallel.fully_shard(model)
        expected, rank = checkpoint.full_state_dict(model), dist.get_rank()
        torch.save(model.state_dict(), tmp_path / f"{rank}.pt")
        dist.barrier()
        for strict in (True, False):
            with pytest.raises(
                RuntimeError, match=rf"0\.weight .* shard that rank {1 - rank} held.*gathered_par"
            ):
                model.load_state_dict(torch.load(tmp_path / f"{1 - rank}.pt"), strict=strict)
        assert_close(checkpoint.full_state_dict(model), expected, rtol=0, atol=0)

        own = torch.load(tmp_path / f"{rank}.pt")
        for state in (own, dict(own)):  # with labels, and without
            with torch.no_grad():
                model[0].weight.zero_()
            model.load_state_dict(state)
            assert_close(checkpoint.full_state_dict(model), expected, rtol=0, atol=0)

    run_ranks(check, **layout, **SETTINGS)


def test_shards_that_fit_by_shape_alone_are_refused_and_whole_tensors_are_not():
    def check(parallel):
        model, plain = twins(parallel)
        state = model.state_dict()
        state.update(plain.state_dict())  # the labels stay
        model.load_state_dict(state)
        assert_same(model, plain)

        fused = ColumnParallelLinear(6, 8, parts=[[(0, 2), (2, 4)]] * 2)
        with pytest.raises(RuntimeError, match="only the shard that rank"):
            ColumnParallelLinear(6, 8).load_state_dict(fused.state_dict())

        common = ColumnParallelLinear(6, 2, parts=[[(0, 2), (0, 2)]])  # one key/value head
        states = [None, None]
        dist.all_gather_object(states, common.state_dict())
        common.load_state_dict(states[1 - parallel.tp_rank])

    run_ranks(check, tp=2, **SETTINGS)


RENAMES = {
    "old weight_norm": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "parametrize": lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh()),
    "prune": lambda m: prune.l1_unstructured(m, "weight", 0.5),
}


def test_a_renamed_shard_is_refused_wherever_it_would_be_used(tmp_path):
    def check(parallel):
        for rename in RENAMES.values():
            model, plain = twins(parallel)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                rename(model.blocks[0].down)
            for use, *arguments in [
                (model, batch(0)[0]),
                (model.state_dict,),
                (model.load_state_dict, plain.state_dict()),
                (checkpoint.export, tmp_path / "model.safetensors", model),
                (checkpoint.save, tmp_path / "saved", model),
                (full_parameter, model, "blocks.0.down.weight"),
                (gathered_parameters(model).__enter__,),
            ]:
                with pytest.raises(RuntimeError, match=r"'weight' of \w*RowPar.*weight_norm"):
                    use(*arguments)

    run_ranks(check, tp=2, **SETTINGS)
    assert not list(tmp_path.iterdir())


def test_a_renamed_shard_is_refused_where_attention_does_not_call_the_layer():
    def check(parallel):
        layer = ParallelAttention(8, None, 4, 8, is_qkv_concat=True)
        parametrizations.weight_norm(layer.proj_qkv)
        with pytest.raises(RuntimeError, match="no longer a parameter"):
            layer(torch.randn(3, 2, 8))

    run_ranks(check, tp=2)


def test_the_remedies_for_a_renamed_shard_work():
    def change(net):
        prune.remove(prune.l1_unstructured(net.blocks[0].down, "weight", 0.5), "weight")
        parametrize.remove_parametrizations(RENAMES["parametrize"](net.blocks[0].fused), "weight")

    def check(parallel):
        model, plain = twins(parallel)
        with gathered_parameters(model):
            change(model)
        change(plain)
        for net in (model, plain):
            parametrizations.weight_norm(net.blocks[0].norm, dim=None)  # which is not sharded
        assert_same(model, plain)

    run_ranks(check, tp=2, **SETTINGS)


def test_without_tensor_parallelism_a_weight_may_be_renamed():
    def check(parallel):
        model, plain = twins(parallel)
        for net in (model, plain):
            parametrizations.weight_norm(net.blocks[0].down)
        assert_same(model, plain)
        add_lora(model, 2, targets="down")
        with pytest.raises(ValueError, match=r"'blocks\.0\.down' is computed.*Remove that first"):
            merge_lora(model)
        parametrize.remove_parametrizations(model.blocks[0].down, "weight")
        assert merge_lora(model) == ["blocks.0.down"]

    run_ranks(check, dp=2, **SETTINGS)


def test_fsdps_pieces_of_plain_modules_are_labelled_and_may_repeat(tmp_path):
    def check(parallel):
        model, rank = nn.Linear(8, 6), dist.get_rank()
        model.load_state_dict({"weight": torch.randn(3, 8).repeat(2, 1)}, strict=False)
        parallel.fully_shard(model)
        with no_warnings():
            parallel.reduce_gradients(model)
        torch.save(model.state_dict(), tmp_path / f"{rank}.pt")
        dist.barrier()
        with pytest.raises(RuntimeError, match=f"shard that rank {1 - rank} held"):
            model.load_state_dict(torch.load(tmp_path / f"{1 - rank}.pt"))
        model.load_state_dict(torch.load(tmp_path / f"{rank}.pt"))

    run_ranks(check, dp=2)
