"""Time forward plus backward of one attention layer beside its peers, and count the bytes sent.

    python benchmarks/attention.py --cp 2 --link slow
    torchrun --nproc-per-node 8 benchmarks/attention.py --tp 2 --cp 4 --heads 24 --width 3072

The floor is the same local computation with nothing sent, and the fewest bytes that TP x
Ulysses needs. `--link slow` sets the speed at which those bytes take 0.6 times the floor's time.
The peers run Ulysses, whatever --context-parallel-algo says.
"""

import statistics
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter

import _peers
import _race
import torch
from torch import Tensor, nn

from mindspeed_mm.checkpoint import full_state_dict
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import positive_int
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.random import set_random_seed

WIRE_SHARE = 0.6


def step_of(layer: nn.Module, x: Tensor, upstream: Tensor) -> _race.Step:
    leaf = x.clone().requires_grad_()

    def step() -> tuple[Tensor, Tensor]:
        leaf.grad = None
        layer.zero_grad()
        out = layer(leaf)
        out.backward(upstream)
        return out.detach(), leaf.grad + 0  # a peer's gradient may still be on its way

    return step


def check_equal(steps: dict[str, _race.Step], dtype: torch.dtype) -> None:
    expected = steps["ours"]()
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    for name, step in steps.items():
        for what, theirs, ours in zip(("output", "gradient"), step(), expected, strict=True):
            if not (theirs - ours).float().norm() <= tolerance * ours.float().norm():
                raise ValueError(f"The {what} of {name} differs from ours, so times mean nothing.")


def race(parallel: ParallelContext, args: Namespace) -> None:
    _race.take_one_core(parallel)
    set_random_seed(0)
    tp, cp, head_dim = args.tp, args.cp, args.width // args.heads
    ours = ParallelAttention(args.width, None, args.heads, args.width).to(parallel.device)
    weights = full_state_dict(ours)
    whole = torch.randn(2, args.tokens, args.batch, args.width).to(
        parallel.device, parallel.params_dtype
    )
    layers = {"ours": ours} | _peers.peers(parallel, weights, head_dim)
    steps = {
        name: step_of(layer, *parallel.split_sequence(whole, 1)) for name, layer in layers.items()
    }
    check_equal(steps, parallel.params_dtype)
    floor = step_of(
        _peers.floor(parallel, weights, head_dim), *parallel.split_sequence(whole, 1, "cp")
    )
    floor()

    sent, speeds = {}, []
    if args.link is not None:
        sent = {name: _race.bytes_sent(parallel, step) for name, step in steps.items()}
        inputs_sent = 2 * (2 * (tp - 1) + 4 * (cp - 1) / cp)
        sent["floor"] = round(parallel.dp_size * whole[0].nbytes * inputs_sent)

    def set_link(times: dict[str, list[float]]) -> None:
        if args.link == "slow":  # set anew for each round, since a machine's own speed drifts
            recent = times["floor"][-3:] or [_race.seconds(parallel, floor)]
            speeds.append(8e-6 * sent["floor"] / (WIRE_SHARE * statistics.median(recent)))
        elif isinstance(args.link, int):
            speeds.append(args.link)
        if speeds:
            _race.limit_link(parallel, speeds[-1])

    times = _race.take_turns(parallel, {"floor": floor} | steps, args.rounds, set_link)
    unlimited = "unlimited loopback" if args.link else "the machine's own links"
    link = f"{statistics.median(speeds):.0f} Mbit/s" if speeds else unlimited
    if args.trace is not None:
        _race.trace(parallel, steps["ours"], args.trace)
    title = (
        f"{_race.layout_name(parallel)}, {args.tokens} tokens, width {args.width}, "
        f"{args.heads} heads, {args.dtype}, {link}"
    )
    _race.report(parallel, args, title, times, sent)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    for name, default in (("tokens", 2048), ("width", 768), ("heads", 12), ("batch", 1)):
        parser.add_argument(f"--{name}", type=positive_int, default=default)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    _race.add_race_arguments(parser)
    args = parser.parse_args()
    with one_line_errors("attention.py"):
        ranks = args.tp * args.cp
        if ranks == 1 or args.tokens % ranks or args.heads % ranks:
            raise ValueError(
                f"The peers need --tp x --cp = {ranks} to be 2 or more, and to divide "
                f"--tokens {args.tokens} and --heads {args.heads}."
            )
        _race.start(race, args, params_dtype=getattr(torch, args.dtype))


if __name__ == "__main__":
    main()
