from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from mindspeed_mm.models.common import communications
from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.exchanges import collectives, transport
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.testing import run_ranks
from tests.devices import finest_dtype


def check_collectives(parallel, cut, dim):
    """Hold each collective to its formula on all ranks' inputs, which autograd can derive."""

    def drawn(*shape):
        return torch.randn(shape).to(parallel.device, finest_dtype(parallel.device))

    group, other = parallel.groups.cp, Partition(cut.sizes[::-1])
    whole = Partition((cut.total,) * len(cut))
    operations = [
        (
            cut,
            lambda xs: [torch.cat(xs, dim)] * len(xs),
            collectives.all_gather,
            (dim, group, cut),
        ),
        (
            whole,
            lambda xs: sum(xs).split(cut.sizes, dim),
            collectives.reduce_scatter,
            (dim, group, cut),
        ),
        (whole, lambda xs: [sum(xs)] * len(xs), collectives.all_reduce, (group,)),
        (
            cut,
            lambda xs: torch.cat(xs, dim).split(other.sizes, dim),
            collectives.repartition,
            (dim, group, cut, other),
        ),
    ]
    for lengths, formula, collective, args in operations:
        inputs = [drawn(n, 3).transpose(0, dim).requires_grad_() for n in lengths.sizes]
        expected = formula(inputs)
        upstream = [drawn(*y.shape) for y in expected]
        grads = torch.autograd.grad(expected, inputs, upstream)
        actual = collective(inputs[group.rank], *args)
        assert_close(actual, expected[group.rank])
        (grad,) = torch.autograd.grad(actual, inputs[group.rank], upstream[group.rank])
        assert_close(grad, grads[group.rank])


@pytest.mark.device
@pytest.mark.parametrize("dim", [0, 1])
def test_each_backward_is_the_adjoint(dim):
    run_ranks(check_collectives, Partition((4, 0, 1)), dim, cp=3)


def test_even_pieces_take_the_gather_and_reduce_scatter_of_nccl_and_hccl():
    def check(parallel):
        native = mock.patch.object(transport, "has_native_collectives", return_value=True)
        with native, torch.profiler.profile() as profile:
            for sizes, dim in (((2, 2), 0), ((2, 2), 1), ((3, 1), 0)):
                check_collectives(parallel, Partition(sizes), dim)
        names = {event.name.removeprefix("_c10d_functional::") for event in profile.events()}
        assert {
            "all_gather_into_tensor",
            "reduce_scatter_tensor",
            "mindspeed_mm::gather.wait",
            "mindspeed_mm::all_reduce.start",
        } <= names

    run_ranks(check, cp=2, device="cpu")


def test_cudas_autocast_does_not_widen_an_uneven_reduce_scatter():
    join = collectives.gathering(0, Group((0, 1)), Partition((2, 1))).adjoint()._joined
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            terms = torch.empty(12, dtype=torch.bfloat16, device="cuda")
            assert terms.sum().dtype == torch.float32
            assert join(terms, [[2, 3], [2, 3]]).dtype == torch.bfloat16
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_long_messages_and_errors_reach_every_rank():
    def check(parallel):
        group = parallel.groups.replica_host
        assert gather_results(group, lambda: "é" * 900 * group.rank) == ["", "é" * 900]
        with pytest.raises(ZeroDivisionError, match="division by zero"):
            gather_results(group, lambda: 1 / group.rank)

    run_ranks(check, cp=2)


@pytest.mark.parametrize("transposed", [False, True])
def test_all_to_all_trades_tokens_for_heads(transposed):
    def check(parallel):
        whole, rank = torch.arange(192).view(3, 8, 4, 2), parallel.cp_rank
        mine = parallel.split_sequence(whole, 1)
        mine = (
            mine.transpose(0, 2).contiguous().transpose(0, 2) if transposed else mine.contiguous()
        )
        heads = communications.all_to_all(mine, parallel.cp_pg)
        assert torch.equal(heads, whole[:, :, 2 * rank : 2 * rank + 2])
        assert torch.equal(communications.all_to_all(heads, parallel.cp_pg, 1, 2), mine)
        uneven = communications.all_to_all(mine, parallel.cp_pg, 2, 1, [3, 1], [4, 4])
        assert torch.equal(uneven, whole.split([3, 1], 2)[rank])

    run_ranks(check, cp=2, device="cpu")


def test_ported_split_down_and_gather_up_give_one_device_gradients():
    def check(parallel):
        def loss(before, inside, split, gather):
            return gather(split(before * torch.arange(5.0)).square() * inside).sin().sum()

        weights = torch.nn.ParameterList([torch.tensor(0.3), torch.tensor(0.7)])
        expected = torch.autograd.grad(loss(*weights, lambda x: x, lambda x: x), list(weights))
        loss(
            *weights,
            lambda x: communications.split_forward_gather_backward_with_cp(x, 0),
            lambda x: communications.gather_forward_split_backward(x, parallel.cp_pg, 0, "up"),
        ).backward()
        parallel.reduce_gradients(weights)
        assert_close(tuple(w.grad for w in weights), expected)

    run_ranks(check, cp=2, device="cpu")


def test_ported_options():
    def check(parallel):
        group, x = parallel.cp_pg, torch.ones(2, requires_grad=True)
        gathered = communications.gather_forward_split_backward(x, group, 0)
        (gathered.sum() * (1 + 2 * dist.get_rank())).backward()
        assert x.grad.tolist() == [2, 2]  # the mean of 1 and 3
        ends = torch.tensor([3, 4, 9, 11])
        with pytest.raises(ValueError, match=r"\[1, 1\].*add up to 4"):
            communications.split_forward_gather_backward(ends, group, 0, split_sizes=[1, 1])
        return communications.split_forward_gather_backward(
            ends, group, 0, None, [1, 3], True
        ).tolist()

    assert run_ranks(check, cp=2, device="cpu") == [[3], [1, 6, 8]]
    assert communications.cal_split_sizes(100, 3) == [34, 33, 33]
    assert communications.cal_split_sizes_multi([100, 2], 3).tolist() == [[34, 1], [33, 1], [33, 0]]
