"""Saving to a volume's root, to a mount that cannot rename, and beside the system's own files."""

import errno
import shutil

import pytest
from safetensors.torch import load_file

from mindspeed_mm.checkpoint import export, full_state_dict
from mindspeed_mm.models.common.checkpoint import load_checkpoint
from mindspeed_mm.testing import run_ranks
from tests.checkpoint.file_systems import CHANGES, before_each_operation, s3, volume
from tests.checkpoint.helpers import Job, assert_equal, weights_of_version

FOLDERS = ["lost+found", ".snapshot", "System Volume Information", "$RECYCLE.BIN", "@eaDir"]
FILES = [".DS_Store", ".nfs000000000012d68700000001", "Thumbs.db", "._model.safetensors"]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def test_the_root_of_a_volume_works_and_keeps_what_the_system_put_there(tmp_path):
    root = tmp_path / "volume"
    for name in FOLDERS:
        (root / name).mkdir(parents=True)
    for name in [*FILES, "lost+found/#12"]:
        (root / name).write_text("the system's")
    before = contents(root)

    def use(parallel):
        job = Job(9)
        with before_each_operation(tmp_path, volume(root)):
            for version, background in [(1, False), (2, True)]:
                Job(version).save(root, background)
                assert job.load(root) == version
            export(root / "model.safetensors", job.model)

    run_ranks(use, tp=2)
    assert contents(root).items() >= before.items()
    assert len(list(root.iterdir())) == len(FOLDERS + FILES) + 4
    assert_equal(load_file(root / "model.safetensors"), weights_of_version(2))


def test_a_folder_of_somebodys_files_is_refused_by_those_alone(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(FileExistsError, match=r"holds other files: thesis\.tex\. "):
        Job(1, alone=True).save(tmp_path)


def test_the_shadow_that_macos_leaves_of_a_weight_file_is_no_second_set_of_weights(tmp_path):
    export(tmp_path / "model.safetensors", Job(1, alone=True).model)
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\26\7")
    load_checkpoint(model := Job(9, alone=True).model, tmp_path, strict=True)
    assert_equal(full_state_dict(model), weights_of_version(1))


@pytest.mark.parametrize("delete", [False, True], ids=["default", "allow-delete"])
def test_a_mount_that_cannot_rename_is_refused_before_anything_is_written(tmp_path, delete):
    bucket, disk = tmp_path / "bucket", tmp_path / "disk"
    (bucket / "empty").mkdir(parents=True)
    Job(1, alone=True).save(disk / "run")
    export(disk / "model.safetensors", Job(1, alone=True).model)
    with before_each_operation(bucket, s3(delete=delete)):  # the remedy
        for name, content in contents(disk).items():
            (bucket / name).parent.mkdir(exist_ok=True)
            (bucket / name).write_bytes(content)

    def refuse(parallel):
        job = Job(2)
        cause = r"cannot rename .*\(Function not implemented\).*S3.*copy the result there"
        with before_each_operation(bucket, s3(delete=delete)):
            for name in ("new", "empty", "run"):
                for background in (False, True):
                    with pytest.raises(OSError, match=cause):
                        job.save(bucket / name, background)
            for name in ("new.safetensors", "model.safetensors"):
                with pytest.raises(OSError, match=cause):
                    export(bucket / name, job.model)
            load_checkpoint(job.model, bucket / "model.safetensors", strict=True)
            assert_equal(full_state_dict(job.model), weights_of_version(1))
            assert Job(9).load(bucket / "run") == 1

    run_ranks(refuse, tp=2)
    # Where nothing can be deleted, the empty files of the trial stay.
    assert {k: v for k, v in contents(bucket).items() if v or delete} == contents(disk)
    assert sorted(path.name for path in bucket.iterdir() if path.is_dir()) == ["empty", "run"]


def test_a_mount_that_renames_only_files_to_new_names_takes_what_it_can(tmp_path):
    def use(parallel):
        run, file = tmp_path / "run", tmp_path / "model.safetensors"
        with before_each_operation(tmp_path, s3(delete=True, rename_files=True)):
            with pytest.raises(OSError, match=r"cannot rename folders.*create .*run before saving"):
                Job(1).save(run)
            run.mkdir(exist_ok=True)
            Job(1).save(run)
            export(file, Job(1).model)
            with pytest.raises(OSError, match="cannot rename one file over another"):
                Job(2).save(run)
            with pytest.raises(OSError, match="cannot rename one file over another"):
                export(file, Job(2).model)
            assert Job(9).load(run) == 1
        assert_equal(load_file(file), weights_of_version(1))

    run_ranks(use, tp=2)


def test_a_checkpoint_whose_folder_alone_cannot_be_renamed_is_not_lost(tmp_path):
    def only_empty_folders(operation, subject, *_):
        if operation == "rename" and subject.is_dir() and any(subject.iterdir()):
            raise OSError(errno.EMFILE, "Too many open files")

    named = pytest.raises(OSError, match=r"is complete in .*\.run\.partial")
    with before_each_operation(tmp_path, only_empty_folders), named:
        Job(1, alone=True).save(tmp_path / "run")
    assert Job(9, alone=True).load(tmp_path / ".run.partial") == 1


@pytest.mark.parametrize("start", ["nothing", "a volume's root", "a checkpoint"])
def test_a_crash_at_any_point_of_a_save_leaves_the_old_or_the_new(tmp_path, start):
    live, crashes = tmp_path / "live", []
    live.mkdir()
    if start == "a volume's root":
        (live / "run" / "lost+found").mkdir(parents=True)
    if start == "a checkpoint":
        Job(1, alone=True).save(live / "run")

    def keep_what_a_crash_would_leave(operation, *_):
        if operation in CHANGES:
            crashes.append(shutil.copytree(live, tmp_path / str(len(crashes))))

    with before_each_operation(live, keep_what_a_crash_would_leave):
        Job(2, alone=True).save(live / "run")
    versions = []
    for crash in crashes:
        run = crash / "run"
        whole = (run / "checkpoint.json" if start == "a volume's root" else run).exists()
        versions.append(Job(9, alone=True).load(run) if whole else 0)
        Job(3, alone=True).save(run)
        assert [path.name for path in crash.iterdir()] == ["run"]
        assert len([path for path in run.iterdir() if path.name != "lost+found"]) == 2
    assert versions == sorted(versions)
    assert set(versions) == {1 if start == "a checkpoint" else 0, 2}
