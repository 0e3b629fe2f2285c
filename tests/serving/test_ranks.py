"""A user's module on two ranks, which must stay in step."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
from tritonclient.utils import InferenceServerException

from mindspeed_mm.serving import TensorSpec
from mindspeed_mm.testing import RankError, run_ranks
from tests.serving.helpers import filled, infer, local_server

OPTIONS = {"inputs": [TensorSpec("FP32", [3])], "outputs": [TensorSpec("FP32", [3])]}


def doubling(parallel, early=None, late=None):
    """Each rank doubles its columns. The second raises on `early` before the gather, or after."""

    def forward(x):
        if parallel.cp_rank == 1 and (x == early).any():
            raise ValueError("too early")
        y = parallel.gather_sequence(2 * parallel.split_sequence(x, 1), 1)
        if parallel.cp_rank == 1 and (x == late).any():
            raise ValueError("too late")
        return y

    return forward


def test_an_error_on_one_rank_fails_one_request():
    run_ranks(_fail_one, cp=2)


def _fail_one(parallel):
    model = doubling(parallel, early=-1, late=2)
    server = local_server(model, **OPTIONS, max_batch_size=4, batch_delay=60)
    with server, ThreadPoolExecutor(4) as pool:
        if parallel.cp_rank == 0:
            arrays = [np.float32([[n, 10 + n, 20 + n]]) for n in range(4)]
            calls = [pool.submit(infer, server, "http", array) for array in arrays]
            with pytest.raises(InferenceServerException, match="too late"):
                calls[2].result()
            for n in (0, 1, 3):
                np.testing.assert_array_equal(calls[n].result().as_numpy("output_0"), 2 * arrays[n])
    assert parallel.gather_sequence(torch.ones(1), 0).tolist() == [1, 1]  # the context lives on


def test_an_idle_server_outlasts_the_timeout():
    run_ranks(_idle, cp=2)


def _idle(parallel):
    parallel.timeout = timedelta(seconds=3)  # for the groups that the server makes
    with local_server(doubling(parallel, -1, -1), **OPTIONS) as server:
        if parallel.cp_rank == 0:
            time.sleep(4)
            assert (infer(server, "http", filled(1)).as_numpy("output_0") == 2).all()


def test_ranks_that_are_out_of_step_answer_and_exit(tmp_path):
    with pytest.raises((RankError, ConnectionError)):
        run_ranks(_strand, tmp_path / "error", cp=2)
    assert "out of step" in (tmp_path / "error").read_text()


def _strand(parallel, file):
    parallel.timeout = timedelta(seconds=4)
    with local_server(doubling(parallel, early=1), **OPTIONS) as server:
        if parallel.cp_rank == 0:
            with pytest.raises(InferenceServerException, match=r"503.*too early") as caught:
                infer(server, "http", filled(1))
            file.write_text(str(caught.value))


def test_replicas_are_refused():
    with pytest.raises(ValueError, match="a server for each replica"):
        run_ranks(lambda _: local_server(torch.neg, **OPTIONS), dp=2)
