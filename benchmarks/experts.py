"""Time forward plus backward of a mixture of experts, or count the bytes that it sends.

    python benchmarks/experts.py
    python benchmarks/experts.py --cp 4 --ep 4 --link unlimited

On one device it runs beside Qwen3-MoE's block of transformers, in the fastest of its settings.
The target is to be no slower than that one. With --link, the bytes on the link are compared with
one copy of a token for each other rank that it visits, each way. The target is at most 1.1 times.
"""

import copy
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter

import _race
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import positive_int
from mindspeed_mm.models.common.moe import MixtureOfExperts
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.random import set_random_seed

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
BATCHED_BYTES = 2**30  # "batched_mm" copies an expert's weights for each pick


def step_of(block: nn.Module, x: Tensor, upstream: Tensor, **keywords: object) -> _race.Step:
    def step() -> Tensor:
        block.zero_grad()
        leaf = x.detach().requires_grad_()
        block(leaf, **keywords).backward(upstream)
        return leaf.grad

    return step


def blocks_of_transformers(ours: MixtureOfExperts, args: Namespace) -> dict[str, nn.Module]:
    config = Qwen3MoeConfig(
        hidden_size=args.dim,
        moe_intermediate_size=args.inner_dim,
        num_experts=args.experts,
        num_experts_per_tok=args.top_k,
        norm_topk_prob=True,
    )
    copied = args.tokens * args.top_k * ours.experts.gate_up_proj[0].nbytes
    blocks = {}
    for setting in ["grouped_mm", "eager"] + ["batched_mm"] * (copied <= BATCHED_BYTES):
        config._experts_implementation = setting
        with torch.device("meta"):
            block = blocks[setting] = Qwen3MoeSparseMoeBlock(copy.deepcopy(config))
        state = {k.replace("router", "gate"): x.clone() for k, x in ours.state_dict().items()}
        block.load_state_dict(state, assign=True)
    return blocks


@torch.no_grad()
def necessary_bytes(parallel: ParallelContext, block: MixtureOfExperts, x: Tensor) -> int:
    """To each other rank that a token visits and back, in forward and in backward."""
    choices = block.router(x.flatten(0, 1)).choices
    visits = [
        ((start <= choices) & (choices < stop)).any(1).sum()
        for rank, (start, stop) in enumerate(block.experts.partition.spans)
        if rank != parallel.ep_rank
    ]
    dist.all_reduce(total := torch.stack(visits).sum())
    return 4 * int(total) * x[0].nbytes


def race(parallel: ParallelContext, args: Namespace) -> None:
    _race.take_one_core(parallel)
    set_random_seed(0)
    dtype, partition = DTYPES[args.dtype], parallel.partition(args.tokens)
    ours = MixtureOfExperts(args.dim, args.inner_dim, args.experts, args.top_k)
    ours.to(parallel.device, dtype)
    whole = torch.randn(2, args.tokens, 1, args.dim).to(parallel.device, dtype)
    x, upstream = parallel.split_sequence(whole, 1)
    step = step_of(ours, x, upstream, partition=partition)
    expected = step()
    sizes = f"{args.top_k} of {args.experts} experts of {args.dim} x {args.inner_dim}"
    title = f"{sizes}, {args.tokens} tokens, {args.dtype}"
    if args.link is not None:
        ratio = _race.bytes_sent(parallel, step) / necessary_bytes(parallel, ours, x)
        if parallel.groups.stage.rank == 0:
            print(f"{title}, EP {parallel.ep_size}: {ratio:.3f} times the necessary bytes")
        return
    blocks = blocks_of_transformers(ours, args)
    steps = {name: step_of(block, x, upstream) for name, block in blocks.items()}
    for name, other in steps.items():
        error = (other() - expected).float().norm() / expected.float().norm()
        if error > 8 * torch.finfo(dtype).eps:
            raise RuntimeError(f"The gradient differs by {error:.1e} from that of {name}.")
    # The final is between two, since the slower settings take minutes and disturb who runs next.
    heat = {name: _race.seconds(parallel, other) for name, other in steps.items()}
    print(", ".join(f"{name}: {1000 * seconds:.0f} ms" for name, seconds in heat.items()))
    fastest = min(heat, key=heat.__getitem__)
    times = _race.take_turns(parallel, {fastest: steps[fastest], "ours": step}, args.rounds)
    _race.report(parallel, args, title, times, {})


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    sizes = {"tokens": 2048, "dim": 1024, "inner-dim": 384, "experts": 64, "top-k": 8}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive_int, default=default)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    _race.add_race_arguments(parser, experts=True)
    args = parser.parse_args()
    with one_line_errors("experts.py"):
        alone = args.tp * args.cp * (args.dp or 1) == 1 and args.link is None
        if not (alone or (args.expert_model_parallel_size > 1 and args.link == "unlimited")):
            raise ValueError("Run on one device, or give --ep of 2 or more and --link unlimited.")
        _race.start(race, args)


if __name__ == "__main__":
    main()
