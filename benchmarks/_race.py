"""Time several implementations of one step on the same ranks, taking turns."""

import json
import math
import os
import platform
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _link
import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

from mindspeed_mm import backends
from mindspeed_mm.cli.launcher import launched_world_size
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout, positive_int
from mindspeed_mm.parallel import ParallelContext

Step = Callable[[], object]


def add_race_arguments(parser: ArgumentParser, experts: bool = False) -> None:
    add = parser.add_argument
    add("--rounds", type=positive_int, default=9)
    add(
        "--link",
        metavar="unlimited|slow|MBIT",
        type=lambda text: text if text in ("unlimited", "slow") else positive_int(text),
        help="run CPU ranks on a loopback link of their own, at this speed, and count the bytes",
    )
    add("--output", type=Path, metavar="STEM", help="write STEM.json and STEM.png")
    add("--trace", type=Path, metavar="FILE", help="write rank 0's profiler trace of our step")
    add_layout_arguments(parser, experts=experts)


def start(
    race: Callable[[ParallelContext, Namespace], Any], args: Namespace, **settings: Any
) -> None:
    if args.link is not None:
        if launched_world_size() is not None or args.device not in (None, "cpu"):
            raise ValueError("--link is for CPU ranks that this script starts. Leave it out.")
        args.device = "cpu"
        _link.enter_own_network()
    launch_layout(race, args, **settings)


def take_one_core(parallel: ParallelContext) -> None:
    """Keep a CPU rank, with the threads that communicate for it, on a core of its own."""
    if parallel.device.type == "cpu" and hasattr(os, "sched_setaffinity"):
        torch.set_num_threads(1)
        cores = sorted(os.sched_getaffinity(0))
        core = cores[int(os.environ.get("LOCAL_RANK", 0)) % len(cores)]
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), {core})


def on_slowest_rank(parallel: ParallelContext, value: float) -> float:
    values = torch.tensor([value], dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(values, dist.ReduceOp.MAX, parallel.groups.stage_host.process_group)
    return values.item()


def seconds(parallel: ParallelContext, step: Step) -> float:
    backends.synchronize(parallel.device)
    on_slowest_rank(parallel, 0)  # a barrier
    begin = time.perf_counter()
    step()
    backends.synchronize(parallel.device)
    return on_slowest_rank(parallel, time.perf_counter() - begin)


def bytes_sent(parallel: ParallelContext, step: Step) -> int:
    on_slowest_rank(parallel, 0)
    before = _link.bytes_sent()
    seconds(parallel, step)
    return _link.bytes_sent() - before


def limit_link(parallel: ParallelContext, megabits: float) -> None:
    if parallel.groups.stage.rank == 0:
        _link.limit(megabits)
    on_slowest_rank(parallel, 0)


def take_turns(
    parallel: ParallelContext,
    steps: dict[str, Step],
    rounds: int,
    before_round: Callable[[dict[str, list[float]]], None] = lambda times: None,
) -> dict[str, list[float]]:
    """Run each step once a round. Who goes first rotates. `before_round` gets the times so far."""
    names, times = list(steps), {name: [] for name in steps}
    for turn in range(rounds):
        before_round(times)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(seconds(parallel, steps[name]))
    return times


def trace(parallel: ParallelContext, step: Step, path: Path) -> None:
    with torch.profiler.profile() as profile:
        seconds(parallel, step)
    if parallel.groups.stage.rank == 0:
        profile.export_chrome_trace(str(path))


def median_ratio(times: list[float], base: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, base, strict=True))


def interval(times: list[float], base: list[float]) -> dict[str, float]:
    """Bound `median_ratio` by the sign test, with 95% confidence from six rounds up."""
    ratios = sorted(a / b for a, b in zip(times, base, strict=True))
    outside = max(int((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2) - 1, 0)
    return {"from": ratios[outside], "to": ratios[-1 - outside]}


def layout_name(parallel: ParallelContext) -> str:
    """Name the layout fully, so that a ring's figures cannot be taken for those of Ulysses."""
    ring, dp = parallel.groups.ring.size, parallel.dp_size
    name = f"TP {parallel.tp_size} x CP {parallel.cp_size}"
    return name + (f" (our ring: {ring})" if ring > 1 else "") + (f" x DP {dp}" if dp > 1 else "")


def report(
    parallel: ParallelContext,
    args: Namespace,
    title: str,
    times: dict[str, list[float]],
    sent: dict[str, int],
) -> None:
    """Print, save and plot each step's time and bytes over those of the first."""
    if parallel.groups.stage.rank:
        return
    base = next(iter(times))
    rows = {
        name: {
            "milliseconds": 1000 * statistics.median(rounds),
            f"time / {base}": median_ratio(rounds, times[base]),
            "time / ours": median_ratio(rounds, times["ours"]),
            **interval(rounds, times["ours"]),
            **({f"bytes / {base}": sent[name] / sent[base]} if sent.get(base) else {}),
        }
        for name, rounds in times.items()
    }
    table = Table("", *rows[base], title=title)
    for name, row in rows.items():
        table.add_row(name, *(f"{value:.3f}" for value in row.values()))
    Console(width=100).print(table)
    if args.output is not None:
        machine = {"device": backends.describe_device(parallel.device), "torch": torch.__version__}
        record = {"format_version": 1, "title": title, **machine, "system": platform.machine()}
        record |= {"results": rows, "seconds": times, "bytes": sent}
        args.output.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{args.output}.json").write_text(json.dumps(record, indent=1) + "\n")
        _plot(title, base, {name: row[f"time / {base}"] for name, row in rows.items()}, args.output)


def _plot(title: str, base: str, ratios: dict[str, float], stem: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 1.2 + 0.35 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if name == "ours" else "silver" for name in ratios]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt=" %.2f")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel(f"time over that of {base!r} (lower is better)")
    figure.suptitle(title, fontsize=9)
    figure.savefig(f"{stem}.png", dpi=90)
