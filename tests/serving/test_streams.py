"""How a gRPC stream ends, and what a client that does not read can do to the others."""

import asyncio

import grpc
import pytest
import torch

from mindspeed_mm.serving import Limits, TensorSpec
from mindspeed_mm.serving._memory import MemoryBudget
from mindspeed_mm.serving._outbox import Outbox
from mindspeed_mm.serving._supervisor import drain_seconds
from tests.processes import wait_until
from tests.serving.helpers import (
    PATIENCE,
    Calls,
    Doubler,
    ask,
    connect,
    encode,
    filled,
    infer,
    local_server,
    metric,
    unread_stream,
)

INPUTS = [TensorSpec("FP32", [-1])]


def send(client, *arrays):
    for array in arrays:
        client.async_stream_infer("m", encode("grpc", {"input_0": array}))


def firsts(calls):
    return [result.as_numpy("output_0")[0, 0] for result in calls.results]


def test_a_stream_that_the_server_ends_has_an_error_status():
    with local_server(Doubler(), inputs=INPUTS) as server, connect(server, "grpc") as client:
        client.start_stream(calls := Calls(), PATIENCE)
        send(client, filled(1))
        wait_until(lambda: calls.count == 1)
        server.stop()
        wait_until(lambda: calls.count == 2)
    assert (firsts(calls), calls.statuses()) == ([2], ["UNAVAILABLE"])
    assert "Send again" in calls.errors[0].message()


def test_the_drain_ends_while_the_model_is_stuck():
    model, limits = Doubler(), Limits(max_drain_seconds=1)
    with (
        local_server(model, inputs=INPUTS, limits=limits) as server,
        connect(server, "grpc") as client,
        model.gate.closed() as gate,
    ):
        client.start_stream(calls := Calls(), PATIENCE)
        send(client, filled(1))
        assert gate.reached.wait(PATIENCE)
        server.stop()
        wait_until(lambda: calls.count == 2)
    assert calls.statuses() == [None, "UNAVAILABLE"]
    assert "before this request was done" in calls.errors[0].message()


@pytest.mark.parametrize(
    ("variables", "asked", "seconds"),
    [
        ({}, 45, 45),
        ({"TORCHELASTIC_RUN_ID": "a"}, 45, 15),
        ({"TORCHELASTIC_RUN_ID": "a", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "200"}, 45, 45),
        ({"TORCHELASTIC_RUN_ID": "a"}, 100, 100),
    ],
)
def test_the_default_drain_fits_into_torchruns_patience(monkeypatch, variables, asked, seconds):
    monkeypatch.setattr("os.environ", variables)
    assert drain_seconds(Limits(max_drain_seconds=asked)) == seconds


@pytest.mark.parametrize(
    ("header", "results", "statuses"),
    [("true", [2], ["INVALID_ARGUMENT"]), ("false", [2, 6], [None])],
)
def test_triton_grpc_error_makes_an_error_the_streams_status(doubler, header, results, statuses):
    with connect(doubler, "grpc") as client:
        client.start_stream(calls := Calls(), PATIENCE, {"triton_grpc_error": header})
        with doubler.model.gate.closed():
            send(client, filled(1), filled(13), filled(3))
        client.stop_stream()
    assert (firsts(calls), calls.statuses()) == (results, statuses)
    assert "13 is unlucky" in calls.errors[0].message()


def test_only_a_message_above_max_body_bytes_ends_a_stream(doubler):
    with connect(doubler, "grpc") as client:
        client.start_stream(calls := Calls(), PATIENCE)
        send(client, filled(1, 1, 2000), filled(2))  # above max_elements
        wait_until(lambda: calls.count == 2)
        send(client, filled(1, 1, 60_000))
        client.stop_stream()
    assert (firsts(calls), calls.statuses()) == ([4], [None, "RESOURCE_EXHAUSTED"])


def test_unread_replies_hold_no_place_in_the_queue():
    with (
        local_server(Doubler(), inputs=INPUTS, limits=Limits(max_queue_size=8)) as server,
        unread_stream(server, filled(1, 1, 20_000), 8) as replies,
    ):
        wait_until(lambda: metric(server, "nv_inference_request_success") == 8)
        assert metric(server, "mindspeed_mm_unsent_bytes") > 0
        assert (infer(server, "grpc", filled(3)).as_numpy("output_0") == 6).all()
        assert [reply.infer_response.id for reply in replies] == [str(n) for n in range(8)]
        wait_until(lambda: metric(server, "mindspeed_mm_unsent_bytes") == 0)


def test_a_stream_whose_unread_replies_fill_the_memory_is_ended():
    def enlarge(x):
        return x.repeat(1, 100_000)

    limits = Limits(max_queue_bytes=1_000_000, max_unread_seconds=1)
    with (
        local_server(enlarge, inputs=INPUTS, max_batch_size=1, limits=limits) as server,
        unread_stream(server, filled(1, 1, 1), 100) as replies,
    ):
        wait_until(lambda: metric(server, "nv_inference_request_success") >= 3)
        wait_until(lambda: metric(server, "mindspeed_mm_unsent_bytes") == 0)
        assert infer(server, "http", filled(3, 1, 1)).as_numpy("output_0").sum() == 300_000
        with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*max_unread_seconds=1"):
            list(replies)


def test_values_are_charged_at_their_decoded_size(pool):
    model, limits = Doubler(), Limits(max_queue_bytes=5000)
    tensor = {"name": "input_0", "datatype": "FP64", "shape": [1, 1000], "data": [0] * 1000}
    inputs = [torch.zeros(1, 1000, dtype=torch.float64)]
    with local_server(model, inputs=inputs, limits=limits) as server, model.gate.closed() as gate:
        call = pool.submit(ask, server, "/v2/models/m/infer", {"inputs": [tensor]})
        assert gate.reached.wait(PATIENCE)
        assert metric(server, "mindspeed_mm_input_bytes") > 8000
    assert call.result()[0] == 200


def test_a_failed_send_frees_the_rest_of_an_outbox():
    async def run():
        async def refuse(_):
            raise OSError

        outbox = Outbox(memory, refuse, reasons.append)
        for _ in range(3):
            outbox.put(b"reply")
        await outbox.flush()

    memory, reasons = MemoryBudget(Limits()), []
    asyncio.run(run())
    assert (memory.unsent, memory.outboxes) == (0, set())
    assert list(map(str, reasons)) == ["The client has left."]
