"""All ranks start their collectives in one order, over all groups, as NCCL and HCCL need."""

from collections import Counter
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.distributed_c10d import _get_default_store, _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.parallel import get_parallel_context, initialize_model_parallel
from mindspeed_mm.parallel.exchanges import buckets
from mindspeed_mm.testing import run_ranks
from tests.dry_run import counting, open_communicators, run_dry
from tests.training.helpers import WIDTH, Block, alone, assert_same, build, loss_of, wrap

F64 = {"params_dtype": torch.float64}


class BlockingGloo(TorchDispatchMode):
    """Holds a rank in each group's first collective, or in every one, until its peers are there.

    NCCL and HCCL do the first to form a communicator. They may do the second whenever the host
    waits for the device, as it does to free memory or load a kernel.
    """

    def __init__(self, every=False):
        super().__init__()
        self.every, self.counts, self.log = every, Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (group := self.group_of(func, args)) is not None:
            self.counts[group] += 1
            self.log.append(group)
            pairwise = func.__name__.startswith(("send", "recv"))
            if not pairwise and (self.every or self.counts[group] == 1):
                self.meet(group)
        return func(*args, **(kwargs or {}))

    def group_of(self, func, args):
        if func.namespace == "c10d":
            boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            return dist.ProcessGroup.unbox(boxed)
        if func.namespace == "_c10d_functional" and isinstance(args[-1], str):
            return _resolve_process_group(args[-1])
        return None

    def meet(self, group):
        ranks, store = dist.get_process_group_ranks(group), _get_default_store()
        place = f"collective {self.counts[group]} of group {group.group_name} {ranks}, rank"
        store.set(f"{place} {dist.get_rank()}", "here")
        store.wait([f"{place} {rank}" for rank in ranks], timedelta(seconds=20))


class Branching(nn.Module):
    """Only the ranks that hold the first token of the first sample use `rare`."""

    def __init__(self, rare_in_front_too=False):
        super().__init__()
        self.parallel, self.rare_in_front_too = get_parallel_context(), rare_in_front_too
        self.first = nn.Linear(5, WIDTH)
        self.blocks = nn.ModuleList(Block(4, 2, 0.0) for _ in range(2))
        self.last = ColumnParallelLinear(WIDTH, 5, sequence_parallel=False, gather_output=True)
        self.rare = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        holds_first = self.parallel.split_sequence(torch.arange(len(x)), 0)[0] == 0
        is_chosen = holds_first and self.parallel.dp_rank == 0
        x = self.parallel.split_sequence(self.first(x), 0)
        if self.rare_in_front_too and is_chosen:
            x = self.add_rare(x)
        for block in self.blocks:
            x = block(x)
        if self.rare_in_front_too:
            x = self.rare(x)
        elif is_chosen:
            x = self.add_rare(x)
        return self.last(self.parallel.gather_sequence(x, 0))

    def add_rare(self, x):
        x = x.clone()
        x[0, 0] += self.rare(x[0, 0].clone())
        return x


def small_buckets():
    return mock.patch.object(buckets, "BUCKET_BYTES", 96)


@pytest.mark.parametrize(
    ("wrapper", "every", "rare_in_front_too", "layout"),
    [
        ("plain", False, False, {"cp": 2}),
        ("plain", False, False, {"tp": 2, "dp": 2}),
        ("plain", True, False, {"tp": 2, "cp": 2}),
        ("plain", True, True, {"cp": 2, "dp": 2, "context_parallel_algo": "megatron_cp_algo"}),
        ("ddp", True, False, {"cp": 2}),
        ("ddp", True, True, {"tp": 2, "cp": 2}),
        ("fully_shard", True, False, {"tp": 2, "cp": 2}),
    ],
    ids=str,
)
def test_a_parameter_that_only_some_ranks_use(wrapper, every, rare_in_front_too, layout):
    def check(parallel):
        options = {"make": Branching, "rare_in_front_too": rare_in_front_too}
        model, reference = build(parallel, **options), build(alone(parallel), **options)
        loss_of(alone(parallel), reference).backward()
        if wrapper == "ddp":
            model = parallel.ddp(model, bucket_cap_mb=1e-5)
        else:
            model = wrap(parallel, model, wrapper)
        with BlockingGloo(every), small_buckets():
            for _ in range(2):
                model.zero_grad()
                with parallel.reducing_gradients(model):
                    loss_of(parallel, model).backward()
        assert_same(model, reference, gradients=True)

    run_ranks(check, **layout, **F64)


def test_the_other_gradients_still_leave_between_the_layers():
    def check(parallel):
        model = build(parallel, Branching)
        loss = loss_of(parallel, model)
        with small_buckets(), parallel.reducing_gradients(model), BlockingGloo() as gloo:
            loss.backward()
        layers = [i for i, group in enumerate(gloo.log) if group is parallel.cp_pg]
        background = parallel._background_groups.stage.process_group
        assert gloo.log[layers[0] : layers[-1]].count(background) > 10

    run_ranks(check, cp=2, **F64)


def test_ddp_holds_its_buckets_back_only_while_the_ranks_differ():
    def check(parallel):
        model = build(parallel, Branching)
        wrapper, early = parallel.ddp(model, bucket_cap_mb=1e-5), []
        for add_rare in (model.add_rare, lambda x: x):
            model.add_rare = add_rare
            loss = loss_of(parallel, wrapper)
            with BlockingGloo() as gloo:
                loss.backward()
            last_layer = max(i for i, group in enumerate(gloo.log) if group is parallel.cp_pg)
            early.append(wrapper.process_group in gloo.log[:last_layer])
        assert early == [False, True]

    run_ranks(check, cp=2, **F64)


def test_a_second_backward_pass_and_a_replica_without_any():
    def check(parallel):
        for passes, expected in ((2, 3.0), (parallel.dp_rank, 1.0)):
            model = nn.Linear(1, 1, bias=False)
            with BlockingGloo(), parallel.reducing_gradients(model):
                for _ in range(passes):
                    model(torch.tensor([parallel.dp_rank + 1.0])).backward()
            assert model.weight.grad.item() == expected

    run_ranks(check, dp=2)


@pytest.mark.parametrize(
    ("layout", "sharded", "count"),
    [((2, 1), False, 2), ((2, 1), True, 3), ((2, 2), True, 4), ((1, 1), True, 1)],
)
def test_only_communicators_that_will_be_used_are_formed_and_none_in_backward(
    layout, sharded, count
):
    def check():
        with BlockingGloo() as gloo:
            parallel = initialize_model_parallel(*layout, device="cpu", **F64)
            groups = parallel.groups
            hosts = {groups.replica_host.process_group, groups.stage_host.process_group}
            layers = {group.process_group for group in (groups.tp, groups.cp) if group.size > 1}
            assert gloo.counts.keys() - hosts == layers
            model = build(parallel, depth=1) if sharded else nn.Linear(5, 5).double()
            loss, formed = model(torch.ones(4, 1, 5).double()).sum(), []
            loss.register_hook(lambda _: formed.extend(gloo.counts.keys() - hosts))
            with parallel.reducing_gradients(model):
                loss.backward()
                assert gloo.counts.keys() - hosts == set(formed)
        assert len(formed) == count

    run_ranks(check, world_size=4)


def test_on_hccl_a_training_step_forms_no_communicator_in_backward():
    def step(parallel):
        model, formed = build(parallel, depth=1).to(parallel.device), [open_communicators()]
        x = torch.ones(8, 1, 5, device=parallel.device)
        loss = model(x).sum()
        loss.register_hook(lambda _: formed.append(open_communicators()))
        with counting() as counts, parallel.reducing_gradients(model):
            loss.backward()
            formed.append(open_communicators())
        return formed, counts.fallbacks

    # The world's, TP's and CP's; then two for the gradients.
    assert run_dry(step, tp=2, cp=2) == [([3, 5, 5], [])] * 4
