import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.parallel.exchanges import buckets
from mindspeed_mm.testing import assert_replicas_equal, run_ranks
from tests.devices import FINEST
from tests.training.helpers import WRAPPERS, alone, assert_same, build, loss_of, whole, wrap

F64 = {"params_dtype": torch.float64}


def train(parallel, wrapper="plain", steps=3, make_optimizer=None, **options):
    model = wrap(parallel, build(parallel, **options), wrapper)
    optimizer = (make_optimizer or torch.optim.AdamW)(model.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for micro in range(2):
            loss_of(parallel, model, 2 * step + micro, tokens=3 + step).backward()
        parallel.reduce_gradients(model)
        parallel.clip_grad_norm_(model, 0.5)
        optimizer.step()
    return model


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "layout",
    [{"tp": 2, "cp": 2}, {"tp": 2, "dp": 2, "sequence_parallel": False}, {"dp": 3}],
    ids=str,
)
def test_accumulated_steps_with_dropout_match_one_device(layout, wrapper):
    def check(parallel):
        model = train(parallel, wrapper, dropout=0.2, depth=1)
        assert_replicas_equal(model, gradients=True)
        assert_same(model, train(alone(parallel), dropout=0.2, depth=1), tolerance=1e-8)

    run_ranks(check, **layout, **F64)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_fast_optimizers_with_a_rank_that_holds_no_head(wrapper, kind):
    def check(parallel):
        options = {"heads": 1, "kv_heads": 1, "steps": 2, "depth": 1}
        options["make_optimizer"] = lambda p, lr: torch.optim.AdamW(p, lr, **{kind: True})
        expected = train(alone(parallel), **options)
        assert_same(train(parallel, wrapper, **options), expected, tolerance=1e-8)

    run_ranks(check, tp=2, dp=2, **F64)


@pytest.mark.device
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_recomputation_repeats_dropout_when_ranks_hold_no_token_or_head(wrapper):
    def check(parallel):
        models = []
        for context, recompute in ((parallel, True), (alone(parallel), False)):
            model = build(context, heads=3, dropout=0.5, recompute=recompute)
            models.append(wrap(context, model, wrapper))
            loss_of(context, models[-1], tokens=3).backward()
            context.reduce_gradients(models[-1])
        assert_same(*models, gradients=True)

    run_ranks(check, tp=2, cp=2, params_dtype=FINEST)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.w * x


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_gather_does_not_shrink_the_gradient(wrapper):
    def gradient(parallel):
        model = wrap(parallel, Scale(), wrapper)
        y = model(parallel.split_sequence(torch.tensor([1.0, 2, 3, 4]), 0))
        parallel.gather_sequence(y, 0).sum().backward()
        parallel.reduce_gradients(model)
        return whole(model, gradients=True)["w"].item()

    assert run_ranks(gradient, cp=2) == [10, 10]


class Patchy(nn.Module):
    """Has parameters that are frozen, tied, never used, and used by one replica only."""

    def __init__(self):
        super().__init__()
        self.always, self.tied, self.frozen, self.never, self.rare = (
            nn.Linear(3, 3) for _ in range(5)
        )
        self.tied.weight = self.always.weight
        self.frozen.requires_grad_(False)
        self.up = ColumnParallelLinear(3, 5, sequence_parallel=False)
        self.down = RowParallelLinear(5, 3, sequence_parallel=False)

    def forward(self, replica):
        x = self.frozen.bias.new_full((2, 3), replica + 1.0)
        x = self.tied(self.frozen(self.always(x)))
        return (self.down(self.up(self.rare(x))) if replica else x).square().sum()


def patchy_reference(parallel):
    reference = build(alone(parallel), Patchy)
    ((reference(0) + reference(1)) / 2).backward()
    return reference


@pytest.mark.device
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("early", [False, True])
def test_frozen_tied_and_unused_parameters(wrapper, early):
    def check(parallel):
        model = wrap(parallel, build(parallel, Patchy), wrapper)
        for _ in range(2):
            model.zero_grad()
            loss = model(parallel.dp_rank)
            if early:
                small_buckets = mock.patch.object(buckets, "BUCKET_BYTES", 32)
                with small_buckets, parallel.reducing_gradients(model):
                    loss.backward()
            else:
                loss.backward()
                parallel.reduce_gradients(model)
            assert_same(model, patchy_reference(parallel), gradients=True)
            assert whole(model, gradients=True)["never.weight"] is None

    run_ranks(check, tp=2, dp=2, params_dtype=FINEST)


def count_elements_sent(call):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        call()
    return [c.args[0].numel() for c in spy.call_args_list if c.args[0].is_floating_point()]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_few_collectives_and_none_the_second_time(wrapper):
    def check(parallel):
        model = wrap(parallel, build(parallel), wrapper)
        loss_of(parallel, model).backward()
        sent = count_elements_sent(lambda: parallel.reduce_gradients(model))
        assert len(sent) == (2 if wrapper == "plain" else 1)
        parallel.clip_grad_norm_(model, 0.1)
        before = copy.deepcopy(whole(model, gradients=True))
        assert count_elements_sent(lambda: parallel.reduce_gradients(model)) == []
        assert_close(whole(model, gradients=True), before, rtol=0, atol=0)

    run_ranks(check, tp=2, dp=2)


def test_gradients_written_by_hand_and_of_several_dtypes_are_averaged():
    def check(parallel):
        rank = dist.get_rank()
        model = nn.ParameterList(
            torch.zeros(shape, dtype=dtype)
            for shape in ((), (3, 5), (0, 2), (40,))
            for dtype in (torch.float16, torch.float32)
        )
        for parameter in model:
            parameter.grad = torch.full_like(parameter, 40000 + 64 * rank)
        with mock.patch.object(buckets, "BUCKET_BYTES", 64):
            parallel.reduce_gradients(model)
        assert all((parameter.grad == 40032).all() for parameter in model)
        model[3].grad.fill_(rank)
        parallel.reduce_gradients(model)
        assert (model[3].grad == 0.5).all()

    run_ranks(check, dp=2)


@pytest.mark.parametrize("early", [False, True])
def test_sparse_gradients_stay_sparse(early):
    def check(parallel):
        table = nn.Embedding(4, 2, sparse=True)
        loss = table(torch.tensor([parallel.dp_rank])).sum()
        if early:
            with parallel.reducing_gradients(table):
                loss.backward()
        else:
            loss.backward()
        assert parallel.clip_grad_norm_(table, 2).item() == pytest.approx(1)
        assert table.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 0]
        torch.optim.SparseAdam(table.parameters()).step()

    run_ranks(check, dp=2)


@pytest.mark.device
def test_overlapped_buckets_leave_before_backward_ends():
    def check(parallel):
        model, reference = build(parallel), build(alone(parallel))
        for seed in range(2):
            loss_of(alone(parallel), reference, seed).backward()
        loss_of(parallel, model, 0).backward()
        with mock.patch.object(buckets, "BUCKET_BYTES", 2048), parallel.reducing_gradients(model):
            early = count_elements_sent(loss_of(parallel, model, 1).backward)
        assert len(early) > 4
        assert sum(early) == sum(parameter.numel() for parameter in model.parameters())
        assert_same(model, reference, gradients=True)
        torch.optim.SGD(model.parameters()).step()

    run_ranks(check, tp=2, cp=2, params_dtype=FINEST)


def test_overlap_with_a_gradient_that_arrives_twice():
    def check(parallel):
        layer, reference = build(parallel, Scale), build(parallel, Scale)
        x = torch.tensor([1.0, 3.0], requires_grad=True)
        reference(reference(x)).mean().backward()
        y = x[parallel.dp_rank]
        for _ in range(2):
            y = checkpoint(layer, y, use_reentrant=True)
        with parallel.reducing_gradients(layer):
            y.sum().backward()
        assert_same(layer, reference, gradients=True)

    run_ranks(check, dp=2)


def test_different_models_are_refused_on_every_rank():
    def check(parallel):
        model = nn.Linear(2, 2, bias=parallel.dp_rank == 0)
        with pytest.raises(ValueError, match=r"models differ in \['bias \[2\]"):
            parallel.reduce_gradients(model)
        with pytest.raises(TypeError, match="Expected the model, got a generator"):
            parallel.clip_grad_norm_(model.parameters(), 1.0)

    run_ranks(check, dp=2)
