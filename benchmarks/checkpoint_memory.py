"""The memory and the time that a save costs, beside stock Distributed Checkpoint.

    python benchmarks/checkpoint_memory.py --tp 2 --dp 2 --fsdp

Extra memory is the rise of a rank's resident host memory, over the bytes of that rank's own weights
and AdamW moments; the worst rank is shown. The target is under 1.2. Stock DCP gets each TP rank's
shards under names of their own, so it writes the same bytes, but could not reshard them.
"""

import argparse
import ctypes
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rich.console import Console
from rich.table import Table
from torch import nn

from mindspeed_mm import checkpoint
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout, positive_int
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.parallel.parameters.weights import local_piece

TARGET = 1.2


def measure(call):
    """Return the rise of resident memory during `call`, and the seconds that it took."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide the rise
    process = psutil.Process()
    before = peak = process.memory_info().rss
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call)
        while not running.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)
        running.result()
    return peak - before, time.perf_counter() - start


def build(parallel, args):
    blocks = [FeedForward(args.width) for _ in range(args.layers)]
    model = nn.Sequential(*blocks).to(parallel.device)
    if args.fsdp:
        parallel.fully_shard(model, blocks)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        moments = {key: torch.ones_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return model, optimizer


def run(parallel, args):
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    model, optimizer = build(parallel, args)
    own_bytes = 3 * sum(local_piece(parameter).nbytes for parameter in model.parameters())
    ours, stock = args.folder / "ours", args.folder / "stock"
    hosts = parallel.groups.stage_host
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    state = {f"tp{parallel.tp_rank}": [weights, optimizer.state_dict()["state"]]}
    options = {"checkpoint_id": stock, "process_group": hosts.process_group}
    calls = {
        "save": lambda: checkpoint.save(ours, model, optimizer),
        "dcp.save": lambda: dcp.save(state, **options),
        "save, background": lambda: checkpoint.save(ours, model, optimizer, background=True).wait(),
        "dcp.async_save": lambda: dcp.async_save(state, **options).result(),
    }
    results = {name: [] for name in calls}
    for _ in range(args.repeats + 1):
        for name, call in calls.items():
            if dist.is_initialized():
                dist.barrier(hosts.process_group)
            extra, seconds = measure(call)
            by_rank = gather_results(hosts, lambda result=(extra / own_bytes, seconds): result)
            results[name].append([max(column) for column in zip(*by_rank, strict=True)])
    if hosts.rank == 0:
        report(f"{parallel}, {own_bytes / 2**20:.0f} MiB on rank 0", results)


def report(title, results):
    table = Table("call", "extra memory / own state", "seconds", "target", title=title)
    for name, rounds in results.items():
        memory, seconds = zip(*rounds[1:], strict=True)  # the first round imports and connects
        verdict = "" if name.startswith("dcp") else "met" if max(memory) < TARGET else "MISSED"
        table.add_row(name, f"{max(memory):.2f}", f"{statistics.median(seconds):.2f}", verdict)
    Console().print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_layout_arguments(parser, tp=2)
    parser.add_argument("--fsdp", action="store_true", help="spread the model over DP x CP")
    parser.add_argument("--width", type=positive_int, default=1024)
    parser.add_argument("--layers", type=positive_int, default=2)
    parser.add_argument("--repeats", type=positive_int, default=3)
    parser.add_argument(
        "--folder", type=Path, help="shared by all ranks (default: a temporary one)"
    )
    args = parser.parse_args()
    with one_line_errors("checkpoint_memory"), tempfile.TemporaryDirectory() as temporary:
        args.folder = args.folder or Path(temporary)
        launch_layout(run, args)


if __name__ == "__main__":
    main()
