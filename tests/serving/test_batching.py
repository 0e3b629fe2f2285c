"""What shares a batch, and what one request can do to the others."""

import contextlib
import http.client
import json

import numpy as np
import pytest
import torch
from tritonclient.utils import InferenceServerException

from mindspeed_mm.serving import Limits, TensorSpec
from tests.processes import wait_until
from tests.serving.helpers import (
    PATIENCE,
    Doubler,
    ask,
    connect,
    encode,
    filled,
    infer,
    local_server,
    metric,
    wait_for_pending,
)


@contextlib.contextmanager
def held(server, pool):
    """Keep the model busy with one request."""
    with server.model.gate.closed() as gate:
        first = pool.submit(infer, server, "grpc", filled(0))
        assert gate.reached.wait(PATIENCE)
        server.model.shapes.clear()
        yield
    first.result()


def queue_up(server, pool, arrays):
    """Send requests over both transports in turn, so that they all wait, in this order."""
    with held(server, pool):
        calls = []
        for number, array in enumerate(arrays):
            calls.append(pool.submit(infer, server, ("http", "grpc")[number % 2], array))
            wait_for_pending(server, number + 1)
    return calls


def test_requests_of_one_shape_share_a_batch(doubler, pool):
    shapes = [(2, 3), (1, 5), (3, 3), (2, 3), (1, 3), (4, 5)]
    arrays = [np.random.default_rng(n).random(shape, np.float32) for n, shape in enumerate(shapes)]
    for call, array in zip(queue_up(doubler, pool, arrays), arrays, strict=True):
        np.testing.assert_array_equal(call.result().as_numpy("output_0"), 2 * array)
    assert doubler.model.shapes[1:] == [(6, 3), (5, 5), (2, 3)]


def test_a_stream_without_ids_is_answered_in_order(doubler, pool):
    # The last shares the batch of the first, and the third is refused at once.
    arrays = [filled(1), filled(2, 1, 4), filled(3, 7, 3), filled(4)]
    replies = []

    def note(result, error):
        replies.append("refused" if error else result.as_numpy("output_0")[0, 0])

    with connect(doubler, "grpc") as client:
        client.start_stream(note, stream_timeout=PATIENCE)
        with held(doubler, pool):
            for array in arrays:
                client.async_stream_infer("m", encode("grpc", {"input_0": array}))
            wait_for_pending(doubler, 3)
        client.stop_stream()
    assert replies == [2, 4, "refused", 8]
    assert doubler.model.shapes[1:] == [(2, 3), (1, 4)]


def test_a_request_that_makes_the_model_raise_fails_alone(doubler, pool):
    values = [1, 13, 3, 4, 666, 6]
    errors = {13: "INVALID_ARGUMENT.*13 is unlucky", 666: "500.*RuntimeError: out of memory"}
    for call, value in zip(queue_up(doubler, pool, map(filled, values)), values, strict=True):
        if value in errors:
            with pytest.raises(InferenceServerException, match=errors[value]):
                call.result()
        else:
            assert (call.result().as_numpy("output_0") == 2 * value).all()
    assert doubler.model.shapes[1] == (6, 3)


def test_a_full_queue_says_try_later(doubler, pool, protocol):
    with held(doubler, pool):
        calls = [pool.submit(infer, doubler, "grpc", filled(n)) for n in range(11)]
        wait_for_pending(doubler, 11)
        with pytest.raises(
            InferenceServerException, match=r"(503|UNAVAILABLE).*size=12.*Try later"
        ):
            infer(doubler, protocol, filled(1))
    assert [call.result().as_numpy("output_0")[0, 0] for call in calls] == [*range(0, 22, 2)]


def test_the_queue_is_also_bounded_in_bytes(pool, protocol):
    model, limits = Doubler(), Limits(max_queue_bytes=3000)
    with local_server(model, inputs=[TensorSpec("FP32", [-1])], limits=limits) as server:
        server.model = model
        with held(server, pool), pytest.raises(InferenceServerException, match="bytes=3000"):
            infer(server, protocol, filled(1, 1, 1000))
        infer(server, protocol, filled(1, 1, 1000))  # alone, it has room


def test_a_request_waits_no_longer_than_its_timeout(doubler, pool, protocol):
    with held(doubler, pool), pytest.raises(InferenceServerException, match="timeout=1000"):
        infer(doubler, protocol, filled(1), timeout=1000)


def test_the_request_of_a_client_that_left_never_runs(doubler, pool):
    tensor = {"name": "input_0", "datatype": "FP32", "shape": [1, 1], "data": [1]}
    before = metric(doubler, "nv_inference_request_failure", reason="CANCELED")
    with held(doubler, pool), connect(doubler, "grpc") as client:
        connection = http.client.HTTPConnection(doubler.http_address)
        connection.request("POST", "/v2/models/m/infer", json.dumps({"inputs": [tensor]}))
        call = client.async_infer("m", encode("grpc", {"input_0": filled(1)}), lambda **_: None)
        wait_for_pending(doubler, 2)
        connection.close()
        call.cancel()
        wait_for_pending(doubler, 0)
    infer(doubler, "http", filled(1, 1, 7))
    assert doubler.model.shapes == [(1, 3), (1, 7)]
    assert metric(doubler, "nv_inference_request_failure", reason="CANCELED") == before + 2


def test_stopping_finishes_the_accepted_requests_and_refuses_new_ones(pool, protocol):
    model = Doubler()
    with local_server(model, inputs=[torch.zeros(1, 3)], max_batch_size=2) as server:
        server.model = model
        with held(server, pool):
            calls = [pool.submit(infer, server, protocol, filled(n)) for n in range(5)]
            wait_for_pending(server, 5)
            server.stop()
            wait_until(lambda: ask(server, "/v2/health/ready")[0] != 200)
            with pytest.raises(InferenceServerException, match="shutting down"):
                infer(server, protocol, filled(1))
    assert [call.result().as_numpy("output_0")[0, 0] for call in calls] == [0, 2, 4, 6, 8]


def test_batch_delay_waits_for_a_full_batch(pool):
    model = Doubler()
    options = {"max_batch_size": 3, "batch_delay": 60}
    with local_server(model, inputs=[torch.zeros(1, 3)], **options) as server:
        first = pool.submit(infer, server, "http", filled(1))
        wait_for_pending(server, 1)
        infer(server, "grpc", filled(2, 2, 3))
        assert (first.result().as_numpy("output_0") == 2).all()
    assert model.shapes[1:] == [(3, 3)]


def test_named_optional_and_checked_inputs():
    def scale(x, factor):
        return {"scaled": x if factor is None else x * factor[:, None], "total": x.sum(1)}

    def check(inputs):
        if (inputs["x"] < 0).any():
            raise ValueError("x must not be negative.")

    inputs = {"x": TensorSpec("FP32", [range(2, 7, 2)]), "factor": TensorSpec("FP32", [], True)}
    with local_server(scale, inputs=inputs, outputs=["y", "sum"], check=check) as server:
        result = infer(server, "grpc", {"x": filled(1, 2, 4), "factor": np.float32([2, 3])})
        assert result.as_numpy("y").tolist() == [[2] * 4, [3] * 4]
        assert infer(server, "http", {"x": filled(1, 1, 6)}).as_numpy("sum").tolist() == [6]
        for arrays, message in [
            ({"x": filled(-1, 1, 2)}, "x must not be negative"),
            ({"x": filled(1, 1, 3)}, r"\[1, 3\], but must be \[1 to 8, 2 to 6 in steps of 2\]"),
            ({"x": filled(1, 1, 2), "factor": filled(1, 2)}, "same batch size"),
            ({"factor": filled(1, 2)}, "'x' is missing"),
        ]:
            with pytest.raises(InferenceServerException, match=message):
                infer(server, "http", arrays)


def test_without_a_batch_axis_outputs_have_any_shape(protocol):
    inputs = [TensorSpec("FP32", [-1, 3])]
    with local_server(lambda x: (x.T, x.sum()), inputs=inputs, max_batch_size=0) as server:
        result = infer(server, protocol, filled(1, 20, 3))
    assert result.as_numpy("output_0").shape == (3, 20) and result.as_numpy("output_1") == 60


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.sum, {}, "batch axis first"),
        (torch.neg, {"outputs": ["a", "b"]}, r"returns 1 tensor.*\['a', 'b'\]"),
        (torch.nn.Linear(4, 2), {}, r"trial.*\[2, 3\].*cannot be multiplied"),
        (torch.neg, {"inputs": None}, "Describe them in inputs="),
        (torch.neg, {"max_batch_size": -1}, "max_batch_size=-1"),
        (torch.neg, {"token": ""}, "not empty"),
        (torch.neg, {"chat": True}, "no chat="),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(model, options, message):
    with pytest.raises(ValueError, match=message):
        local_server(model, **{"inputs": [torch.zeros(1, 3)]} | options)
