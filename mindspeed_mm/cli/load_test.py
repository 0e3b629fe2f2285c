"""`mindspeed-mm load-test`: test a v2 server under load from several processes. Internal."""

import inspect
import itertools
import signal
import sys
import zipfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from mindspeed_mm.serving import LoadReport, load_test
from mindspeed_mm.serving.load import DEFAULT_URLS, MODES
from mindspeed_mm.serving.token import VARIABLE, find_token

_NUMBERS = {
    "requests": "in each run, over all processes",
    "concurrency": "requests in flight per process in async mode",
    "warmup": "requests per process before the clock starts",
    "max_seconds": "after which a run sends no further request",
    "timeout": "seconds after which a request counts as failed",
    "rtol": "relative tolerance of the outputs",
    "atol": "absolute tolerance of the outputs",
    "batch_size": "rows of each random request",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="the model's name on the server")
    add("--url", metavar="HOST:PORT", help="default: port 8001 of this machine, or 8000 for HTTP")
    add("--protocol", choices=list(DEFAULT_URLS), default="grpc", help="default: grpc")
    add("--token-file", type=Path, metavar="FILE", help=f"a bearer token (default: ${VARIABLE})")
    add = parser.add_argument_group("runs, one for each mode and number of processes").add_argument
    add("--mode", choices=MODES, nargs="+", default=["sync"], help="default: sync")
    add("--processes", type=int, nargs="+", default=[1, 4, 8], metavar="N", help="default: 1 4 8")
    for name, meaning in _NUMBERS.items():
        default = inspect.signature(load_test).parameters[name].default
        flag, text = f"--{name.replace('_', '-')}", f"{meaning} (default: %(default)s)"
        add(flag, type=type(default), default=default, metavar="N", help=text)
    add = parser.add_argument_group("data").add_argument
    file: dict[str, Any] = {"type": Path, "metavar": "FILE"}
    add("--inputs", **file, help=".npz of [requests, ...] by input name (default: random)")
    add("--expected", **file, help="the same for outputs (default: the replies without load)")
    add("--shape", type=_shape, action="append", metavar="NAME:1,8", help="of a random input")
    add("--json", **file, help="write the results here")
    add("--plot", **file, help="draw them here: .png, .svg or .pdf")


def run(args: Namespace) -> int:
    _check_destinations(args)
    options = {name: getattr(args, name) for name in (*_NUMBERS, "url", "protocol")}
    options |= {"shapes": dict(args.shape or ()), "token": find_token(file=args.token_file)}
    data = [None if path is None else _read_samples(path) for path in (args.inputs, args.expected)]
    reports: list[LoadReport] = []
    # An exception ends the client processes, where the signal would leave them running.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for mode, count in itertools.product(args.mode, args.processes):
            reports.append(load_test(args.model, *data, mode=mode, processes=count, **options))
    finally:
        signal.signal(signal.SIGTERM, previous)
        if reports:  # also when a later run has failed
            _show(reports, args)
    return 0 if all(report.ok for report in reports) else 1


def _show(reports: list[LoadReport], args: Namespace) -> None:
    Console().print(LoadReport.table(reports))
    if args.expected is None:
        print("Replies were checked against the server's own without load. See --expected.")
    for report in reports:
        late = [f"{report.unsent} requests were not sent within --max-seconds."] * bool(
            report.unsent
        )
        for line in (*report.problems[:5], *late):
            print(f"{report.mode} x {report.processes}: {line}", file=sys.stderr)
    if args.json:
        LoadReport.save_json(reports, args.json)
    if args.plot:
        LoadReport.save_plot(reports, args.plot)


def _check_destinations(args: Namespace) -> None:
    """Refuse before the runs what would lose their results."""
    for path in filter(None, (args.json, args.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"Cannot write {path}. Name a file in a folder that exists.")
    if args.plot:
        import matplotlib  # noqa: F401

        if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot {args.plot} must end in .png, .svg or .pdf.")


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition(":")
    if not name or not all(size.isdecimal() for size in sizes.split(",")):
        raise ArgumentTypeError(f"{text!r} is not a name and a shape, such as input_0:1,128")
    return name, [int(size) for size in sizes.split(",")]


def _read_samples(path: Path) -> list[dict[str, Any]]:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
        count = len(next(iter(arrays.values())))
        if not all(isinstance(x, np.ndarray) and len(x) == count for x in arrays.values()):
            raise ValueError
    except (ValueError, TypeError, EOFError, StopIteration, zipfile.BadZipFile):
        raise ValueError(
            f"{path} must come from numpy.savez, and hold arrays of numbers or strings whose first "
            "axis has one entry for each request."
        ) from None
    return [{name: array[index] for name, array in arrays.items()} for index in range(count)]
