"""Pretrained folders that another job writes to, or that lie on a mount that cannot rename."""

import itertools

import pytest
from transformers import ViTConfig, ViTModel

from mindspeed_mm.checkpoint import export, full_state_dict
from mindspeed_mm.models import from_pretrained
from mindspeed_mm.models.common.checkpoint import load_checkpoint
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.testing import run_ranks
from tests.checkpoint.file_systems import before_each_operation, s3
from tests.checkpoint.helpers import Job, assert_equal, weights_of_version
from tests.checkpoint.test_other_jobs import NEW, OLD, UNLOADED, at_operation

SIZES = {"hidden_size": 4, "num_attention_heads": 2, "intermediate_size": 6, "num_hidden_layers": 1}


@pytest.fixture
def vits(tmp_path):
    for version in (OLD, NEW):
        model = ViTModel(ViTConfig(**SIZES, image_size=4, patch_size=4))
        model.save_pretrained(tmp_path / str(version))
    return tmp_path


def versions_read(parallel, root, write, read, weights):
    """Return the version that `read` gives, with a save before each file operation of rank 1."""
    versions = []
    for number in itertools.count():
        gather_results(parallel.groups.stage_host, lambda: write(OLD) if parallel.tp_rank else None)
        hook, acted = at_operation(number if parallel.tp_rank else -1, lambda: write(NEW))
        with before_each_operation(root, hook):
            state = full_state_dict(read())
        if not any(gather_results(parallel.groups.stage_host, acted.__len__)):
            break
        is_new = all(tensor.equal(weights[NEW][name]) for name, tensor in state.items())
        versions.append(NEW if is_new else OLD)
        assert_equal(state, weights[versions[-1]])
    return versions


def test_load_checkpoint_with_an_export_at_any_point(tmp_path):
    def sweep(parallel):
        others = {version: Job(version, alone=True).model for version in (OLD, NEW)}
        file = tmp_path / "model.safetensors"

        def read():
            load_checkpoint(model := Job(UNLOADED).model, file)
            return model

        weights = {version: weights_of_version(version) for version in others}
        return versions_read(parallel, tmp_path, lambda v: export(file, others[v]), read, weights)

    first, second = run_ranks(sweep, tp=2)
    assert first == second
    assert NEW in first


def test_from_pretrained_with_a_save_pretrained_at_any_point(vits):
    def sweep(parallel):
        alone, folder = ParallelContext.single_device(), vits / "shared"
        others = {v: from_pretrained(vits / str(v), parallel=alone) for v in (OLD, NEW)}
        weights = {version: model.state_dict() for version, model in others.items()}

        def write(version):
            others[version].save_pretrained(folder)

        return versions_read(parallel, folder, write, lambda: from_pretrained(folder), weights)

    first, second = run_ranks(sweep, tp=2)
    assert first == second
    assert NEW in first


def test_save_pretrained_is_refused_on_a_mount_that_cannot_rename(vits):
    def refuse(parallel):
        model = from_pretrained(vits / str(OLD))
        refused = pytest.raises(OSError, match="cannot rename files")
        with before_each_operation(vits, s3(delete=True)), refused:
            model.save_pretrained(vits / "bucket")

    run_ranks(refuse, tp=2)
    assert not list((vits / "bucket").iterdir())
