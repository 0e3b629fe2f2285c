"""The kit on mixtures of experts, whose routers and experts see lists of tokens."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from mindspeed_mm.models.common.moe import GroupedExperts, MixtureOfExperts, Router
from mindspeed_mm.testing import assert_matches_one_device, assert_replicas_equal, run_ranks
from mindspeed_mm.testing.comparing.seeded import seeded_normal

DIM = 24
X = seeded_normal("x", 3, 13, DIM).float()  # with the batch first, the ranks' tokens interleave


def on_last_rank(layer):
    stage = layer.parallel.groups.stage
    return stage.size > 1 and stage.rank == stage.size - 1


class WrongExperts(GroupedExperts):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) * (1.05 if on_last_rank(self) else 1.0)


class WrongScores(Router):
    def _logits(self, tokens):
        return super()._logits(tokens) * (1.05 if on_last_rank(self) else 1.0)


class WrongChoice(Router):
    def choose(self, scores):
        return super().choose(-scores if on_last_rank(self) else scores)


class WrongSum(MixtureOfExperts):
    def forward(self, x):
        return super().forward(x) * (1.05 if on_last_rank(self) else 1.0)


class Tied(Router):
    """Experts 0 and 1 tie for every token, and rounding favours another one in a layout."""

    def _logits(self, tokens):
        logits = super()._logits(tokens)
        nudge = 1e-6 if self.parallel.groups.stage.size > 1 else -1e-6
        return torch.cat([logits[:, 1:2] + nudge, logits[:, 1:]], 1)


def two_mixtures(name=None, cls=None):
    model = nn.Sequential(*(MixtureOfExperts(DIM, 10, 5, 2, sequence_dim=1) for _ in range(2)))
    if name is not None:
        model.get_submodule(name).__class__ = cls
    return model


@pytest.fixture
def recorder(golden, tmp_path):
    (log := tmp_path / "log").mkdir()
    return replace(golden, folder=tmp_path, update_log=log)


slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "cls", "layout"),
    [
        ("1.experts", WrongExperts, {"cp": 2, "ep": 2}),
        slow("0", WrongSum, {"dp": 2, "ep": 2}),
        slow("1", WrongSum, {"tp": 2, "cp": 2, "ep": 2, "sequence_parallel": False}),
        slow("1.router", WrongScores, {"tp": 2, "cp": 2, "ep": 4}),
        slow("0.router", WrongChoice, {"cp": 2, "ep": 2}),
        slow("0.experts", WrongExperts, {"dp": 2, "ep": 2}),
    ],
)
def test_a_fault_is_found_in_its_own_layer(name, cls, layout, recorder):
    blamed = rf"first module whose output differs is {name} \({cls.__name__}\)"
    build = partial(two_mixtures, name, cls)
    with pytest.raises(AssertionError, match=blamed):
        assert_matches_one_device(build, X, 1, perturb=0.2, **layout)
    with pytest.raises(AssertionError, match=blamed):
        recorder.module(build, X, 1, dtype=torch.bfloat16, **layout)


def test_a_near_tie_is_decided_as_on_one_device():
    build = partial(two_mixtures, "0.router", Tied)
    assert_matches_one_device(build, X, 1, perturb=0.2, cp=2, ep=2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_near_ties_do_not_count_as_one_devices_error(dtype, recorder):
    build = partial(two_mixtures, "0.router", Tied)
    recorder.module(build, X, 1, dtype=dtype, dp=2, cp=2, ep=4)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_an_expert_is_compared_with_its_own_copies(fsdp):
    def check(parallel):
        model = two_mixtures().append(nn.Tanh())
        model = parallel.fully_shard(model) if fsdp else model
        model(parallel.split_sequence(X + parallel.dp_rank, 1)).sum().backward()
        parallel.reduce_gradients(model)
        assert_replicas_equal(model, gradients=True)
        if not fsdp:
            model[1].experts.down_proj.data += on_last_rank(model[1])
            with pytest.raises(AssertionError, match=r"On rank 3, 1\.experts\.down_proj"):
                assert_replicas_equal(model)

    run_ranks(check, tp=2, dp=2, ep=2)
