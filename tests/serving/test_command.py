"""`mindspeed-mm serve` with a ViT on TP 2, as a program."""

import signal

import numpy as np
import pytest
import torch
from transformers import ViTConfig, ViTForImageClassification
from tritonclient.utils import InferenceServerException

from mindspeed_mm.cli import main
from mindspeed_mm.parallel.open_contexts import destroy_all
from mindspeed_mm.serving import load_test
from tests.models.oracle import Oracle
from tests.processes import wait_until
from tests.serving.helpers import (
    Process,
    address,
    connect,
    encode,
    infer,
    metric,
    serve_command,
    torchrun,
    wait_for_pending,
)

SIZES = {"hidden_size": 20, "num_attention_heads": 5, "intermediate_size": 27, "num_labels": 7}


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    config = ViTConfig(**SIZES, num_hidden_layers=1, image_size=16, patch_size=4)
    vit = Oracle(ViTForImageClassification(config), tmp_path_factory)
    images = [torch.randn(1 + n % 3, 3, 16, 16) for n in range(11)]
    vit.inputs = [{"input_0": x.numpy()} for x in images]
    vit.expected = [{"output_0": vit.model(x).logits.detach().numpy()} for x in images]
    return vit


@pytest.fixture(scope="module")
def server(vit):
    with serve_command(vit.folder, "--tp", 2) as server:
        yield server


def ranks_of(server):
    """Return the processes of the ranks: the one that listens, and the other."""
    ranks = [child for child in server.family if "run_server" in " ".join(child.cmdline())]
    ranks = [rank for rank in ranks if not rank.children()]
    port = int(server.http_address.split(":")[1])
    first, second = sorted(
        ranks, key=lambda r: port not in [c.laddr.port for c in r.net_connections()]
    )
    return first, second


@pytest.mark.parametrize("processes", [1, 4, 8])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_every_client_gets_transformers_logits(server, vit, protocol, mode, processes):
    options = {"url": address(server, protocol), "protocol": protocol, "warmup": 0}
    report = load_test(
        "m", vit.inputs, vit.expected, **options, mode=mode, processes=processes, requests=32
    )
    assert (report.correct, report.problems) == (32, ())


def test_sigterm_under_load_answers_every_accepted_request(vit, pool):
    def keep_asking(number):
        protocol, answered = ("http", "grpc")[number % 2], 0
        with connect(server, protocol) as client:
            while True:
                try:
                    result = client.infer("m", encode(protocol, vit.inputs[number]))
                except Exception:
                    return answered
                expected = vit.expected[number]["output_0"]
                np.testing.assert_allclose(result.as_numpy("output_0"), expected, 1e-4, 1e-4)
                answered += 1

    with serve_command(vit.folder, "--tp", 2, "--max-batch-size", 3) as server:
        clients = [pool.submit(keep_asking, number) for number in range(8)]
        wait_until(lambda: metric(server, "nv_inference_request_success") > 20)
        # With a rank paused, each client has one request in the server when the signal comes.
        first, second = ranks_of(server)
        second.suspend()
        accepted = metric(server, "nv_inference_request_success") + 8
        wait_until(lambda: metric(server, "mindspeed_mm_open_requests") == 8)
        for process in (server.process, first):  # as systemd does
            process.send_signal(signal.SIGTERM)
        second.resume()
        assert sum(client.result() for client in clients) >= accepted
        code, output = server.ended()
    assert (code, output) == (0, "")


def test_a_killed_rank_fails_the_waiting_requests_and_ends_the_server(vit, pool):
    flags = ["--tp", 2, "--batch-delay", 60]
    with serve_command(vit.folder, *flags) as server:
        calls = [pool.submit(infer, server, name, vit.inputs[0]) for name in ("http", "grpc")]
        wait_for_pending(server, 2)
        ranks_of(server)[1].kill()
        for call in calls:
            with pytest.raises(InferenceServerException, match=r"(503|UNAVAILABLE).*rank has died"):
                call.result()
        code, output = server.ended()
    assert code == 1 and "Rank 1" in output and "SIGKILL" in output


@pytest.mark.slow
def test_under_torchrun_an_idle_server_notices_a_dead_rank(vit):
    launcher = torchrun("--monitor-interval", 10)  # rank 0 must notice before torchrun looks
    command = ["-m", "mindspeed_mm.cli", "serve", vit.folder, "--name", "m", "--cp", 2]
    with Process(*launcher, *command, "--http-port", 0, "--grpc-port", 0) as server:
        logits = infer(server, "grpc", vit.inputs[1]).as_numpy("output_0")
        np.testing.assert_allclose(logits, vit.expected[1]["output_0"], 1e-4, 1e-4)
        next(rank for rank in server.family if rank.environ().get("RANK") == "1").kill()
        code, output = server.ended()
    assert code != 0 and "A rank has died" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--name", "a/b"], "name 'a/b'"),
        (["--http-port", "70000"], "port 70000"),
        (["--dp", "2"], "a server for each replica"),
        (["--token-file", "missing"], "missing"),
        (["--raw"], "does not generate text. Leave out --raw"),
        (["--input-names", "a", "b"], "one name for each of pixel_values"),
    ],
)
def test_bad_flags_get_one_line(vit, flags, message, capsys):
    try:
        with pytest.raises(SystemExit):
            main(["serve", str(vit.folder), "--http-port", "0", "--grpc-port", "0", *flags])
    finally:
        destroy_all()
    assert message in capsys.readouterr().err
