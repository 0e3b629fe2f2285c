"""A run that is saved in one layout and loaded in another goes on as if nothing had happened."""

import copy
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adafactor, AdamW
from torch.optim.lr_scheduler import MultiStepLR
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_state_dict, load, save
from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.random import set_random_seed
from mindspeed_mm.testing import run_ranks
from tests.checkpoint.helpers import assert_equal, build, on_one_device, train

LAYOUTS = {
    "alone": ({}, "plain"),
    "tp3": ({"tp": 3}, "plain"),
    "tp2-cp2": ({"tp": 2, "cp": 2}, "plain"),
    "tp2-dp2-ddp": ({"tp": 2, "dp": 2}, "ddp"),
    "tp2-cp2-fsdp": ({"tp": 2, "cp": 2}, "fsdp"),
    "dp3-fsdp": ({"dp": 3}, "fsdp"),
    "tp3-fsdp": ({"tp": 3}, "fsdp"),  # an empty shard stays outside FSDP, and gets no gradient
}


def adamw(model, lr=0.01, **options):
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices, vectors = ([p for p in trained if p.dim() == dims] for dims in (2, 1))
    return AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr, **options)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("alone", "tp2-cp2-fsdp"),
        ("tp2-cp2", "tp3"),
        ("tp3", "tp2-dp2-ddp"),
        ("tp2-dp2-ddp", "dp3-fsdp"),
        ("tp2-cp2-fsdp", "tp3"),
        ("dp3-fsdp", "alone"),
        ("tp3-fsdp", "dp3-fsdp"),
        ("tp3-fsdp", "tp3"),
    ],
)
def test_training_resumes_in_another_layout(tmp_path, before, after):
    def begin(parallel, wrapper):
        model = build(wrapper=wrapper)
        optimizer = adamw(model)
        train(model, optimizer, parallel, steps=2)
        save(tmp_path / "run", model, optimizer, extra={"step": 2})
        return full_state_dict(model)

    def resume(parallel, wrapper, saved):
        model = build(seed=1, wrapper=wrapper)
        optimizer = adamw(model, lr=5.0, foreach=True)
        assert load(tmp_path / "run", model, optimizer) == {"step": 2}
        assert optimizer.param_groups[0]["foreach"]
        assert_equal(full_state_dict(model), saved)
        train(model, optimizer, parallel, steps=1)
        save(tmp_path / "run", model, optimizer)
        return full_state_dict(model)

    whole = on_one_device()
    train(whole, adamw(whole), whole.parallel, steps=4)
    saved = run_ranks(begin, LAYOUTS[before][1], **LAYOUTS[before][0])[0]
    saved = run_ranks(resume, LAYOUTS[after][1], saved, **LAYOUTS[after][0])[0]
    model = on_one_device(seed=2)
    optimizer = adamw(model)
    load(tmp_path / "run", model, optimizer)
    assert_equal(model.state_dict(), saved)
    train(model, optimizer, model.parallel, steps=1)
    assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=1e-9)


def test_each_value_is_written_once_and_the_ranks_share_the_work(tmp_path):
    def write(parallel):
        layers = [ColumnParallelLinear(256, 256) for _ in range(4)] + [nn.Linear(256, 256)]
        save(tmp_path / "run", nn.Sequential(*layers, layers[0]))

    run_ranks(write, tp=2, dp=2)
    sizes = [file.stat().st_size / (257 * 256 * 4) for file in tmp_path.glob("run/*.safetensors")]
    assert sum(sizes) == pytest.approx(5, abs=0.1)
    assert len(sizes) == 4 and max(sizes) < 2.1


@pytest.mark.parametrize("after", ["tp3", "tp2-cp2-fsdp"])
def test_a_moving_average_is_resharded_as_a_module_or_as_a_dict(tmp_path, after):
    layout, wrapper = LAYOUTS[after]

    def write(parallel):
        average = build(seed=2)
        tensors = {name: tensor.clone() for name, tensor in average.state_dict().items()}
        extra = {"module": average, "dict": tensors, "whole": full_state_dict(average)}
        save(tmp_path, build(), extra=extra)

    def read(parallel):
        model, average = build(1, wrapper), build(3, wrapper)
        expected = on_one_device(seed=2).state_dict()
        assert load(tmp_path, model, into={"module": average})["module"] is average
        assert_equal(full_state_dict(average), expected)
        for key, state in load(tmp_path, model).items():
            average = build(3, wrapper)
            if key != "whole" or wrapper == "plain":
                average.load_state_dict(state)
                assert_equal(full_state_dict(average), expected)

    run_ranks(write, tp=2)
    run_ranks(read, **layout)


def test_shards_that_nothing_describes_are_refused_in_extra(tmp_path):
    def write(parallel):
        model = build()
        with pytest.raises(ValueError, match=r"extra\['shadow'\]\[\d+\].* between tensor-parallel"):
            save(tmp_path / "run", model, extra={"shadow": list(model.parameters())})

    run_ranks(write, tp=2)
    assert not list(tmp_path.iterdir())


def draws():
    return random.random(), random.gauss(0, 1), np.random.randn(), torch.rand(()).item()


def test_ranks_and_replicas_keep_their_own_random_states_buffers_and_values(tmp_path):
    def write(parallel, name):
        own = {"rank": torch.distributed.get_rank(), "replica": parallel.dp_rank}[name]
        set_random_seed(own)
        norm = nn.BatchNorm1d(2)
        norm.running_mean += own
        draws()
        save(tmp_path / name, norm, extra={"own": own, "step": 1})
        return draws(), own, own

    def read(parallel, name):
        norm = nn.BatchNorm1d(2)
        extra = load(tmp_path / name, norm)
        return draws(), extra["own"], norm.running_mean[0].item()

    def read_with_loss(parallel):
        with pytest.warns(match="differed between the ranks") as caught:
            result = read(parallel, "replica")
        told = " ".join(str(warning.message) for warning in caught)
        assert "extra['own']" in told and "random['torch_cpu']" in told and "step" not in told
        return result

    by_rank = run_ranks(write, "rank", cp=2, dp=2)
    assert run_ranks(read, "rank", cp=2, dp=2) == by_rank
    first, second = run_ranks(write, "replica", dp=2)
    assert run_ranks(read, "replica", tp=2, dp=2) == [first, first, second, second]
    assert run_ranks(read_with_loss, dp=3) == [first, second, first]


def test_random_states_can_be_left_alone(tmp_path):
    model = nn.Linear(2, 2)
    save(tmp_path, model)
    set_random_seed(7)
    expected = draws()
    set_random_seed(7)
    assert load(tmp_path, model, random_states=False) is None
    assert draws() == expected


def test_factored_state_resumes_only_in_its_own_layout(tmp_path):
    def make():
        model = ColumnParallelLinear(12, 7, sequence_parallel=False).double()
        return model, Adafactor(model.parameters())

    def write(parallel, name):
        model, optimizer = make()
        train(model, optimizer, parallel, steps=1)
        save(tmp_path / name, model, optimizer)
        train(model, optimizer, parallel, steps=1)
        resumed, optimizer = make()
        load(tmp_path / name, resumed, optimizer)
        train(resumed, optimizer, parallel, steps=1)
        assert_equal(resumed.state_dict(), model.state_dict())

    def refuse(parallel):
        model, optimizer = make()
        before = copy.deepcopy(model.state_dict())
        for name in ("tp1", "tp2"):
            with pytest.raises(ValueError, match="cannot be resharded"):
                load(tmp_path / name, model, optimizer)
        assert_equal(model.state_dict(), before)
        load(tmp_path / "tp2", model)

    run_ranks(write, "tp1")
    run_ranks(write, "tp2", tp=2)
    run_ranks(refuse, tp=3)


def test_several_optimizers_a_scheduler_and_parameters_in_another_order(tmp_path):
    def make(order):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        first, second = (list(layer.parameters())[::order] for layer in model)
        optimizers = [AdamW(first, 0.1, fused=True), SGD(second, 0.1, momentum=0.9)]
        return model, optimizers, MultiStepLR(optimizers[0], [1, 3])

    def run(model, optimizers, scheduler):
        for _ in range(2):
            model.zero_grad()
            model(torch.randn(4, 3)).square().sum().backward()
            for each in (*optimizers, scheduler):
                each.step()
        return model.state_dict()

    model, optimizers, scheduler = make(order=1)
    run(model, optimizers, scheduler)
    save(tmp_path, model, optimizers, extra={"scheduler": scheduler})
    expected = run(model, optimizers, scheduler)
    model, optimizers, scheduler = make(order=-1)
    load(tmp_path, model, optimizers, into={"scheduler": scheduler})
    assert_equal(run(model, optimizers, scheduler), expected)
    assert scheduler.get_last_lr() == pytest.approx([0.001])


def test_a_checkpoint_of_format_version_1_still_loads(tmp_path):
    """Written at tp=2, with weight = arange(15), then one SGD step on gradients of ones."""
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "run")

    def read(parallel):
        model = ColumnParallelLinear(3, 5, bias=False)
        optimizer = SGD(model.parameters(), lr=9.0)
        extra = load(tmp_path / "run", model, optimizer)
        assert extra.pop("tensor").tolist() == [1.5, 2.5]
        assert extra == {"step": 1, 2: ("text", None, [0.5], {3}, b"\x00")}
        assert random.random() == random.Random(11).random()
        weight = torch.arange(15.0).view(5, 3)
        assert_equal(full_state_dict(model), {"weight": weight - 0.5})
        model.weight.grad = torch.zeros_like(model.weight)
        parallel.reduce_gradients(model)
        optimizer.step()  # lr 0.5 x momentum 0.25 x the saved buffer of ones
        assert_equal(full_state_dict(model), {"weight": weight - 0.625})

    run_ranks(read, tp=3)
