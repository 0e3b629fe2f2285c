"""Time forward plus backward of a whole diffusion block with overlap on and off.

    python benchmarks/blocks.py wan --cp 2 --link 400
    python benchmarks/blocks.py flux --tp 2 --link 400

"flux" is one of its dual-stream blocks, and "flux-single" one of its single-stream blocks.
"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from typing import Any

import _race
import torch
from torch import Tensor, nn

from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import positive_int
from mindspeed_mm.models.common.diffusion import DiTBlock, DualStreamBlock, SingleStreamBlock
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.parallel import ParallelContext, Schedule
from mindspeed_mm.random import set_random_seed

HEAD_DIM, ROTARY_AXES, PROMPT_TOKENS = 128, (44, 42, 42), 512


Forward = Callable[[Tensor, Tensor], Sequence[Tensor]]  # of this rank's tokens and rotary table


def wan(parallel: ParallelContext, args: Namespace, /, **options: Any) -> tuple[nn.Module, Forward]:
    dim, cut = args.heads * HEAD_DIM, parallel.partition(args.frames * 256)
    norm = {"qk_norm": "rmsnorm", "qk_norm_across_heads": True}
    block = DiTBlock(dim, args.heads, args.ffn_dim, **norm, **options)
    text = torch.randn(PROMPT_TOKENS, 1, dim).to(parallel.device)
    modulation = torch.randn(1, 6, dim).to(parallel.device)
    return block, lambda x, table: [block(x, text, modulation, table, partition=cut)]


def flux(
    parallel: ParallelContext, args: Namespace, /, **options: Any
) -> tuple[nn.Module, Forward]:
    dim = args.heads * HEAD_DIM
    block = DualStreamBlock(dim, args.heads, args.ffn_dim, **options)
    text = parallel.split_sequence(torch.randn(PROMPT_TOKENS, 1, dim).to(parallel.device), 0)
    condition = torch.randn(1, dim).to(parallel.device)
    cuts = {
        "partition": parallel.partition(args.frames * 256),
        "text_partition": parallel.partition(PROMPT_TOKENS),
    }
    return block, lambda x, table: block(x, text, condition, table, **cuts)


def flux_single(
    parallel: ParallelContext, args: Namespace, /, **options: Any
) -> tuple[nn.Module, Forward]:
    dim, cut = args.heads * HEAD_DIM, parallel.partition(args.frames * 256)
    block = SingleStreamBlock(dim, args.heads, args.ffn_dim, **options)
    condition = torch.randn(1, dim).to(parallel.device)
    return block, lambda x, table: [block(x, condition, table, partition=cut)]


BLOCKS = {"wan": wan, "flux": flux, "flux-single": flux_single}


def step_in(parallel: ParallelContext, args: Namespace) -> _race.Step:
    set_random_seed(0)
    rope = RotaryEmbedding(ROTARY_AXES, interleaved=True, float64_angles=True)
    block, forward = BLOCKS[args.block](parallel, args, rope=rope, parallel=parallel)
    block.to(parallel.device)
    whole = torch.randn(2, args.frames * 256, 1, args.heads * HEAD_DIM).to(parallel.device)
    x, upstream = parallel.split_sequence(whole, 1)
    table = rope.grid_table((args.frames, 16, 16), torch.float32, parallel.device)
    table = parallel.split_sequence(table, 0, over="cp")

    def step() -> Tensor:
        block.zero_grad()
        leaf = x.detach().requires_grad_()
        outs = forward(leaf, table)
        torch.autograd.backward(outs, [upstream[: len(out)] for out in outs])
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
    title = f"{args.block}, {_race.layout_name(parallel)}, {sizes}{link}"
    _race.report(parallel, args, title, times, {})


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("block", choices=BLOCKS)
    parser.add_argument("--frames", type=positive_int, default=8, help="of 16 x 16 patches")
    parser.add_argument("--heads", type=positive_int, default=6, help=f"of size {HEAD_DIM}")
    parser.add_argument("--ffn-dim", type=positive_int, default=4480)
    _race.add_race_arguments(parser)
    args = parser.parse_args()
    with one_line_errors("blocks.py"):
        if args.frames * 256 < PROMPT_TOKENS:
            raise ValueError(f"--frames {args.frames} must be 2 or more, to outgrow the prompt.")
        if args.tp * args.cp == 1 or args.link == "slow":
            raise ValueError("Give --tp or --cp of 2 or more, and --link as a number of Mbit/s.")
        _race.start(race, args)


if __name__ == "__main__":
    main()
