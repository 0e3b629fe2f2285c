"""Optimizers and norms that would see only this rank's part."""

import io
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.testing import run_ranks
from tests.own_loop.twin import F64, assert_twins, pair, sgd, train
from tests.training.helpers import wrap


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def direction(self, grad):
        return grad.sign()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * self.direction(parameter.grad)


class UnitSteps(SignDescent):
    def direction(self, grad):
        return grad / grad.norm()


class UnitRows(SignDescent):
    def direction(self, grad):
        return grad / grad.norm(dim=-1, keepdim=True)


class ByGroup(SignDescent):
    """Takes groups only, of which the second looks at whole matrices."""

    def __init__(self, groups):
        super().__init__([dict(group) for group in groups])

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.data -= group["lr"] * (p.grad / p.grad.norm() if group["whole"] else p.grad)


@contextmanager
def caught():
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", FutureWarning)
        yield found


def matrices(model):
    return [parameter for parameter in model.blocks.parameters() if parameter.dim() == 2]


@pytest.mark.parametrize(
    ("kind", "wrapper"),
    [
        (torch.optim.Muon, "plain"),
        (torch.optim.Muon, "fully_shard"),
        (torch.optim.Adafactor, "plain"),
        (UnitSteps, "plain"),
        (UnitRows, "plain"),
    ],
)
def test_an_optimizer_of_whole_matrices_is_named_once(kind, wrapper):
    def check(parallel):
        model = wrap(parallel, pair()[0], wrapper)
        with caught() as found:
            train(model, kind(matrices(model), lr=0.0), parallel)
        [warning] = found
        assert str(warning.message).startswith(f"{kind.__name__} looks at whole matrices")
        assert warning.filename.endswith("twin.py")

    run_ranks(check, tp=2, **F64)


@pytest.mark.parametrize(("layout", "wrapper"), [({"tp": 2}, "plain"), ({"dp": 2}, "fully_shard")])
def test_each_group_of_an_optimizer_is_tried(layout, wrapper):
    def check(parallel):
        model = wrap(parallel, pair()[0], wrapper)
        groups = [{"params": matrices(model)[i::2], "whole": i == 1} for i in (0, 1)]
        with pytest.warns(UserWarning, match=r"ByGroup looks at whole matrices.*proj_k"):
            train(model, ByGroup(groups), parallel)

    run_ranks(check, **layout, **F64)


def test_a_step_can_be_compiled():
    def check(parallel):
        model, twin = pair()
        optimizer = sgd(model)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        train(model, optimizer, parallel)
        train(twin, sgd(twin))
        assert_twins(model, twin)

    run_ranks(check, tp=2, **F64)


@pytest.mark.parametrize(
    ("kind", "layout", "wrapper"),
    [
        (SignDescent, {"tp": 2}, "plain"),
        (torch.optim.NAdam, {"tp": 2}, "plain"),
        (torch.optim.Adafactor, {"cp": 2}, "ddp"),
        (SignDescent, {"dp": 2}, "fully_shard"),
    ],
)
def test_other_optimizers_and_layouts_are_exact_and_silent(kind, layout, wrapper):
    def check(parallel):
        model, twin = pair()
        wrapped = wrap(parallel, model, wrapper)
        state = torch.get_rng_state()
        with caught() as found:
            train(wrapped, kind(matrices(model)), parallel)
        train(twin, kind(matrices(twin)))
        assert [str(warning.message) for warning in found] == []
        assert torch.equal(state, torch.get_rng_state())
        assert_twins(model, twin)

    run_ranks(check, **layout, **F64)


@pytest.mark.parametrize("make", [sgd, lambda model: torch.optim.AdamW(model.parameters())])
def test_another_ranks_optimizer_state_is_refused(make):
    def check(parallel):
        model, twin = pair()
        optimizer, plain = make(model), make(twin)
        train(model, optimizer, parallel)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        files = [None] * 2
        dist.all_gather_object(files, file.getvalue())
        own, others = (torch.load(io.BytesIO(files[parallel.tp_rank - i])) for i in (0, 1))
        optimizer = make(model)
        with pytest.raises(
            RuntimeError, match=f"shards of tensor-parallel rank {1 - parallel.tp_rank}"
        ):
            optimizer.load_state_dict(others)
        assert not optimizer.state
        optimizer.load_state_dict(dict(own))  # as an earlier release saved it, without a mark
        optimizer.load_state_dict(own)
        train(model, optimizer, parallel, seeds=[2])
        train(twin, plain, seeds=range(3))
        assert_twins(model, twin)

    run_ranks(check, tp=2, **F64)


@pytest.mark.parametrize(
    ("layout", "split", "tracks", "training", "warns"),
    [
        ({"dp": 2}, False, True, True, True),
        ({"dp": 2}, False, False, True, True),
        ({"cp": 2}, True, True, True, True),
        ({"cp": 2}, False, True, True, False),  # before the split, each rank has the whole batch
        ({"dp": 2}, False, True, False, False),  # the remedy
    ],
)
def test_a_batch_norm_warns_exactly_if_it_is_wrong(layout, split, tracks, training, warns):
    def check(parallel):
        def build():
            torch.manual_seed(0)
            norm = nn.BatchNorm1d(3, track_running_stats=tracks)
            return nn.Sequential(nn.Conv1d(2, 3, 1), norm).double().train(training)

        model, twin = build(), build()
        x = torch.randn(4, 2, 6, dtype=torch.float64)
        mine = x.chunk(parallel.dp_size)[parallel.dp_rank]
        with caught() as found:
            for _ in range(4):
                model(parallel.split_sequence(mine, 2) if split else mine).sin().mean().backward()
                parallel.reduce_gradients(model)
                twin(x).sin().mean().backward()
        assert ["batch norm 1 (BatchNorm1d)" in str(w.message) for w in found] == [True] * warns
        if warns:
            assert found[0].filename == __file__
            assert not torch.allclose(model[0].weight.grad, twin[0].weight.grad)
        else:
            assert_close(model[0].weight.grad, twin[0].weight.grad, rtol=1e-10, atol=1e-12)

    run_ranks(check, **layout)
