"""Whatever goes wrong, all ranks are told, no weight changes and the last checkpoint is whole."""

import json
import os
import resource
import shutil
import signal
import threading
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import SGD, AdamW

from mindspeed_mm.checkpoint import _dcp, _draft, export, full_state_dict, load, save
from mindspeed_mm.checkpoint import folder as _folder
from mindspeed_mm.parallel import initialize_model_parallel
from mindspeed_mm.testing import RankError, run_ranks
from tests.checkpoint.helpers import assert_equal, build, on_one_device

in_both_modes = pytest.mark.parametrize("background", [False, True], ids=["now", "background"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def write(parallel):
        model = build()
        with mock.patch.object(_folder, "SEGMENT_BYTES", 1000):
            save(path, model, AdamW(model.parameters()), extra="old")

    path = tmp_path_factory.mktemp("original") / "run"
    run_ranks(write, tp=2)
    return path


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


def assert_holds(path, seed, extra):
    expected, model = on_one_device(seed).state_dict(), on_one_device(seed=9)
    assert load(path, model) == extra
    assert_equal(model.state_dict(), expected)


def save_and_wait(*args, **options):
    if pending := save(*args, **options):
        pending.wait()


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


DAMAGE = {
    "missing shard": ("rank-00001.*", lambda f: f.unlink(), "is missing"),
    "truncated shard": ("rank-00001.*", lambda f: os.truncate(f, 2000), "is truncated"),
    "bit in a header": ("rank-00000.*", lambda f: flip(f, 20), "is corrupted"),
    "bit in the middle": ("rank-00000.*", lambda f: flip(f, 4321), "is corrupted.* 4000 to 4999"),
    "last bit": ("rank-00001.*", lambda f: flip(f, -1), "is corrupted"),
    "missing manifest": ("*.json", lambda f: f.unlink(), "does not exist"),
    "truncated manifest": ("*.json", lambda f: os.truncate(f, 300), "is truncated"),
    "edited manifest": ("*.json", lambda f: edit(f, layout={}), "is corrupted"),
    "later version": ("*.json", lambda f: edit(f, version=2), "has format version 2.*Upgrade"),
}


@pytest.mark.parametrize(("pattern", "damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named_on_every_rank(run, pattern, damage, message):
    (file,) = run.glob(pattern)
    damage(file)

    def refuse(parallel):
        model = build(seed=1)
        with pytest.raises((ValueError, FileNotFoundError), match=f"{file.name} {message}"):
            load(run, model)
        assert_equal(full_state_dict(model), on_one_device(seed=1).state_dict())
        save(run, model, extra="new")

    run_ranks(refuse, tp=3)
    assert_holds(run, 1, "new")
    assert len(names_in(run)) <= 4


def test_another_model_or_optimizer_is_refused_before_anything_changes(original):
    def refuse(parallel):
        model, wider, longer = build(seed=1), build(width=10), build()
        longer.head = nn.Linear(1, 1)
        del longer.frozen
        first, *rest = model.parameters()
        cases = [
            (wider, {}, r"Wrong shape: frozen is \[1, 12\] but the model needs \[1, 10\]"),
            (longer, {}, r"Missing: head.weight, head.bias. Unexpected: frozen"),
            (model, {"optimizer": SGD(model.parameters())}, "state of AdamW, not of SGD"),
            (model, {"optimizer": AdamW(rest)}, "group 0 .* in frozen"),
            (model, {"optimizer": AdamW([{"params": first}, {"params": rest}])}, "has 2 param"),
            (model, {"optimizer": AdamW(wider.parameters())}, "not the model's"),
            (model, {"optimizer": [AdamW(rest), AdamW([first])]}, "1 optimizer.*but 2"),
            (model, {"into": {"average": wider}}, "names 'average'"),
        ]
        before = torch.get_rng_state()
        for target, options, message in cases:
            with pytest.raises(ValueError, match=message):
                load(original, target, **options)
        assert torch.get_rng_state().equal(before)
        assert_equal(full_state_dict(model), on_one_device(seed=1).state_dict())

    run_ranks(refuse, tp=2)


def test_untied_weights_do_not_load_into_tied_ones(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    save(tmp_path, model)
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=r"0\.weight, 1\.weight are tied in this model"):
        load(tmp_path, model)


@contextmanager
def room_for(size):
    """The kernel cuts a write short, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or limits[0], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@in_both_modes
def test_a_full_disk_leaves_the_last_checkpoint_and_nothing_else(run, original, background):
    def fail(parallel):
        model = build(seed=1)
        for path in (run, run.with_name("first")):
            room = room_for(1000 if parallel.tp_rank else None)
            with room, pytest.raises(OSError, match=r"too large.*rank-00001"):
                save_and_wait(path, model, background=background)

    run_ranks(fail, tp=2)
    assert names_in(run) == names_in(original)
    assert names_in(run.parent) == ["run"]
    assert_holds(run, 0, "old")


@pytest.mark.parametrize(
    ("victim", "step", "name", "survivor"),
    [
        (1, "os.fsync", "run", "old"),  # with its file written, but not reported
        (0, "mindspeed_mm.checkpoint._draft.replacing", "run", "old"),  # just before the manifest
        (0, "mindspeed_mm.checkpoint._draft.Draft.close", "run", "new"),  # just after it
        (0, "pathlib.Path.rename", "first", None),
    ],
)
def test_a_killed_rank_leaves_a_whole_checkpoint_or_none(run, victim, step, name, survivor):
    def die(parallel):
        model = build(seed=1)
        if parallel.tp_rank == victim:
            mock.patch(step, lambda *_: os.kill(os.getpid(), signal.SIGKILL)).start()
        save(path, model, extra="new")

    path = run.with_name(name)
    with pytest.raises(RankError, match="SIGKILL"):
        run_ranks(die, tp=2)
    if survivor is None:
        assert not path.exists()
    else:
        assert_holds(path, {"old": 0, "new": 1}[survivor], survivor)
    save(path, on_one_device(seed=2))
    assert_holds(path, 2, None)
    assert len(names_in(path)) == 2
    assert names_in(run.parent) == sorted({"run", name})


def test_a_silent_rank_ends_the_others_save_by_the_timeout(run):
    def stall():
        parallel = initialize_model_parallel(2)
        parallel.timeout = timedelta(seconds=3)  # for the save's own group, which is made later
        model = build(seed=1)
        if parallel.tp_rank == 0:
            with pytest.raises(RuntimeError, match="another rank has died or does not answer"):
                save_and_wait(run, model, background=True)
            dist.barrier()
        else:
            with mock.patch.object(_dcp, "write_all", lambda *_: dist.barrier()):
                save_and_wait(run, model, background=True)

    run_ranks(stall, world_size=2)
    assert_holds(run, 0, "old")


def test_a_background_save_holds_the_state_of_the_call_while_training_goes_on(run):
    def write(parallel):
        model, extra, go = build(seed=1), {"steps": [1], "seen": torch.zeros(())}, threading.Event()
        write_boxes = _dcp.write_boxes
        with mock.patch.object(_dcp, "write_boxes", lambda *a: go.wait(100) and write_boxes(*a)):
            pending = save(run, model, extra=extra, background=True)
            for tensor in (*model.state_dict().values(), extra["seen"]):
                tensor.fill_(1)
            extra["steps"].append(2)
            export(run.with_name("model.safetensors"), model)  # messages on training's own groups
            assert not pending.done()
            go.set()
            parallel.destroy()  # waits for it
        assert pending.done()

    run_ranks(write, tp=2)
    assert_holds(run, 1, {"steps": [1], "seen": 0})


def test_a_background_error_that_nobody_waits_for_is_raised_once_by_the_next_call(run, caplog):
    model = on_one_device(seed=1)
    with mock.patch.object(_dcp, "write_boxes", side_effect=OSError("No space left")):
        save(run, model, background=True)
        with pytest.raises(OSError, match="No space left"):
            save(run, model)
    assert "No space left" in caplog.text
    assert_holds(run, 0, "old")


def test_only_a_checkpoint_is_overwritten(run, tmp_path):
    model = nn.Linear(1, 1)
    (tmp_path / "checkpoint.json").write_text("{}")
    for path, message in [(tmp_path, "not a checkpoint"), (tmp_path / "checkpoint.json", "a file")]:
        with pytest.raises(FileExistsError, match=message):
            save(path, model)
    assert (tmp_path / "checkpoint.json").read_text() == "{}"
    (run / "notes.txt").write_text("mine")
    save(run, model)
    assert (run / "notes.txt").read_text() == "mine"


def test_two_jobs_cannot_save_to_one_folder_at_once(run):
    def write():
        with pytest.raises(OSError, match="Another process is saving"):
            save(run, nn.Linear(1, 1))

    draft = _draft.Draft(run)
    run_ranks(write, world_size=1)
    draft.close()


def test_calls_that_differ_between_ranks_are_refused(tmp_path):
    def refuse(parallel):
        rank, model = parallel.dp_rank, nn.Linear(2, 2)
        with pytest.raises(ValueError, match="path differs between ranks"):
            save(tmp_path / str(rank), model)
        with pytest.raises(ValueError, match="shapes and dtypes differs between ranks"):
            save(tmp_path, nn.Linear(2, 2 + rank))
        with pytest.raises(TypeError, match="is a dict, not an optimizer"):
            save(tmp_path, model, {"step": 1} if rank else None)

    run_ranks(refuse, dp=2)
    assert not names_in(tmp_path)


def test_pipelines_and_ranks_without_a_layout_are_refused(run):
    def in_a_pipeline(parallel):
        for call in (save, load, export):
            with pytest.raises(ValueError, match="pipeline_model_parallel_size=2"):
                call(run, build())

    run_ranks(in_a_pipeline, pp=2)
    with pytest.raises(RuntimeError, match="Call initialize_model_parallel"):
        run_ranks(lambda: save(run, nn.Linear(1, 1)), world_size=2)


def test_stock_dcp_refuses_tensor_parallel_shards_and_torch_save_takes_them(tmp_path):
    def refuse(parallel):
        model, file = build(), tmp_path / f"{parallel.tp_rank}.pt"
        with pytest.raises(dcp.CheckpointException, match=r"mindspeed_mm\.checkpoint\.save"):
            dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "stock")
        torch.save(model.state_dict(), file)
        loaded = torch.load(file, weights_only=True)
        assert_equal(loaded, model.state_dict())
        assert not any(vars(tensor) for tensor in loaded.values())

    run_ranks(refuse, tp=2)
