"""Time our Dropout beside torch.nn.Dropout. The target on CPU is at most 2x its time.

python benchmarks/dropout.py [--device cuda] [--json results.json]
"""

import argparse
import json
import math
import statistics
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from mindspeed_mm import backends
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import positive_int
from mindspeed_mm.models.common.dropout import Dropout

SHAPES = [(64, 2, 256), (512, 2, 1024), (16384, 8, 8), (2048, 2, 1024), (4096, 1, 4096)]
TARGET, FROM_ELEMENTS = 2.0, 10**6


def seconds(layer, x, upstream):
    backends.synchronize(x.device)
    start = time.perf_counter()
    y = layer(x)
    if upstream is not None:
        torch.autograd.grad(y, x, upstream)
    backends.synchronize(x.device)
    return time.perf_counter() - start


def measure(shape, dtype, backward, device, rounds):
    """Return the median times of the two layers, which take turns after a warm-up."""
    x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    upstream = torch.randn_like(x) if backward else None
    layers = Dropout(0.1), torch.nn.Dropout(0.1)
    times = [[seconds(layer, x, upstream) for layer in layers] for _ in range(rounds + 1)]
    ours, theirs = (1e3 * statistics.median(column) for column in zip(*times[1:], strict=True))
    return {
        "shape": list(shape),
        "dtype": str(dtype).removeprefix("torch."),
        "passes": "both" if backward else "forward",
        "ours (ms)": round(ours, 3),
        "torch (ms)": round(theirs, 3),
        "ratio": round(ours / theirs, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("npu", "cuda", "cpu"), default="cpu")
    parser.add_argument("--rounds", type=positive_int, default=7)
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    device = backends.select_device(args.device)

    rows = [
        measure(shape, dtype, backward, device, args.rounds)
        for shape in SHAPES
        for dtype in (torch.float32, torch.bfloat16)
        for backward in (False, True)
    ]
    table = Table(*rows[0], title=backends.describe_device(device))
    for row in rows:
        table.add_row(*map(str, row.values()))
    Console().print(table)
    worst = max(row["ratio"] for row in rows if math.prod(row["shape"]) >= FROM_ELEMENTS)
    verdict = "met" if worst <= TARGET else "MISSED"
    print(f"From {FROM_ELEMENTS:,} elements up: at most {worst}x. Target of {TARGET}x {verdict}.")
    if args.json:
        args.json.write_text(json.dumps({"version": 1, "device": table.title, "rows": rows}))


if __name__ == "__main__":
    with one_line_errors("dropout"):
        main()
