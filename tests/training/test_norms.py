import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.parallel import get_parallel_context, shard_parameter
from mindspeed_mm.parallel.gradients import norms
from mindspeed_mm.testing import assert_replicas_equal, run_ranks
from tests.training.helpers import WRAPPERS, alone, assert_same, build, loss_of, whole, wrap


def test_a_replicated_gradient_counts_once():
    def norm(parallel):
        model = nn.Module()
        model.cut, model.copied = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(1))
        shard_parameter(model, "cut")
        model.cut.grad = torch.tensor([3.0 if parallel.tp_rank == 0 else 0.0])
        model.copied.grad = torch.tensor([4.0])
        result = parallel.clip_grad_norm_(model, 1.0)
        assert model.copied.grad.item() == pytest.approx(0.8)
        return result.item(), result.dtype

    assert run_ranks(norm, tp=2) == [(5, torch.float32)] * 2


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_clipping_is_torchs_own_also_with_shared_heads(wrapper):
    def check(parallel):
        model, reference = wrap(parallel, build(parallel), wrapper), build(alone(parallel))
        loss_of(parallel, model).backward()
        loss_of(alone(parallel), reference).backward()
        for limit, order in ((1e3, 1), (0.1, 2), (0.001, math.inf)):
            expected = nn.utils.clip_grad_norm_(reference.parameters(), limit, order)
            assert_close(
                parallel.clip_grad_norm_(model, limit, order), expected, rtol=1e-12, atol=0
            )
        assert_same(model, reference, gradients=True)

    run_ranks(check, tp=2, dp=2, params_dtype=torch.float64)


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_gradients_that_are_cast_in_batches_all_count_once(order, monkeypatch):
    monkeypatch.setattr(norms, "_ELEMENTS_AT_ONCE", 10)
    torch.manual_seed(0)
    grads = [
        torch.randn(shape).bfloat16() for shape in [(), (0, 3), (4,), (23,), (7, 3), (2, 3, 9)]
    ]
    grads += [torch.randn(5, 7), torch.randn(5, 7).T, torch.randn(13, dtype=torch.complex64)]
    model = nn.ParameterList(map(torch.empty_like, grads))
    for parameter, grad in zip(model, grads, strict=True):
        parameter.grad = grad
    expected = torch.cat([grad.abs().double().flatten() for grad in grads]).norm(order)
    assert_close(get_parallel_context().clip_grad_norm_(model, 1.0, order), expected.float())


def test_clipping_refuses_what_it_cannot_do():
    def check(parallel):
        with pytest.raises(ValueError, match="pipeline_model_parallel_size=2"):
            parallel.clip_grad_norm_(nn.Linear(1, 1), 1.0)

    run_ranks(check, pp=2)
    model, parallel = nn.Linear(1, 1), get_parallel_context()
    assert parallel.clip_grad_norm_(model, 1.0) == 0
    with pytest.raises(ValueError, match="max_norm=-1"):
        parallel.clip_grad_norm_(model, -1)
    model.bias.grad = torch.tensor([math.nan])
    with pytest.raises(RuntimeError, match="norm nan"):
        parallel.clip_grad_norm_(model, 1.0, error_if_nonfinite=True)


@pytest.mark.parametrize(
    "layout", [{"cp": 2}, {"dp": 2}, {"tp": 2, "cp": 2, "sequence_parallel": False}], ids=str
)
def test_token_mean_weighs_tokens_not_ranks(layout):
    def check(parallel):
        def mine(x):
            return parallel.split_sequence(x.chunk(parallel.dp_size)[parallel.dp_rank], 0)

        for weights, expected in (
            ([1, 1, 1, 0, 0, 0, 0, 1], 3.5),
            ([1, 0, 0, 0, 0, 0, 0, 0], 1.0),
            ([0] * 8, 0.0),
            (None, 4.5),
        ):
            scale = nn.ParameterList([torch.ones(())])
            losses = mine(torch.arange(1.0, 9)) * scale[0]
            if weights is not None:
                weights = mine(torch.tensor(weights)).bool()
                losses = losses.masked_fill(~weights, math.nan)
            loss = parallel.token_mean(losses, weights)
            loss.backward()
            parallel.reduce_gradients(scale)
            assert (loss.item(), scale[0].grad.item()) == (expected, expected)
        few = parallel.split_sequence(torch.tensor([3.0]).bfloat16(), 0)
        assert_close(parallel.token_mean(few), torch.tensor(3.0))
        with pytest.raises(ValueError, match=r"shape \[4\] and the losses \[4, 4\]"):
            parallel.token_mean(torch.ones(4, 4), torch.ones(4))
        with pytest.raises(TypeError, match="weights=4 must be a tensor"):
            parallel.token_mean(torch.ones(4), 4)

    run_ranks(check, **layout)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(wrapper):
    def check(parallel):
        inner = build(parallel, depth=1)
        model = wrap(parallel, inner, wrapper)
        optimizer = torch.optim.AdamW(model.parameters(), fused=wrapper == "ddp")
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        for overflow in (True, False):
            before = inner.last.bias.clone()
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                scaler.scale(loss_of(parallel, model)).backward()
            if overflow and dist.get_rank() == 3:
                grad = inner.blocks[0].attn.proj_q.weight.grad
                getattr(grad, "_local_tensor", grad)[1, 1] = math.inf
            parallel.reduce_gradients(model)
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(before, inner.last.bias) == overflow
            assert scaler.get_scale() == 128
        assert_replicas_equal(model)

    run_ranks(check, tp=2, dp=2)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_bfloat16_autocast_keeps_float32_gradients(wrapper):
    def check(parallel):
        model, reference = wrap(parallel, build(parallel), wrapper), build(alone(parallel))
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(parallel, model)
        loss.backward()
        parallel.reduce_gradients(model)
        loss_of(alone(parallel), reference).backward()
        expected = whole(reference, gradients=True)
        for name, grad in whole(model, gradients=True).items():
            assert grad.dtype == torch.float32
            assert 0 < (grad - expected[name]).norm() < 0.05 * expected[name].norm(), name

    run_ranks(check, tp=2, cp=2)
