"""What has been reduced is known, however the gradients came about."""

import io
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing import assert_close

from mindspeed_mm.testing import run_ranks
from tests.own_loop.twin import F64, assert_twins, loss_of, pair, sgd, train
from tests.training.helpers import whole, wrap

LAYOUTS = pytest.mark.parametrize("layout", [{"tp": 2}, {"dp": 2}], ids=str)


def assign(parameter, grad):
    parameter.grad = grad


def write_data(parameter, grad):
    if parameter.grad is None:
        parameter.grad = torch.empty_like(parameter)
    parameter.grad.data.copy_(grad)


@LAYOUTS
@pytest.mark.parametrize("put", [assign, write_data])
def test_gradients_from_autograd_grad_are_reduced_by_clipping(layout, put):
    def steps(model, parallel, clip):
        optimizer = sgd(model)
        for seed in range(3):
            grads = torch.autograd.grad(loss_of(model, seed, parallel), list(model.parameters()))
            for parameter, grad in zip(model.parameters(), grads, strict=True):
                put(parameter, grad)
            clip()
            optimizer.step()

    def check(parallel):
        model, twin = pair()
        steps(model, parallel, lambda: parallel.clip_grad_norm_(model, 0.3))
        steps(twin, None, lambda: nn.utils.clip_grad_norm_(twin.parameters(), 0.3))
        assert_twins(model, twin)

    run_ranks(check, **layout, **F64)


def test_the_guard_sees_autograd_grad_only_if_it_reaches_the_gradients():
    def check(parallel):
        model, _ = pair()
        optimizer = sgd(model)
        train(model, optimizer, parallel)
        [grad] = torch.autograd.grad(loss_of(model, 2, parallel), [model.head.weight])
        optimizer.step()
        model.head.weight.grad = grad
        with pytest.raises(RuntimeError, match=r"1 gradient\(s\) that were not.*head\.weight"):
            optimizer.step()

    run_ranks(check, dp=2, **F64)


def test_a_reduced_gradient_may_be_scaled_after_another_was_looked_at():
    def check(parallel):
        model, _ = pair()
        loss_of(model, 0, parallel).backward()
        parallel.reduce_gradients(model)
        torch.autograd.grad(loss_of(model, 1, parallel), [model.head.weight])
        before = model.head.weight - model.head.weight.grad.mul_(0.5)
        torch.optim.SGD(model.parameters(), lr=1).step()
        assert_close(model.head.weight, before)

    run_ranks(check, dp=2, **F64)


def test_a_term_that_is_added_after_ddps_backward_is_reduced():
    def check(parallel):
        model, twin = pair()
        for each, wrapped, context in ((model, parallel.ddp(model), parallel), (twin, twin, None)):
            [term] = torch.autograd.grad(loss_of(each, 1, context), [each.head.weight])
            loss_of(wrapped, 0, context).backward()
            each.head.weight.grad += term
        parallel.reduce_gradients(model)
        assert_close(model.head.weight.grad, twin.head.weight.grad, rtol=1e-10, atol=0)

    run_ranks(check, dp=2, **F64)


def test_master_weights_that_get_their_gradients_through_data():
    def check(parallel):
        master = nn.ParameterList([torch.zeros(())])
        optimizer = torch.optim.SGD(master.parameters(), lr=1)
        for _ in range(3):
            write_data(master[0], torch.tensor(2.0 * parallel.dp_rank))
            parallel.reduce_gradients(master)
            optimizer.step()
        return master[0].item()

    assert run_ranks(check, dp=2) == [-3, -3]


def test_clipping_sends_no_gradient_after_unscaling_but_does_after_a_later_write():
    def check(parallel):
        model = nn.Linear(2, 1, bias=False)
        model(torch.ones(2)).backward()
        parallel.reduce_gradients(model)
        model.weight.grad /= 2
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            parallel.clip_grad_norm_(model, 10)
        assert [call.args[0].dtype for call in spy.call_args_list] == [torch.int32]
        model.weight.grad.fill_(2 * parallel.dp_rank)
        assert parallel.clip_grad_norm_(model, 10).item() == pytest.approx(2**0.5)

    run_ranks(check, dp=2)


@pytest.mark.parametrize("late", ["blocks.0", "head"])
@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
def test_a_part_that_is_unfrozen_after_wrapping(wrapper, late):
    def check(parallel):
        model, twin = pair()
        for each, context in ((model, parallel), (twin, None)):
            each.get_submodule(late).requires_grad_(False)
            wrapped = wrap(parallel, each, wrapper) if context else each
            optimizer = sgd(each)
            train(wrapped, optimizer, context)
            each.requires_grad_(True)
            train(wrapped, optimizer, context)
        assert_twins(model, twin)

    run_ranks(check, dp=2, **F64)


def test_freezing_after_a_step_that_ended_under_no_sync():
    def check(parallel):
        model, twin = pair()
        wrapped, ours, theirs = parallel.ddp(model), sgd(model), sgd(twin)
        with wrapped.no_sync():
            train(wrapped, ours, parallel, seeds=[0])
        train(twin, theirs, seeds=[0])
        for each in (model, twin):
            each.blocks[0].requires_grad_(False)
        train(wrapped, ours, parallel)
        train(twin, theirs)
        assert_twins(model, twin)

    run_ranks(check, dp=2, **F64)


def test_ddp_alone_cannot_step_on_what_it_never_took_over():
    def check(parallel):
        model, _ = pair()
        model.head.requires_grad_(False)
        wrapped = parallel.ddp(model)
        loss_of(wrapped.requires_grad_(True), 0, parallel).backward()
        with pytest.raises(RuntimeError, match=r"2 gradient\(s\) that were not.*head\.weight"):
            sgd(model).step()

    run_ranks(check, dp=2, **F64)


def test_a_block_that_is_unfrozen_under_fsdp_with_mixed_precision():
    def check(parallel):
        model, twin = pair()
        model.blocks[0].requires_grad_(False)
        policy = MixedPrecisionPolicy(torch.float32, torch.float64)
        loss_of(parallel.fully_shard(model, mp_policy=policy), 0, parallel).backward()
        model.requires_grad_(True).zero_grad()
        loss_of(model, 1, parallel).backward()
        parallel.reduce_gradients(model)
        loss_of(twin, 1).backward()
        assert_close(whole(model, True), whole(twin, True), rtol=1e-4, atol=1e-5)

    run_ranks(check, dp=2, **F64)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"dp": 2}], ids=str)
@pytest.mark.parametrize("finish", ["reduce_gradients", "clip_grad_norm_"])
def test_gradients_that_fsdp_holds_back_are_finished(layout, finish):
    def check(parallel):
        model, twin = pair()
        parallel.fully_shard(model).set_requires_gradient_sync(False)
        ours, theirs = sgd(model), sgd(twin)
        for step in range(2):
            for seed in (step, step + 2):
                loss_of(model, seed, parallel).backward()
                loss_of(twin, seed).backward()
            with pytest.raises(RuntimeError, match=r"set_requires_gradient_sync\(False\)"):
                ours.step()
            getattr(parallel, finish)(model, *[math.inf] * (finish == "clip_grad_norm_"))
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
        assert_twins(model, twin)

    run_ranks(check, **layout, **F64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_norm": -1}, "max_norm=-1 must not be negative"),
        ({"max_norm": 1, "norm_type": "two"}, "could not convert"),
        ({"max_norm": 2}, r"max_norm differs between ranks: \['1.0', '2.0'\]"),
    ],
)
def test_a_bad_argument_of_clipping_on_one_rank_raises_on_all(arguments, message):
    def check(parallel):
        model, _ = pair()
        loss_of(model, 0, parallel).backward()
        parallel.reduce_gradients(model)
        with pytest.raises(ValueError, match=message):
            parallel.clip_grad_norm_(model, **(arguments if dist.get_rank() else {"max_norm": 1}))
        with pytest.raises(TypeError, match="Expected the model, got a generator"):
            parallel.reduce_gradients(model.parameters() if dist.get_rank() else model)
        assert parallel.clip_grad_norm_(model, 1) > 0

    run_ranks(check, tp=2, **F64)


@pytest.mark.parametrize("wrapper", ["plain", "fully_shard"])
def test_the_first_gradient_that_is_not_finite_is_named(wrapper):
    def check(parallel):
        model = wrap(parallel, pair()[0], wrapper)
        for name in ("blocks.1.up.weight", "blocks.0.norm.bias"):
            for place, value in ((0, math.nan), (-1, math.inf)):
                model.zero_grad()
                loss_of(model, 0, parallel).backward()
                if dist.get_rank() == 1:
                    grad = model.get_parameter(name).grad
                    getattr(grad, "_local_tensor", grad).view(-1)[place] = value
                parallel.reduce_gradients(model)
                with pytest.raises(RuntimeError, match=f"not finite is {name}\\."):
                    parallel.clip_grad_norm_(model, 1.0, error_if_nonfinite=True)

    run_ranks(check, tp=2, **F64)


@pytest.mark.parametrize("wrapper", ["plain", "ddp"])
def test_the_record_stays_out_of_saved_parameters(wrapper):
    def check(parallel):
        model, _ = pair()
        train(wrap(parallel, model, wrapper), sgd(model), parallel)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            torch.save(dict(model.named_parameters()), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert_close(loaded, dict(model.named_parameters()))

    run_ranks(check, dp=2, **F64)
