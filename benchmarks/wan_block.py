"""Time forward plus backward of a whole Wan block with overlap on and off.

python benchmarks/wan_block.py --cp 2 --link 1000
"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter

import _race
import torch

from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import positive_int
from mindspeed_mm.models.common.diffusion import DiTBlock
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.parallel import ParallelContext, Schedule
from mindspeed_mm.random import set_random_seed

HEAD_DIM, ROTARY_AXES, PROMPT_TOKENS = 128, (44, 42, 42), 512


def step_in(parallel: ParallelContext, args: Namespace) -> _race.Step:
    set_random_seed(0)
    dim, tokens = args.heads * HEAD_DIM, args.frames * 16 * 16
    rope = RotaryEmbedding(ROTARY_AXES, interleaved=True, float64_angles=True)
    norm = {"qk_norm": "rmsnorm", "qk_norm_across_heads": True}
    block = DiTBlock(dim, args.heads, args.ffn_dim, **norm, rope=rope, parallel=parallel)
    block.to(parallel.device)
    x, upstream = parallel.split_sequence(torch.randn(2, tokens, 1, dim).to(parallel.device), 1)
    text = torch.randn(PROMPT_TOKENS, 1, dim).to(parallel.device)
    modulation = torch.randn(1, 6, dim).to(parallel.device)
    table = rope.grid_table((args.frames, 16, 16), torch.float32, parallel.device)
    table = parallel.split_sequence(table, 0, over="cp")

    def step() -> torch.Tensor:
        block.zero_grad()
        leaf = x.detach().requires_grad_()
        block(leaf, text, modulation, table, partition=parallel.partition(tokens)).backward(
            upstream
        )
        return leaf.grad

    return step


def race(parallel: ParallelContext, args: Namespace) -> None:
    algorithm = {
        name: getattr(args, name) for name in ("context_parallel_algo", "ulysses_degree_in_cp")
    }
    plain = ParallelContext.from_mesh(parallel.mesh, schedule=Schedule(overlap=False), **algorithm)
    _race.take_one_core(parallel)
    steps = {"no overlap": step_in(plain, args), "ours": step_in(parallel, args)}
    torch.testing.assert_close(steps["ours"](), steps["no overlap"](), rtol=1e-3, atol=1e-3)
    if isinstance(args.link, int):
        _race.limit_link(parallel, args.link)
    times = _race.take_turns(parallel, steps, args.rounds)
    if args.trace is not None:
        _race.trace(parallel, steps["ours"], args.trace)
    link = f", {args.link} Mbit/s" if isinstance(args.link, int) else ""
    sizes = f"{args.frames * 256} tokens, width {args.heads * HEAD_DIM}"
    title = f"Wan block, {_race.layout_name(parallel)}, {sizes}{link}"
    _race.report(parallel, args, title, times, {})


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=positive_int, default=8, help="of 16 x 16 patches")
    parser.add_argument("--heads", type=positive_int, default=6, help=f"of size {HEAD_DIM}")
    parser.add_argument("--ffn-dim", type=positive_int, default=4480)
    _race.add_race_arguments(parser)
    args = parser.parse_args()
    with one_line_errors("wan_block.py"):
        if args.tp * args.cp == 1 or args.link == "slow":
            raise ValueError("Give --tp or --cp of 2 or more, and --link as a number of Mbit/s.")
        _race.start(race, args)


if __name__ == "__main__":
    main()
