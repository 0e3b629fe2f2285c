from unittest import mock

import pytest
import torch

from mindspeed_mm.models.common.vocabulary import (
    VocabParallelEmbedding,
    VocabParallelHead,
    _ids,
    vocab_parallel_cross_entropy,
)
from tests.dry_run import counting, run_dry


def compiled_outputs(device="cpu"):
    """Each of the three calls that check ids, as one function of ids and labels."""
    embedding, head = VocabParallelEmbedding(11, 8).to(device), VocabParallelHead(8, 11).to(device)

    def outputs(ids, labels):
        x = embedding(ids)
        return x, head.loss(x, labels), vocab_parallel_cross_entropy(head(x), labels, 11)

    return torch.compile(outputs, backend="aot_eager", fullgraph=True)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling needs torch 2.13")
def test_compiled_checks_of_ids_stay_on_the_npu():
    def program(parallel):
        outputs = compiled_outputs(parallel.device)
        ids = torch.tensor([[1], [5]]).to(parallel.device)
        outputs(ids, ids)
        with counting() as counts:
            outputs(ids, ids)
        return counts

    [counts] = run_dry(program)
    assert counts.kernels
    assert counts.fallbacks == counts.device_waits == []


@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling needs torch 2.13")
def test_a_device_that_cannot_assert_gives_nan_for_a_bad_id():
    good, wrong = torch.tensor([[1], [5]]), torch.tensor([[1], [11]])
    outputs = compiled_outputs()
    expected = outputs(good, good)
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        outputs(good, wrong)
    with mock.patch.object(_ids, "supports_async_assert", lambda device: False):
        torch.testing.assert_close(outputs(good, good), expected, rtol=0, atol=0)
        assert [bool(x.isnan().all()) for x in outputs(wrong, good)] == [True, True, True]
        assert [bool(x.isnan().all()) for x in outputs(good, wrong)] == [False, True, True]
