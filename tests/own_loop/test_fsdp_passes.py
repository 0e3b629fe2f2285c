"""Under FSDP, a forward pass without a backward pass leaves nothing behind."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.testing import assert_close

from mindspeed_mm.testing import run_ranks
from tests.own_loop.twin import F64, assert_twins, batch, loss_of, pair, sgd, train


@pytest.mark.parametrize("options", [{}, {"reshard_after_forward": False}], ids=str)
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "enable_grad"])
def test_validation_before_the_optimizer_is_built(mode, options):
    def check(parallel):
        model, twin = pair()
        parallel.fully_shard(model, **options)
        with getattr(torch, mode)():
            loss = loss_of(model, 0, parallel)
        train(model, sgd(model), parallel)
        train(twin, sgd(twin))
        assert loss > 0
        assert_twins(model, twin)

    run_ranks(check, dp=2, **F64)


@pytest.mark.parametrize("mode", ["no_grad", "enable_grad"])
def test_an_ema_teacher(mode):
    def distil(student, teacher, parallel):
        optimizer = sgd(student)
        for seed in range(3):
            ids, _ = batch(seed, parallel)
            with getattr(torch, mode)():
                target = teacher(ids).detach()
            F.mse_loss(student(ids), target).backward()
            if parallel:
                parallel.reduce_gradients(student)
            optimizer.step()
            optimizer.zero_grad()
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.data.mul_(0.5).add_(fast.data, alpha=0.5)

    def check(parallel):
        (student, plain_student), (teacher, plain_teacher) = pair(0), pair(1)
        distil(parallel.fully_shard(student), parallel.fully_shard(teacher), parallel)
        distil(plain_student, plain_teacher, None)
        assert_twins(student, plain_student)
        assert_twins(teacher, plain_teacher)

    run_ranks(check, cp=2, **F64)


def test_the_head_can_be_used_after_the_forward_pass():
    def check(parallel):
        model, twin = pair()
        parallel.fully_shard(model)
        for each, context in ((model, parallel), (twin, None)):
            hidden = each(batch(0, context)[0], with_head=False)
            (
                each.head(hidden).square().mean() + F.linear(hidden, each.head.weight).mean()
            ).backward()
            if context:
                parallel.reduce_gradients(each)
            sgd(each).step()
        assert_twins(model, twin)
        with torch.no_grad():
            ids, _ = batch(1, parallel)
            assert_close(model.head(model(ids, with_head=False)), twin(ids))

    run_ranks(check, dp=2, **F64)


def test_what_is_done_to_an_attribute_reaches_the_parameter():
    def check(parallel):
        model, twin = pair()
        for each, context in ((parallel.fully_shard(model), parallel), (twin, None)):
            loss_of(each, 0, context)
            each.embed.weight.requires_grad_(False)
            nn.init.constant_(each.head.weight, 0.5)
            train(each, sgd(each), context)
        assert_twins(model, twin)

    run_ranks(check, dp=2, **F64)


def test_a_teachers_head_sees_its_update_and_unshard_is_respected():
    @torch.no_grad()
    def check(parallel):
        (model, twin), ids = pair(), batch(0)[0]
        hidden = parallel.fully_shard(model)(ids, with_head=False)
        for each in (model, twin):
            each.head.weight.data.mul_(2)
        assert_close(model.head(hidden), twin(ids))
        model.unshard()
        assert_close(F.linear(model(ids, False), model.head.weight, model.head.bias), twin(ids))

    run_ranks(check, dp=2, **F64)


def test_an_optimizer_of_the_gathered_copy_is_refused():
    def check(parallel):
        model = parallel.fully_shard(pair()[0])
        loss = loss_of(model, 0, parallel)
        optimizer = torch.optim.SGD([model.head.weight])
        loss.backward()
        with pytest.raises(RuntimeError, match=r"would not train them.*model\.parameters\(\)"):
            optimizer.step()

    run_ranks(check, dp=2, **F64)


def test_the_root_is_gathered_once_in_a_step():
    def check(parallel):
        model = parallel.fully_shard(pair()[0])
        gather = _fsdp_param_group.foreach_all_gather
        with mock.patch.object(_fsdp_param_group, "foreach_all_gather", wraps=gather) as spy:
            loss = loss_of(model, 0, parallel)
            model.zero_grad()
            loss.backward()
        return spy.call_count

    assert run_ranks(check, dp=2, **F64) == [1 + 2 * 2] * 2
