"""Count the bytes of activations, each figure as a ratio to its peer. Nothing is timed.

    python benchmarks/memory.py [--json results.json]

saved    what autograd keeps of an attention layer on a rank of TP 2 x CP 4, over one device's
length   the peak of a causal block with key padding at ten times the tokens, over that at one time
token    the peak per added token of four blocks with all memory options, over that of stock
         PyTorch with whole-block checkpointing in the same layout
"""

import argparse
import json
from functools import partial
from pathlib import Path

import _saved
import torch
import torch.distributed as dist
from _allocator import peak_bytes
from _peers import stock
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from mindspeed_mm import backends
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.launcher import launch
from mindspeed_mm.cli.layout import add_device_arguments, positive_int
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import ParallelContext, Schedule, initialize_model_parallel, recompute

HEAD_SIZE, BLOCKS, TILE_TOKENS = 16, 4, 128
FRUGAL = Schedule(recompute_head_groups=True, keep_gathered_input=False)


def start(args, tp, cp, **settings):
    torch.manual_seed(0)
    settings |= {"backend": args.distributed_backend, "timeout": args.distributed_timeout}
    return initialize_model_parallel(tp, cp, device=args.device, **settings)


def largest(value):
    """Return the figure of the rank that needs the most."""
    values = [value]
    if dist.is_initialized():
        values *= dist.get_world_size()
        dist.all_gather_object(values, value)
    return max(values)


def own_tokens(parallel, length, width, batch=1):
    shape = parallel.partition(length).sizes[parallel.groups.stage.rank], batch, width
    return torch.randn(shape, device=parallel.device, requires_grad=True)


def row(measure, case, ours, peer, theirs, target):
    if not dist.get_rank():
        print(f"{measure}, {case}: {ours:.0f} bytes beside {theirs:.0f}", flush=True)
    return {
        "measure": measure,
        "case": case,
        "bytes": round(ours),
        "peer": peer,
        "peer's bytes": round(theirs),
        "ratio": round(ours / theirs, 4),
        "target": target,
        "met": ours / theirs <= target,
    }


def saved_bytes(parallel, length, width, batch):
    """Add up the storages that an attention layer saves, other than its weights."""
    layer = ParallelAttention(width, None, width // HEAD_SIZE, width, parallel=parallel)
    x = own_tokens(parallel, length, width, batch)
    return _saved.saved_bytes(layer.to(parallel.device), lambda: layer(x))


def saved(args):
    parallel, length = start(args, 2, 4), 256
    alone = ParallelContext.single_device(parallel.device)
    overlapping = -(
        -8 * backends.least_overlapped_elements(parallel.device) // length // args.width
    )
    rows = []
    for case, batch in (("small", 1), ("large enough to overlap", overlapping)):
        ours = largest(saved_bytes(parallel, length, args.width, batch))
        whole = largest(saved_bytes(alone, length, args.width, batch) if not dist.get_rank() else 0)
        rows.append(row("saved", f"TP 2 x CP 4, {case}", ours, "one device", whole, 1.5 / 8))
    return rows


def peak_of_training(parallel, model, forward, length, width, batch=1):
    """Return the peak of a step, the input included. Weights and their gradients exist before."""
    for weight in model.to(parallel.device).parameters():
        weight.grad = torch.zeros_like(weight)

    def step():
        forward(own_tokens(parallel, length, width, batch), length).sum().backward()

    return largest(peak_bytes(step, parallel.device))


def length(args):
    rows, width = [], 4 * HEAD_SIZE
    for name, algo in (("Ulysses", "ulysses_cp_algo"), ("ring", "megatron_cp_algo")):
        parallel = start(args, 1, 4, context_parallel_algo=algo)
        block = TransformerLayer(width, 4, 4 * width, causal=True)

        def forward(x, length, block=block):
            return block(x, torch.arange(length, device=x.device)[None] >= 0.9 * length)

        short, long = (
            peak_of_training(parallel, block, forward, n * args.tokens, width) for n in (1, 10)
        )
        rows.append(row("length", f"CP 4, {name}", long, "a tenth of the tokens", short, 12))
    return rows


class StockBlock(nn.Module):
    """The same block from torch's own layers, DTensor and all-to-alls."""

    def __init__(self, parallel, width):
        super().__init__()
        names = [f"proj_{name}.weight" for name in ("q", "k", "v", "out")]
        weights = {name: 0.02 * torch.randn(width, width) for name in names}
        self.attention = stock(parallel, weights, HEAD_SIZE)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        if parallel.tp_size > 1:
            widen = ColwiseParallel(input_layouts=Shard(0))
            plan = {"0": widen, "2": RowwiseParallel(output_layouts=Shard(0))}
            parallelize_module(self.mlp, parallel.mesh["tp"], plan)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def bytes_per_token(parallel, args, build, run):
    blocks = nn.ModuleList(build() for _ in range(BLOCKS))

    def forward(x, length):
        for block in blocks:
            x = run(block, x)
        return x

    # Enough tokens a rank that a tile, whose size is fixed, never sets the peak.
    batch, added = 2 * args.ranks, args.tokens // 2
    short, long = (
        peak_of_training(parallel, blocks, forward, n * added, args.width, batch) for n in (1, 2)
    )
    return (long - short) / (batch * added)


def token(args, tp, cp):
    parallel, width = start(args, tp, cp, schedule=FRUGAL), args.width
    sizes = width, width // HEAD_SIZE, 4 * width
    block = partial(TransformerLayer, *sizes, attention_bias=False, tile_tokens=TILE_TOKENS)
    ours = bytes_per_token(parallel, args, block, partial(recompute, keep_attention=False))
    block = partial(StockBlock, parallel, width)
    theirs = bytes_per_token(parallel, args, block, partial(checkpoint, use_reentrant=False))
    return [row("token", f"TP {tp} x CP {cp}", ours, "stock PyTorch", theirs, 0.5)]


def tokens(args):
    layouts = {2: [(2, 1), (1, 2)], 4: [(2, 2)]}[args.ranks]
    return [entry for tp, cp in layouts for entry in token(args, tp, cp)]


MEASURES = {"saved": (saved, [8]), "length": (length, [4]), "token": (tokens, [2, 4])}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--measure", choices=MEASURES, action="append", help="default: all")
    add("--width", type=positive_int, default=256, help="a multiple of 128 (default: %(default)s)")
    add("--tokens", type=positive_int, default=512, help="a multiple of 8 (default: %(default)s)")
    add("--json", type=Path, help="also write the rows to this file")
    add_device_arguments(parser)
    args = parser.parse_args()
    if args.width % 128 or args.tokens % 8:
        parser.error("stock PyTorch needs a --width that 128 divides, and --tokens that 8 divides")

    rows = []
    for measure, world_sizes in (MEASURES[name] for name in args.measure or MEASURES):
        for args.ranks in world_sizes:
            rows += launch(measure, args, world_size=args.ranks)
    table = Table(*rows[0], title=backends.describe_device(backends.select_device(args.device)))
    for entry in rows:
        table.add_row(*map(str, (entry | {"met": "met" if entry["met"] else "MISSED"}).values()))
    Console().print(table)
    if args.json:
        args.json.write_text(json.dumps({"version": 1, "device": table.title, "rows": rows}))


if __name__ == "__main__":
    with one_line_errors("memory"):
        main()
