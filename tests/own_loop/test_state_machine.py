"""A user does the usual things in random order, to our model and to its twin in plain torch.

Every rank runs the same seeded machine. Its choices depend on the twin alone, so the ranks stay in
step, and each comparison sees whole tensors, so they fail together.
"""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn
from torch.testing import assert_close

from mindspeed_mm import checkpoint
from mindspeed_mm.testing import run_ranks
from tests.own_loop.twin import F64, assert_twins, batch, loss_of, pair
from tests.training.helpers import WRAPPERS, wrap

SEEDS = st.integers(0, 50)
PARTS = ["embed", "blocks.0", "blocks.1.attn", "blocks.1.up", "head"]  # the rest always trains


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3)


class User(RuleBasedStateMachine):
    def __init__(self, parallel, wrapper, folder, done):
        super().__init__()
        self.parallel, self.wrapper, self.folder, self.done = parallel, wrapper, folder, done
        self.model, self.twin = pair()
        self.ema, self.twin_ema = copy.deepcopy(self.model), copy.deepcopy(self.twin)
        if wrapper == "fully_shard":
            parallel.fully_shard(self.ema)
        self.wrapped = wrap(parallel, self.model, wrapper)
        self.optimizer, self.twin_optimizer = None, adam(self.twin)
        self.has_gradients = False

    def lazy_optimizer(self):
        """It is built as late as possible, after whatever passes have come before."""
        self.optimizer = self.optimizer or adam(self.model)
        return self.optimizer

    @rule(seed=SEEDS, how=st.sampled_from(["plain", "without sync", "overlapped"]))
    def accumulate(self, seed, how):
        self.done.add("accumulate")
        syncs = how != "without sync"
        if self.wrapper == "fully_shard":
            self.model.set_requires_gradient_sync(syncs)
        with self.wrapped.no_sync() if self.wrapper == "ddp" and not syncs else nullcontext():
            loss = loss_of(self.wrapped, seed, self.parallel)
            overlap = self.parallel.reducing_gradients(self.wrapped)
            with overlap if how == "overlapped" else nullcontext():
                loss.backward()
        loss_of(self.twin, seed).backward()
        self.has_gradients = True

    @rule(seed=SEEDS, set_to_none=st.booleans())
    def train(self, seed, set_to_none):
        self.accumulate(seed, "plain")
        self.step(set_to_none)

    @precondition(lambda self: self.has_gradients)
    @rule(set_to_none=st.booleans())
    def step(self, set_to_none):
        self.done.add("step")
        self.parallel.reduce_gradients(self.wrapped)
        for optimizer in (self.lazy_optimizer(), self.twin_optimizer):
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        self.has_gradients = False

    @precondition(lambda self: self.has_gradients)
    @rule(limit=st.sampled_from([0.1, 100.0]))
    def clip(self, limit):
        self.done.add("clip")
        expected = nn.utils.clip_grad_norm_(self.twin.parameters(), limit)
        assert_close(
            self.parallel.clip_grad_norm_(self.wrapped, limit), expected, rtol=1e-9, atol=0
        )

    @rule(seed=SEEDS, of_ema=st.booleans(), mode=st.sampled_from(["no_grad", "inference_mode"]))
    def validate(self, seed, of_ema, mode):
        self.done.add("validate")
        model, twin = (self.ema, self.twin_ema) if of_ema else (self.wrapped, self.twin)
        ids, _ = batch(seed)
        with getattr(torch, mode)():
            assert_close(model(ids), twin(ids), rtol=1e-9, atol=1e-9)

    @rule(part=st.sampled_from(PARTS))
    def freeze_or_unfreeze(self, part):
        trains = next(self.twin.get_submodule(part).parameters()).requires_grad
        self.done.add("freeze" if trains else "unfreeze")
        for each in (self.model, self.twin):
            each.get_submodule(part).requires_grad_(not trains)

    @rule()
    def update_ema(self):
        self.done.add("ema")
        with torch.no_grad():
            for slow, fast in ((self.ema, self.model), (self.twin_ema, self.twin)):
                for mean, parameter in zip(slow.parameters(), fast.parameters(), strict=True):
                    mean.lerp_(parameter, 0.3)

    @precondition(lambda self: not self.has_gradients)
    @rule()
    def save_and_resume(self):
        """The new model is wrapped while its parts are frozen as the twin's are."""
        self.done.add("resume")
        checkpoint.save(self.folder, self.wrapped, self.lazy_optimizer())
        self.model, _ = pair(seed=1)
        for name, parameter in self.twin.named_parameters():
            self.model.get_parameter(name).requires_grad_(parameter.requires_grad)
        self.wrapped, self.optimizer = wrap(self.parallel, self.model, self.wrapper), None
        checkpoint.load(self.folder, self.wrapped, self.lazy_optimizer())
        self.twin.zero_grad()

    def teardown(self):
        # Not an invariant: reading the weights would put FSDP in order between any two steps.
        assert_twins(self.model, self.twin)
        assert_twins(self.ema, self.twin_ema)


def play(parallel, wrapper, folder, examples, steps):
    done = set()
    machine = seed(parallel.tp_size + 2 * parallel.cp_size + len(wrapper))(
        lambda: User(parallel, wrapper, folder, done)
    )
    limits = settings(
        max_examples=examples,
        stateful_step_count=steps,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning)
        run_state_machine_as_test(machine, settings=limits)
    return done


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 2}, {"dp": 2}], ids=str)
def test_a_user_gets_one_devices_run(layout, wrapper, tmp_path):
    done, _ = run_ranks(lambda p: play(p, wrapper, tmp_path / "run", 4, 16), **layout, **F64)
    assert {"accumulate", "step"} <= done


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("layout", [{"tp": 2, "cp": 2}, {"tp": 2, "dp": 2}], ids=str)
def test_long_runs_on_two_axes(layout, wrapper, tmp_path):
    done, *_ = run_ranks(lambda p: play(p, wrapper, tmp_path / "run", 12, 30), **layout, **F64)
    assert done == {"accumulate", "step", "clip", "validate", "freeze", "unfreeze", "ema", "resume"}
