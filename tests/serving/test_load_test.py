"""The load test must notice every way in which a server can be wrong."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from mindspeed_mm.cli import main
from mindspeed_mm.serving import _http, load_test
from tests.processes import environment
from tests.serving.helpers import filled, local_server

INPUTS = [{"input_0": filled(n, 2, 3)} for n in range(5)]
EXPECTED = [{"output_0": filled(2 * n, 2, 3)} for n in range(5)]


def run(server, *data, **options):
    options = {"url": server.http_address, "protocol": "http", "warmup": 0} | options
    return load_test("m", *data, **options)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_wrong_and_failed_replies_are_counted(doubler, mode):
    inputs = [*INPUTS[:3], {"input_0": filled(13)}]
    expected = [EXPECTED[0], {"output_0": filled(2.001, 2, 3)}, *EXPECTED[2:4]]
    report = run(doubler, inputs, expected, mode=mode, requests=8)
    assert (report.correct, report.wrong, report.failed, report.ok) == (4, 2, 2, False)
    assert "'output_0' differs" in str(report.problems) and "unlucky" in str(report.problems)


def test_several_processes_send_every_sample(doubler):
    expected = [*EXPECTED[:4], {"output_0": filled(-1, 2, 3)}]
    report = run(doubler, INPUTS, expected, processes=3, requests=5)
    assert (report.correct, report.wrong) == (4, 1)


def test_no_process_sends_one_sample_all_the_time(doubler):
    report = run(doubler, INPUTS[:2], [EXPECTED[0]] * 2, processes=2, requests=4)
    assert [problem.split(":")[0] for problem in report.problems] == ["Request 2", "Request 1"]


def test_swapped_rows_show_without_expected_outputs():
    with local_server(lambda x: x.roll(1, 0), inputs=[torch.zeros(1, 3)]) as server:
        report = run(server, mode="async", concurrency=8, requests=64)
    assert report.wrong > 0 and report.reference == "server"


def test_a_reply_with_another_id_is_wrong(doubler, monkeypatch):
    monkeypatch.setattr(_http, "_head", lambda *_: {"id": "r1"})
    report = run(doubler, INPUTS, EXPECTED, requests=3)
    assert (report.correct, report.wrong) == (1, 2)


def test_throughput_is_over_wall_time_and_the_run_is_bounded():
    def slow(x):
        time.sleep(0.05)
        return 2 * x

    with local_server(slow, inputs=[torch.zeros(1, 3)], max_batch_size=2) as server:
        report = run(server, INPUTS, EXPECTED, processes=4, requests=1000, max_seconds=0.3)
    assert report.ok and report.correct + report.unsent == 1000 and report.unsent > 900
    assert report.samples_per_second == pytest.approx(2 * report.correct / report.seconds)
    assert (
        report.requests_per_second <= 20 and 50 <= report.p50_ms <= report.p95_ms <= report.p99_ms
    )


def test_the_command_writes_a_table_json_and_a_plot(tmp_path, capsys):
    x = np.random.default_rng(0).random((5, 2, 3), np.float32)
    np.savez(tmp_path / "in.npz", input_0=x)
    np.savez(tmp_path / "out.npz", output_0=-x)
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    files = {"inputs": "in.npz", "expected": "out.npz", "json": "r.json", "plot": "r.png"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in files.items()]
    with local_server(torch.neg, inputs=[torch.zeros(1, 3)], token="secret") as server:
        command = ["load-test", "m", "--url", server.grpc_address, "--requests", "9", *flags]
        with pytest.raises(SystemExit):
            main(command)
        assert "needs its token" in capsys.readouterr().err
        assert main([*command, f"--token-file={tmp_path}/token", "--processes", "1", "2"]) == 0
    assert "p99 ms" in capsys.readouterr().out
    saved = json.loads((tmp_path / "r.json").read_text())
    assert [(run["processes"], run["correct"]) for run in saved["runs"]] == [(1, 9), (2, 9)]
    assert saved["version"] == 1 and (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requests": 10**9}, "from 1 to 1000000"),
        ({"processes": 0}, "from 1 to 64"),
        ({"max_seconds": float("inf")}, "to 3600"),
        ({"url": "http://127.0.0.1"}, "must be host:port"),
        ({"expected": EXPECTED}, "need the inputs"),
        ({"inputs": INPUTS, "expected": EXPECTED[:2]}, "5 inputs, but 2"),
        ({}, r"'input_0' would have the shape \[1, -1\]"),
    ],
)
def test_bad_arguments_are_refused(doubler, options, message):
    with pytest.raises(ValueError, match=message):
        run(doubler, **options)


def test_the_clients_never_import_torch():
    code = "import sys, mindspeed_mm.cli.load_test; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0
