"""Measure how much anonymous memory a rank takes while `from_pretrained` runs. Linux only.

    python benchmarks/load_memory.py [--model NAME_OR_FOLDER] [--dtype float32] [--tp 4]

The target is at most 1.2 times the rank's own parameters, plus the largest tensor of the model.
Pages of the mapped files do not count: ranks share them, and the kernel may drop them.
"""

import argparse
import re
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout
from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.parallel import ParallelContext

MIB = 2**20


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(work):
    """Return what `work` returns, and the most that it added, sampled every millisecond."""
    samples, done = [anonymous_bytes()], threading.Event()

    def watch():
        while not done.wait(0.001):
            samples.append(anonymous_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = work()
    finally:
        done.set()
        watcher.join()
    return result, max(*samples, anonymous_bytes()) - samples[0]


def measure(parallel, args):
    dtype = getattr(torch, args.dtype) if args.dtype else None
    model, growth = peak_growth(lambda: from_pretrained(args.model, dtype, device="cpu"))
    alone = ParallelContext.single_device()
    whole = from_config(args.model, model.dtype, device="meta", parallel=alone)
    rows = [(growth, sum(p.nbytes for p in model.parameters()))]
    if dist.is_initialized():
        mine, rows = rows[0], [None] * dist.get_world_size()
        dist.all_gather_object(rows, mine)
    sizes = [parameter.nbytes for parameter in whole.parameters()]
    return rows, sum(sizes), max(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: the file's")
    add_layout_arguments(parser, tp=4)
    args = parser.parse_args()
    rows, total, largest = launch_layout(measure, args)
    print(f"{args.model}: {total / MIB:.0f} MiB, the largest tensor {largest / MIB:.0f} MiB")
    print("rank  parameters  growth  limit  growth/parameters")
    for rank, (growth, own) in enumerate(rows):
        sizes = f"{own / MIB:10.0f}  {growth / MIB:6.0f}  {(1.2 * own + largest) / MIB:5.0f}"
        print(f"{rank:4}  {sizes}  {growth / own:17.2f}")
    return int(any(growth > 1.2 * own + largest for growth, own in rows))


if __name__ == "__main__":
    with one_line_errors("load_memory"):
        sys.exit(main())
