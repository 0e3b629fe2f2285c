"""A context that is destroyed leaves nothing behind, even while its models are still held."""

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.testing import assert_close

from mindspeed_mm import checkpoint
from mindspeed_mm.parallel import initialize_model_parallel
from mindspeed_mm.testing import run_ranks
from tests.processes import wait_until
from tests.training.helpers import alone, build, loss_of, wrap


def trained(parallel, wrapper="plain"):
    model = wrap(parallel, build(parallel, depth=1), wrapper)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loss_of(parallel, model).backward()
    parallel.reduce_gradients(model)
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(
    "sizes", [[(1, 1), (1, 1)], [(1, 2), (2, 1), (1, 1)]], ids=["same", "others"]
)
def test_checkpoints_work_under_fsdp_in_each_new_context(tmp_path, sizes):
    def job():
        kept = []
        for number, (tp, cp) in enumerate(sizes):
            parallel = initialize_model_parallel(tp, cp, params_dtype=torch.float64)
            expected = trained(alone(parallel))[0].state_dict()
            model, optimizer = trained(parallel, "fully_shard")
            assert_close(checkpoint.full_state_dict(model), expected)
            checkpoint.export(tmp_path / f"{number}.safetensors", model)
            assert_close(load_file(tmp_path / f"{number}.safetensors"), expected)
            checkpoint.save(tmp_path / str(number), model, optimizer)
            optimizer.step()
            checkpoint.load(tmp_path / "0", model, optimizer)
            assert_close(checkpoint.full_state_dict(model), expected)
            kept.append((model, optimizer))
            parallel.destroy()

    run_ranks(job, world_size=2)


@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
def test_threads_and_sockets_are_freed(tmp_path, wrapper):
    def job():
        process, kept = psutil.Process(), []

        def cycle():
            parallel = initialize_model_parallel(1, 2)
            model, optimizer = trained(parallel, wrapper)
            checkpoint.save(tmp_path / "saved", model, optimizer, background=True)
            kept.append((parallel, model, loss_of(parallel, model)))
            parallel.destroy()

        threads, files = process.num_threads(), process.num_fds()
        for _ in range(3):
            cycle()
            wait_until(lambda: process.num_threads() <= threads and process.num_fds() <= files, 5)

    run_ranks(job, world_size=2)


def test_a_destroyed_contexts_group_does_not_pass_for_the_world():
    def job(parallel):
        parallel.destroy()
        with pytest.raises((RuntimeError, ValueError), match=r"No backend|not initialized"):
            dist.all_reduce(torch.zeros(1), group=parallel.dp_pg)

    run_ranks(job, dp=2)
