import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mindspeed_mm.testing import assert_replicas_equal, run_ranks
from tests.training.helpers import WRAPPERS, alone, assert_same, build, loss_of, wrap


def refused():
    return pytest.raises(RuntimeError, match=r"not averaged.*parallel\.reduce_gradients\(model\)")


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_step_needs_a_reduction_after_the_last_backward(wrapper):
    def check(parallel):
        model = wrap(parallel, copy.deepcopy(build(parallel, depth=1)), wrapper)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            loss_of(parallel, model).backward()
            with refused():
                optimizer.step()
            parallel.reduce_gradients(model)
            for parameter in model.parameters():
                parameter.grad = parameter.grad / 2
            optimizer.step()

    run_ranks(check, tp=2)


def test_what_the_guard_covers():
    def check(parallel):
        def step(model, context=parallel):
            loss_of(context, model).backward()
            torch.optim.SGD(p for p in model.parameters() if p.requires_grad).step()

        only_plain = build(parallel, depth=1)
        only_plain.blocks.requires_grad_(False)
        with refused():
            step(only_plain)
        step(build(alone(parallel), depth=1), alone(parallel))
        step(nn.Linear(5, 5))
        # Without TP, these leave nothing to do.
        step(parallel.fully_shard(build(parallel, depth=1)))
        step(DistributedDataParallel(build(parallel, depth=1)))

        model = build(parallel, depth=1)
        optimizer = torch.optim.SGD(model.parameters())
        with refused():
            optimizer.step(lambda: loss_of(parallel, model).backward())
        optimizer.step(closure=lambda: parallel.reduce_gradients(model))
        loss_of(parallel, model).backward()
        parallel.destroy()
        optimizer.step()

    run_ranks(check, dp=2)


def test_the_guard_can_be_switched_off_and_the_replica_check_sees_the_drift():
    def check(parallel):
        model = build(parallel, depth=1)
        assert_replicas_equal(model)
        loss_of(parallel, model).backward()
        with pytest.raises(AssertionError, match=r"On rank 1, first\.weight\.grad"):
            assert_replicas_equal(model, gradients=True)
        torch.optim.SGD(model.parameters()).step()
        with pytest.raises(AssertionError, match=r"On rank 1, first\.weight: "):
            assert_replicas_equal(model)

    run_ranks(check, tp=2, require_reduced_gradients=False)


def test_the_replica_check_sees_one_shard_and_one_shared_head():
    def check(parallel):
        for name, row in (("proj_q", -1), ("proj_k", 0)):
            model = build(parallel, depth=1)
            if dist.get_rank() % (4 if name == "proj_q" else 2) == 1:
                getattr(model.blocks[0].attn, name).weight.data[row] += 1e-3
            with pytest.raises(AssertionError, match=rf"blocks\.0\.attn\.{name}\.weight"):
                assert_replicas_equal(model)

    run_ranks(check, tp=2, dp=2)


@pytest.mark.parametrize("how", ["no_sync", "inner module"])
def test_a_backward_pass_that_ddp_skipped_is_reduced_in_full(how):
    def check(parallel):
        model, reference = parallel.ddp(build(parallel, depth=1)), build(alone(parallel), depth=1)
        loss_of(parallel, model, 0).backward()
        with model.no_sync():
            if how == "no_sync":
                loss_of(parallel, model, 1).backward()
        if how == "inner module":
            loss_of(parallel, model.module, 1).backward()
        with refused():
            torch.optim.SGD(model.parameters()).step()
        parallel.reduce_gradients(model)
        for seed in range(2):
            loss_of(alone(parallel), reference, seed).backward()
        assert_same(model, reference, gradients=True)

    run_ranks(check, dp=2, params_dtype=torch.float64)


def test_stock_wrappers_on_shards_are_refused():
    def check(parallel):
        model = build(parallel, depth=1)
        with pytest.raises(ValueError, match=r"would overwrite the shards.*parallel\.ddp"):
            DistributedDataParallel(model)
        assert_same(model, build(alone(parallel), depth=1))
        torch.distributed.fsdp.fully_shard(model, mesh=parallel.mesh["tp"])
        with pytest.raises(ValueError, match=r"Use parallel\.fully_shard"):
            parallel.reduce_gradients(model)

    run_ranks(check, tp=2)


def test_an_optimizer_from_before_the_parameters_were_replaced_is_refused():
    def check(parallel):
        for call, device in (("fully_shard", "cpu"), ("materialize", "meta")):
            with torch.device(device):
                model = build(parallel, depth=1)
            optimizer = torch.optim.SGD(model.parameters())
            getattr(parallel, call)(model)
            with pytest.raises(RuntimeError, match=f"Build the optimizer after {call}"):
                optimizer.step()
            torch.optim.SGD(model.parameters()).step()

    run_ranks(check, dp=2)


@pytest.mark.parametrize("wrapper", ["plain", pytest.param("fully_shard", marks=pytest.mark.slow)])
def test_copies_that_differ_are_reported_without_being_asked(wrapper):
    def train(parallel, clip):
        model = wrap(parallel, build(parallel, depth=1), wrapper)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for _ in range(4):
            loss_of(parallel, model).backward()
            parallel.reduce_gradients(model)
            clip(model)
            optimizer.step()

    def check(parallel):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The ranks' copies")
            train(parallel, lambda model: parallel.clip_grad_norm_(model, 0.01))
        with pytest.warns(UserWarning, match=r"differ, such as first\.weight.*not torch's"):
            train(parallel, lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
        torch.manual_seed(parallel.dp_rank)
        with pytest.warns(UserWarning, match=r"2 parameter\(s\) differ.*the same seed"):
            parallel.reduce_gradients(nn.Linear(5, 5))

    run_ranks(check, tp=2, dp=2)
