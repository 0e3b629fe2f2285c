"""These tests set the variables of srun and sbatch themselves. SLURM never runs."""

import os
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mindspeed_mm import backends
from mindspeed_mm.cli.launcher import launch, launched_world_size
from mindspeed_mm.parallel import initialize_model_parallel
from mindspeed_mm.parallel.mesh.slurm import adopt_slurm_task
from mindspeed_mm.testing import run_ranks

TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
SBATCH = {"SLURM_JOB_ID": "71", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


def srun(rank=6, tasks=8, nodes=2, **more):
    step = {"STEP_ID": 0, "STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes, "PROCID": rank}
    node, local = divmod(rank, tasks // nodes)
    step |= {"NODEID": node, "LOCALID": local, "STEP_NODELIST": "npu[07-08]"}
    return SBATCH | {f"SLURM_{name}": str(value) for name, value in step.items()} | more


def only(variables):
    kept = {k: v for k, v in os.environ.items() if k not in TORCHRUN and "SLURM" not in k}
    return mock.patch.dict(os.environ, kept | variables, clear=True)


def adopted(variables):
    with only(variables):
        adopt_slurm_task()
        return [os.environ.get(name) for name in TORCHRUN]


def test_the_tasks_of_an_srun_become_one_job():
    def task(port):
        rank = dist.get_rank()
        dist.destroy_process_group()
        with only(srun(rank, tasks=2, nodes=1, MASTER_PORT=str(port))):
            parallel = initialize_model_parallel(context_parallel_size=2)
            tokens = parallel.gather_sequence(torch.tensor([10 + rank]), 0)
        return parallel.cp_rank, tokens.tolist()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert run_ranks(task, port, world_size=2) == [(0, [10, 11]), (1, [10, 11])]


def test_the_device_follows_the_task_also_in_a_borrowed_group():
    def task():
        def select(_):
            seen.append(os.environ.get("LOCAL_RANK"))
            return torch.device("cpu")

        seen = []
        for tasks in (2, 4):  # with 4, the ranks are not the tasks
            variables = srun(dist.get_rank(), tasks, nodes=1)
            with only(variables), mock.patch.object(backends, "select_device", select):
                initialize_model_parallel()
        return seen

    assert run_ranks(task, world_size=2) == [["0", None], ["1", None]]


def test_the_commands_join_the_tasks_instead_of_starting_ranks():
    with only(srun()):
        assert launched_world_size() == 8
    for world_size in (1, 2):
        with only(srun()):
            assert launch(os.getenv, "RANK", world_size=world_size) == "6"


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("npu[07-08]", "npu07"),
        ("a,b", "a"),
        ("gpu-[3,11-12],cpu[1-2]", "gpu-3"),
        ("login2,n[1,5]", "login2"),
        ("rack[1-2]n[007-009,012].lan", "rack1n007.lan"),
    ],
)
def test_tasks_meet_on_the_first_node(nodes, first):
    assert adopted(srun(SLURM_STEP_NODELIST=nodes))[:4] == ["6", "2", "8", first]


def test_each_step_has_a_port_of_its_own_unless_one_is_given():
    steps = [{"SLURM_JOB_ID": job, "SLURM_STEP_ID": step} for job in "78" for step in "01"]
    ports = [{adopted(srun(rank, **step))[4] for rank in (0, 6)} for step in steps]
    assert [len(each) for each in ports] == [1] * 4
    assert len(set.union(*ports)) == 4
    given = {"WORLD_SIZE": "8", "MASTER_ADDR": "head", "MASTER_PORT": "1234"}
    assert adopted(srun(**given)) == ["6", "2", "8", "head", "1234"]


@pytest.mark.parametrize(
    "variables",
    [
        SBATCH,
        srun(0, tasks=1, nodes=1),
        srun(1, tasks=2, **dict(zip(TORCHRUN, ["11", "3", "16", "head", "29400"], strict=True))),
        srun(1, tasks=2, **dict(zip(TORCHRUN, ["1", "1", "2", "head", "29400"], strict=True))),
    ],
    ids=["sbatch", "one task", "torchrun in srun", "torchrun with as many ranks as tasks"],
)
def test_other_processes_are_left_alone(variables):
    assert adopted(variables) == [variables.get(name) for name in TORCHRUN]


def test_an_interactive_shell_is_one_process_but_an_srun_from_it_is_a_job():
    for terminal, size in ((True, None), (False, 8)):
        with only(srun(0, SLURM_PTY_PORT="4000")), mock.patch("os.isatty", return_value=terminal):
            assert launched_world_size() == size


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (srun(WORLD_SIZE="16"), "task 6 of 8, but .* rank 6 of 16. Unset both"),
        (srun(0, SLURM_NODEID="1"), "task 0 on npu07.*Set MASTER_ADDR"),
        (srun(SLURM_STEP_NODELIST=""), "lacks SLURM_STEP_NODELIST.*MASTER_ADDR"),
    ],
)
def test_what_cannot_be_read_is_refused(variables, message):
    with pytest.raises(ValueError, match=message):
        adopted(variables)
