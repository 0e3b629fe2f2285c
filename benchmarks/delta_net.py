"""Time GatedDeltaNet beside transformers' Qwen3_5GatedDeltaNet, forward plus backward.

Both run on one device, with the same weights. The target is at most 1.0 of transformers' time.
The default heads are as wide as Qwen3.5's. Each uses flash-linear-attention where it can.

python benchmarks/delta_net.py [--device cuda] [--dtype bfloat16] [--output outputs/delta-net]
"""

import argparse
from functools import partial
from pathlib import Path

import _race
import torch
from _saved import saved_bytes
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from mindspeed_mm import backends
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import positive_int
from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from mindspeed_mm.parallel import ParallelContext

TARGET = 1.0


def build(parallel, args):
    config = Qwen3_5TextConfig(
        hidden_size=args.dim,
        linear_num_key_heads=args.key_heads,
        linear_num_value_heads=args.value_heads,
        linear_key_head_dim=args.head_dim,
        linear_value_head_dim=args.head_dim,
    )
    theirs = Qwen3_5GatedDeltaNet(config, 0)
    # Most heads of a new layer forget at once. That gives subnormal numbers, which would slow
    # transformers down on a CPU.
    theirs.A_log.data.uniform_(0.01, 0.5).log_()
    sizes = (args.dim, args.key_heads, args.value_heads, args.head_dim, args.head_dim)
    ours = GatedDeltaNet(*sizes, parallel=parallel)
    ours.load_state_dict(theirs.state_dict())
    return (layer.to(parallel.device, getattr(torch, args.dtype)) for layer in (theirs, ours))


def race(parallel, args, theirs, ours, length):
    """Print the times and the saved activations, and return our time over transformers'."""
    x = torch.randn(args.batch, length, args.dim).to(ours.A_log).requires_grad_()
    upstream = torch.randn_like(x)
    layers = {"transformers": theirs, "ours": ours}
    calls = {"transformers": partial(theirs, x), "ours": partial(ours, x, input_layout="bsh")}

    def step(name):
        torch.autograd.grad(calls[name](), [x, *layers[name].parameters()], upstream)

    with torch.no_grad():
        expected, actual = (call().float() for call in calls.values())
    difference = (actual - expected).norm() / expected.norm()
    saved = {name: saved_bytes(layers[name], calls[name]) for name in layers}  # also the warm-up
    times = _race.take_turns(parallel, {name: partial(step, name) for name in layers}, args.rounds)
    title = f"{args.batch} x {length} tokens, {args.dtype}, outputs {difference:.0e} apart"
    output = args.output and Path(f"{args.output}-{length}")
    _race.report(parallel, argparse.Namespace(output=output), title, times, {})
    print(
        "Kept for backward:", ", ".join(f"{n} {size / 2**20:.0f} MiB" for n, size in saved.items())
    )
    return _race.median_ratio(times["ours"], times["transformers"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("npu", "cuda", "cpu"), default="cpu")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--lengths", type=positive_int, nargs="+", default=[256, 1024, 4096])
    add("--batch", type=positive_int, default=1)
    add("--dim", type=positive_int, default=1024)
    add("--key-heads", type=positive_int, default=16)
    add("--value-heads", type=positive_int, default=16)
    add("--head-dim", type=positive_int, default=128)
    add("--rounds", type=positive_int, default=9)
    add("--output", type=Path, metavar="STEM", help="write STEM-LENGTH.json and STEM-LENGTH.png")
    args = parser.parse_args()

    parallel = ParallelContext.single_device(backends.select_device(args.device))
    _race.take_one_core(parallel)
    torch.manual_seed(0)
    theirs, ours = build(parallel, args)
    worst = max(race(parallel, args, theirs, ours, length) for length in args.lengths)
    verdict = "met" if worst <= TARGET else "MISSED"
    print(f"At most {worst:.2f} of transformers' time. Target of {TARGET} {verdict}.")


if __name__ == "__main__":
    with one_line_errors("delta_net"):
        main()
