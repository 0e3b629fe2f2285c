"""The load test of a v2 server. Internal."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ._clients import ClientResult, Plan, Target
from ._report import LoadReport, summarize
from ._tensors import Array, Arrays, datatype_of, dtype_of
from .token import find_token

DEFAULT_URLS = {"http": "127.0.0.1:8000", "grpc": "127.0.0.1:8001"}
MODES = ("sync", "async")

_BOUNDS = {
    "processes": (1, 64),
    "requests": (1, 1_000_000),
    "concurrency": (1, 256),
    "warmup": (0, 100),
    "batch_size": (1, 4096),
    "max_seconds": (0.001, 3600),
    "timeout": (0.001, 3600),
    "rtol": (0.0, 1e6),
    "atol": (0.0, 1e6),
}
_RANDOM_SAMPLES = 16
_MOST_RANDOM_ELEMENTS = 1 << 24
_STARTUP_SECONDS = 120


def load_test(
    model: str,
    inputs: Sequence[Mapping[str, Any]] | None = None,
    expected: Sequence[Mapping[str, Any]] | None = None,
    *,
    url: str | None = None,
    protocol: str = "grpc",
    mode: str = "sync",
    processes: int = 1,
    requests: int = 200,
    concurrency: int = 4,
    warmup: int = 2,
    max_seconds: float = 60.0,
    timeout: float = 60.0,
    rtol: float = 1e-4,
    atol: float = 1e-4,
    batch_size: int = 1,
    shapes: Mapping[str, Sequence[int]] | None = None,
    token: str | None = None,
) -> LoadReport:
    """Send requests to a served model from several processes, and check every reply.

    It works with any server of the v2 protocol, through tritonclient.

    Args:
        model: the name of the model on the server.
        inputs: the samples to send in turn, each with one request's arrays by name. None draws
            random ones that fit the model's metadata.
        expected: each sample's outputs by name. None takes the server's replies to the samples,
            sent one at a time. That shows what load and batching break, but not a wrong model.
        url: "host:port". None means the protocol's usual port on this machine.
        protocol: "grpc" or "http".
        mode: "sync" keeps one request in flight per process, and "async" keeps `concurrency`.
        processes: the number of client processes.
        requests: the number of requests, over all processes.
        concurrency: the requests in flight per process, in the "async" mode.
        warmup: the requests per process before the clock starts.
        max_seconds: after this long, no further request is sent.
        timeout: the seconds after which a request counts as failed.
        rtol: the relative tolerance for floating-point outputs.
        atol: their absolute tolerance.
        batch_size: the size of the first dim of random inputs, where that dim varies.
        shapes: the full shape of each random input that has another dim that varies.
        token: a bearer token. None means `$MINDSPEED_MM_TOKEN`, if that is set.

    Returns:
        The counts, the throughput and the latencies.

    Raises:
        ConnectionError: if the model does not answer before the test begins.
    """
    _check_bounds(locals())
    if protocol not in DEFAULT_URLS or mode not in MODES:
        raise ValueError(
            f"protocol={protocol!r} must be 'http' or 'grpc', and mode={mode!r} 'sync' or 'async'."
        )
    url = DEFAULT_URLS[protocol] if url is None else url
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):\d{1,5}", url):
        raise ValueError(f"url={url!r} must be host:port, such as {DEFAULT_URLS[protocol]}.")
    if inputs is None and expected is not None:
        raise ValueError("expected outputs need the inputs that they belong to. Give those too.")
    if inputs is not None and (shapes or batch_size != 1):
        raise ValueError("batch_size and shapes are for random inputs. Leave them out.")
    target = Target(url, protocol, model, timeout, find_token(token))
    with _explained(target), target.connect() as client:
        specs = _input_metadata(target, client)
    samples = (
        _random(specs, batch_size, shapes or {}) if inputs is None else _read("inputs", inputs)
    )
    answers = _ask(target, samples) if expected is None else _read("expected", expected)
    if len(answers) != len(samples):
        raise ValueError(f"There are {len(samples)} inputs, but {len(answers)} expected outputs.")
    in_flight = concurrency if mode == "async" else None
    plan = Plan(
        target, samples, answers, requests, processes, in_flight, warmup, max_seconds, rtol, atol
    )
    rows = [_rows_of(sample, specs) for sample in samples]
    return summarize(plan, _run(plan), rows, "server" if expected is None else "given")


def _check_bounds(arguments: Mapping[str, Any]) -> None:
    for name, (least, most) in _BOUNDS.items():
        value, kind = arguments[name], "whole number" if type(least) is int else "number"
        if not (isinstance(value, int | type(least)) and least <= value <= most):
            raise ValueError(f"{name}={value!r} must be a {kind} from {least} to {most}.")


@contextlib.contextmanager
def _explained(target: Target) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each transport's library has errors of its own
        raise ConnectionError(
            f"The model {target.model!r} at {target.url} does not answer over {target.protocol}: "
            f"{str(error) or type(error).__name__}"
        ) from error


def _input_metadata(target: Target, client: Any) -> dict[str, tuple[str, list[int]]]:
    as_json = {"as_json": True} if target.protocol == "grpc" else {}
    metadata = client.get_model_metadata(target.model, **target.options, **as_json)
    return {
        entry["name"]: (entry["datatype"], [int(size) for size in entry.get("shape", [])])
        for entry in metadata.get("inputs", [])
    }


def _rows_of(sample: Arrays, specs: Mapping[str, tuple[str, list[int]]]) -> int:
    """A request is as many samples as its first input has rows, if their number can vary."""
    name = next((name for name in specs if name in sample), None)
    return len(sample[name]) if name and specs[name][1][:1] == [-1] and sample[name].ndim else 1


def _random(
    specs: Mapping[str, tuple[str, list[int]]], batch_size: int, shapes: Mapping[str, Sequence[int]]
) -> list[Arrays]:
    if not specs or shapes.keys() - specs.keys():
        raise ValueError(f"The model's inputs are {list(specs)}, but shapes has {list(shapes)}.")
    generator = np.random.default_rng(0)

    def draw(name: str, datatype: str, dims: list[int]) -> Array:
        shape = list(shapes.get(name, [batch_size, *dims[1:]] if dims[:1] == [-1] else dims))
        if datatype == "BYTES":
            raise ValueError(f"The input {name!r} holds strings. Give the inputs to send.")
        if min(shape, default=0) < 0 or np.prod(shape, dtype=float) > _MOST_RANDOM_ELEMENTS:
            raise ValueError(
                f"The input {name!r} would have the shape {shape}. Give it one of at most "
                f"{_MOST_RANDOM_ELEMENTS} elements, or give the inputs to send."
            )
        is_float = datatype.startswith(("FP", "BF"))
        # 0 and 1 are valid as token ids, and as a mask.
        values = generator.standard_normal(shape) if is_float else generator.integers(2, size=shape)
        return np.asarray(values, dtype_of(datatype))

    return [
        {name: draw(name, *spec) for name, spec in specs.items()} for _ in range(_RANDOM_SAMPLES)
    ]


def _read(what: str, samples: Sequence[Mapping[str, Any]]) -> list[Arrays]:
    if not len(samples) or not all(isinstance(each, Mapping) and each for each in samples):
        raise ValueError(f"{what} must be a list with a dict of named arrays for each request.")
    return [{name: _as_array(name, value) for name, value in each.items()} for each in samples]


def _as_array(name: str, value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        strings = [each.encode() if isinstance(each, str) else each for each in array.flat]
        return np.array(strings, object).reshape(array.shape)
    if datatype_of(array) is None:
        raise ValueError(f"{name!r} has the dtype {array.dtype}, which the protocol lacks.")
    return array


def _ask(target: Target, samples: Sequence[Arrays]) -> list[Arrays]:
    answers = []
    with _explained(target), target.connect() as client:
        for sample in samples:
            result = client.infer(target.model, target.encode(sample), **target.options)
            names = [output["name"] for output in target.header_of(result)["outputs"]]
            answers.append({name: result.as_numpy(name) for name in names})
    return answers


def _run(plan: Plan) -> list[ClientResult]:
    """Run the clients as a program of their own, which never imports the caller's script."""
    command = [sys.executable, "-c", f"from {__package__}._clients import main; main()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    limit = _STARTUP_SECONDS + plan.max_seconds + (plan.warmup + 2) * plan.target.timeout
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as clients:
        try:
            output, _ = clients.communicate(pickle.dumps(plan), limit)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"The clients have not ended after {limit:.0f} s.") from None
        finally:
            if clients.returncode is None:
                os.killpg(clients.pid, signal.SIGKILL)
    if clients.returncode:
        raise ChildProcessError("A client process failed, with the error above.")
    return pickle.loads(output)
