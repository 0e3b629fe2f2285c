"""A load gives one whole version on all ranks, whatever another job does to the path meanwhile."""

import errno
import fcntl
import itertools
import os
import resource
import shutil
from unittest import mock

import pytest
import torch.distributed as dist

from mindspeed_mm.checkpoint import _boxes, _draft, _load, export, load, save
from mindspeed_mm.checkpoint.files import open_together, open_weights
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.testing import run_ranks
from tests.checkpoint.file_systems import before_each_operation, nfs
from tests.checkpoint.helpers import Job, assert_equal, build, on_one_device, weights_of_version

OLD, NEW, UNLOADED = 1, 2, 9


def local(*_):
    """A deleted file stays readable for those who have it open."""


def at_operation(number, action, file_system=local):
    """Return a hook that acts before the operation of this number, and a list that notes it."""
    numbers, acted = itertools.count(), []

    def hook(*operation):
        if next(numbers) == number:
            acted.append(action())
        file_system(*operation)

    return hook, acted


def on_first_rank(parallel, action):
    dist.barrier()
    if parallel.tp_rank == 0:
        action()
    dist.barrier()


def load_with_action_at_each_point(parallel, root, reset, action, file_system, rank):
    """Return the versions that were loaded, with `action` before each file operation of `rank`."""
    versions = []
    for number in itertools.count():
        on_first_rank(parallel, reset)
        job = Job(UNLOADED)
        hook, acted = at_operation(number if parallel.tp_rank == rank else -1, action, file_system)
        with before_each_operation(root, hook):
            version = job.load(root / "run")
        if not any(gather_results(parallel.groups.stage_host, acted.__len__)):
            break
        versions.append(version)
    return versions


@pytest.mark.parametrize(
    ("file_system", "rank", "background"),
    [
        (local, 1, False),
        (nfs, 0, True),
        pytest.param(local, 0, True, marks=pytest.mark.slow),
        pytest.param(nfs, 1, False, marks=pytest.mark.slow),
    ],
)
def test_a_save_at_any_point_of_a_load(tmp_path, file_system, rank, background):
    def sweep(parallel):
        Job(OLD).save(tmp_path / "old")
        other, run = Job(NEW, alone=True), tmp_path / "run"

        def reset():
            shutil.rmtree(run, ignore_errors=True)
            shutil.copytree(tmp_path / "old", run)

        def replace():
            other.save(run, background)

        return load_with_action_at_each_point(parallel, tmp_path, reset, replace, file_system, rank)

    first, second = run_ranks(sweep, tp=2)
    assert first == second
    assert len(first) > 20
    # Open files carry a load to its end. Where they do not, even its last read starts it again.
    assert (first[0], first[-1]) == (NEW, NEW if file_system is nfs else OLD)


def test_a_link_to_the_latest_moves_and_the_old_one_is_pruned_at_any_point(tmp_path):
    def sweep(parallel):
        Job(OLD).save(tmp_path / "old")
        Job(NEW).save(tmp_path / "step-2")

        def link(name):
            (tmp_path / "link").symlink_to(name)
            (tmp_path / "link").replace(tmp_path / "run")

        def reset():
            shutil.copytree(tmp_path / "old", tmp_path / "step-1", dirs_exist_ok=True)
            link("step-1")

        def advance():
            link("step-2")
            shutil.rmtree(tmp_path / "step-1")

        return load_with_action_at_each_point(parallel, tmp_path, reset, advance, local, 1)

    first, second = run_ranks(sweep, tp=2)
    assert first == second
    assert set(first) == {OLD, NEW}


def test_ranks_that_opened_different_versions_start_again(tmp_path):
    def load_late(parallel):
        Job(OLD).save(tmp_path)
        job, other, real_open, calls = Job(UNLOADED), Job(NEW, alone=True), _load.Snapshot.open, []

        def open_in_turn(snapshot):
            calls.append(snapshot)
            if len(calls) == 1 and parallel.tp_rank == 1:
                dist.barrier()
                other.save(tmp_path)
            real_open(snapshot)
            if len(calls) == 1 and parallel.tp_rank == 0:
                dist.barrier()

        with mock.patch.object(_load.Snapshot, "open", open_in_turn):
            return job.load(tmp_path), len(calls)

    assert run_ranks(load_late, tp=2) == [(NEW, 2)] * 2


def test_different_checkpoints_on_the_ranks_are_still_refused(tmp_path):
    def refuse(parallel):
        for version in (0, 1):
            Job(version).save(tmp_path / str(version))
        with pytest.raises(ValueError, match=r"differs between ranks.*same folder on every rank"):
            Job(UNLOADED).load(tmp_path / str(parallel.tp_rank))

    run_ranks(refuse, tp=2)


def test_a_load_that_is_always_overtaken_gives_up_and_changes_nothing(tmp_path):
    def give_up(parallel):
        Job(OLD).save(tmp_path)
        job, other = Job(UNLOADED), Job(NEW, alone=True)

        def hook(operation, *args):
            if operation == "preadv" and parallel.tp_rank == 0:
                other.save(tmp_path)
            nfs(operation, *args)

        overtaken = pytest.raises(OSError, match=r"each of 20 attempts.*to a new path each time")
        with before_each_operation(tmp_path, hook), overtaken:
            job.load(tmp_path)
        job.assert_whole()

    run_ranks(give_up, tp=2)


@pytest.mark.parametrize("file_system", [local, nfs])
def test_a_checkpoint_that_is_deleted_while_the_weights_are_copied(tmp_path, file_system):
    def delete(parallel):
        Job(OLD).save(run := tmp_path / "run")
        job, apply = Job(UNLOADED), _load._Load.apply

        def delete_and_apply(self):
            on_first_rank(parallel, lambda: shutil.rmtree(run))
            apply(self)

        deleting = mock.patch.object(_load._Load, "apply", delete_and_apply)
        with deleting, before_each_operation(tmp_path, file_system):
            if file_system is local:
                assert job.load(run) == OLD
            else:
                with pytest.raises(OSError, match=r"partly loaded.*There is no checkpoint"):
                    job.load(run)

    run_ranks(delete, tp=2)


def test_a_read_error_with_no_save_behind_it_is_raised_at_once(tmp_path):
    job = Job(OLD, alone=True)
    job.save(tmp_path)
    broken = mock.patch("os.preadv", side_effect=OSError(errno.EIO, "Input/output error"))
    with broken as read, pytest.raises(OSError, match=r"Input/output error.*rank-00000"):
        job.load(tmp_path)
    assert read.call_count == 1


def test_a_load_reads_in_pieces_and_needs_no_descriptor_for_each_file(tmp_path):
    run_ranks(lambda _: save(tmp_path, build()), tp=2)
    model, before = on_one_device(seed=1), len(os.listdir("/dev/fd"))  # noqa: PTH208
    few = mock.patch.object(resource, "getrlimit", return_value=(4, 4))
    with few, mock.patch.object(_boxes, "_READ_BYTES", 200):
        load(tmp_path, model)
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208
    assert_equal(model.state_dict(), on_one_device().state_dict())


def test_an_export_does_not_change_weights_that_are_being_read(tmp_path):
    export(file := tmp_path / "model.safetensors", Job(OLD, alone=True).model)
    tensors = open_weights(file)
    weight = tensors["weight"]
    export(file, Job(NEW, alone=True).model)
    assert_equal({"weight": weight, "bias": tensors["bias"]}, weights_of_version(OLD))


@pytest.mark.parametrize("name", ["model.safetensors", ""], ids=["file", "folder"])
def test_ranks_that_opened_different_exports_open_again(tmp_path, name):
    def open_late(parallel):
        export(file := tmp_path / "model.safetensors", Job(OLD).model)
        other, opened = Job(NEW, alone=True), []

        def open_in_turn():
            if not opened and parallel.tp_rank == 1:
                dist.barrier()
                export(file, other.model)
            opened.append(open_weights(tmp_path / name))
            if len(opened) == 1 and parallel.tp_rank == 0:
                dist.barrier()

        open_together(parallel.groups.stage_host, tmp_path / name, open_in_turn)
        assert_equal(opened[-1], weights_of_version(NEW))

    run_ranks(open_late, tp=2)


@pytest.mark.parametrize("name", ["", "first"], ids=["replacing", "first save"])
def test_a_save_that_ends_as_another_takes_the_lock_is_not_disturbed(tmp_path, name):
    other, lockf = Job(NEW, alone=True), fcntl.lockf

    def save_then_lock(*args):
        with mock.patch.object(fcntl, "lockf", lockf):
            other.save(tmp_path / name)
        lockf(*args)

    late = mock.patch.object(fcntl, "lockf", save_then_lock)
    with late, pytest.raises(OSError, match="Another process is saving"):
        _draft.Draft(tmp_path / name)
    assert Job(UNLOADED, alone=True).load(tmp_path / name) == NEW


@pytest.mark.slow
def test_loads_beside_a_job_that_saves_without_a_pause(tmp_path):
    def work(parallel):
        run, done = tmp_path / "run", tmp_path / "done"
        Job(0).save(run)
        if parallel.dp_rank == 0:
            for version in range(1, 150):
                Job(version, alone=True).save(run, background=version % 2 == 0)
            done.touch()
        job, versions = Job(0, alone=True), []
        while not done.exists():
            versions.append(job.load(run))
        return versions

    _, versions = run_ranks(work, dp=2)
    assert versions == sorted(versions)
    assert len(set(versions)) > 5
