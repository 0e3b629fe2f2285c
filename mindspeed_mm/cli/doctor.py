"""`mindspeed-mm doctor`: report whether this installation can run a job. Internal."""

import os
import platform
import socket
import time
from argparse import ArgumentParser, Namespace
from functools import partial
from importlib import metadata

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mindspeed_mm import __version__, backends
from mindspeed_mm.backends import AttentionMask
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.parallel.settings import ALGORITHMS

from ._probes import PROBES
from .launcher import launched_world_size
from .layout import add_device_arguments, check_device, launch_layout, positive_int

_PACKAGES = ("torch_npu", "numpy", "safetensors", "transformers", "tritonclient")
_HINT = (
    "Check that every host reaches MASTER_ADDR, and that GLOO_SOCKET_IFNAME (and NCCL_ or "
    "HCCL_SOCKET_IFNAME) names an interface that the hosts share."
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=positive_int,
        metavar="N",
        help="local ranks to connect (default: one per accelerator, or 2 on a CPU)",
    )
    parser.add_argument(
        "--head-size",
        type=positive_int,
        default=128,
        metavar="N",
        help="the head size to look up kernels for (default: %(default)s)",
    )
    add_device_arguments(parser)
    parser.set_defaults(distributed_timeout=60)


def run(args: Namespace) -> int:
    launched = launched_world_size()  # under srun, this also tells the console its rank
    console, kind = _console(), args.device or backends.detect_device_type()
    # This much comes first, so that it is shown even if the ranks never meet.
    console.print(_versions())
    check_device(kind)
    console.print(_kernels(kind, args.head_size))
    ranks = args.ranks or launched or (2 if kind == "cpu" else backends.device_count(kind))
    layout = {"tp": 1, "cp": 1, "dp": ranks}
    layout |= {"context_parallel_algo": ALGORITHMS[0], "ulysses_degree_in_cp": None}
    try:
        return launch_layout(examine_ranks, Namespace(**vars(args), **layout))
    except RuntimeError as error:  # torch.distributed has no narrower class for all its errors
        raise ConnectionError(f"The ranks cannot reach each other: {error}\n{_HINT}") from error


def _console() -> Console:
    return Console(quiet=os.environ.get("RANK", "0") != "0", markup=False, highlight=False)


def _table(title: str, *columns: str) -> Table:
    heading = Text(f"\n{title}", "bold")
    return Table(*columns, title=heading, title_justify="left", box=None, show_header=any(columns))


def _versions() -> Table:
    table = _table("Software", "", "")
    table.add_row("mindspeed-mm", __version__)
    table.add_row("python", f"{platform.python_version()} on {platform.platform(terse=True)}")
    table.add_row("torch", str(torch.__version__))
    for package in _PACKAGES:
        try:
            table.add_row(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            table.add_row(package, "not installed")
    counts = (f"{backends.device_count(kind)} {kind}" for kind in ("npu", "cuda"))
    table.add_row("accelerators", ", ".join(counts))
    return table


def _kernels(device: str, head_size: int) -> Table:
    cases = {
        "no mask": (None, 0.0),
        "causal": (AttentionMask(after=0), 0.0),
        "window": (AttentionMask(before=3, after=0), 0.0),
        "packed": (AttentionMask(segments=((0, 3, 8), (0, 3, 8))), 0.0),
        "key padding": (AttentionMask(torch.zeros(1, 1, 1, 8, dtype=torch.bool)), 0.0),
        "additive": (AttentionMask(torch.zeros(1, 1, 8, 8)), 0.0),
        "dropout": (None, 0.1),
    }
    dtypes = ("bfloat16", "float16", "float32")
    table = _table(f"Kernels on {device}, head size {head_size}", "", *dtypes)
    reasons = set()
    for name, (mask, dropout) in cases.items():
        kernels = []
        for dtype in dtypes:
            answer = backends.kernel_for(device, getattr(torch, dtype), head_size, mask, dropout)
            kernel, _, reason = answer.partition(" (")
            kernels.append(kernel)
            if reason:
                reasons.add(f"{kernel}: {reason[:-1]}")
        table.add_row(name, *kernels)
    table.caption, table.caption_justify = "\n".join(sorted(reasons)), "left"
    return table


def examine_ranks(parallel: ParallelContext, _: Namespace) -> int:
    """List the ranks and try each kind of traffic between them. Return the exit code."""
    host, stage, device = parallel.groups.stage_host, parallel.groups.stage, parallel.device
    software = f"{__version__}, torch {torch.__version__}"
    about_me = [socket.gethostname(), f"{device}: {backends.describe_device(device)}", software]
    everyone = gather_results(host, lambda: about_me)
    ranks = _table("Ranks", "rank", "host", "device", "software")
    for rank, row in enumerate(everyone):
        ranks.add_row(str(rank), *row)
    console = _console()
    console.print(ranks)
    if stage.size == 1:
        console.print("\nThere is one rank, so no connection to check.")
        return 0
    console.print(Text("\nConnections", "bold"))
    passed = [len({row[2] for row in everyone}) == 1]
    console.print(" the same versions on all ranks:", _verdict(passed[0]))
    routes = (("gloo side group", host, torch.device("cpu")), (stage.backend, stage, device))
    for route, group, memory in routes:
        for name, probe in PROBES.items():
            if name == "send and receive" and group.backend == "gloo" and memory.type != "cpu":
                continue  # gloo sends from host memory only
            console.print(f" {route}, {name}: ", end="")  # first, in case it never returns
            start = time.perf_counter()
            passed.append(all(gather_results(host, partial(probe, group, memory))))
            console.print(_verdict(passed[-1]), f"({1000 * (time.perf_counter() - start):.0f} ms)")
    return int(not all(passed))


def _verdict(passed: bool) -> Text:
    return Text("ok", "green") if passed else Text("FAIL", "bold red")
