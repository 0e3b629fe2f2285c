"""Time forward plus backward of attention under block masks, on one device.

    python benchmarks/block_masks.py
    python benchmarks/block_masks.py --scaling

Each mask runs beside PyTorch's attention under the same mask as a dense tensor, which is written
out beforehand. At a density of a quarter or less, the target is at most half of that time. With
--scaling, a window of frames runs at two lengths, and each step builds its mask. The target for ten
times the frames is at most 12 times the time and the peak memory.
"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from functools import partial

import _allocator
import _race
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import positive_int
from mindspeed_mm.models.common.attention import FlashAttention
from mindspeed_mm.models.common.block_masks import frame_causal_mask, neighborhood_mask
from mindspeed_mm.parallel import ParallelContext

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
BLOCK = 128


def random_blocks(heads: int, device: torch.device, blocks: int = 48) -> BlockMask:
    """Each query block of each head sees a quarter of the key blocks, as after a top-k choice."""
    indices = torch.rand(1, heads, blocks, blocks).argsort().int().to(device)
    return BlockMask.from_kv_blocks(torch.full_like(indices[..., 0], blocks // 4), indices)


def masks(heads: int, device: torch.device) -> dict[str, BlockMask]:
    frames = partial(frame_causal_mask, keep_first=1, device=device)
    return {
        "24 frames of 256, window 5": frames(24, 256, window=5),
        "16 frames of 390, window 2": frames(16, 390, window=2),
        "box of 5 x 7 x 7 in 24 x 16 x 16": neighborhood_mask(
            (24, 16, 16), (5, 7, 7), device=device
        ),
        "random blocks for each head": random_blocks(heads, device),
    }


def dense(mask: BlockMask, dtype: torch.dtype) -> Tensor:
    """Return the numbers to add to the scores, which is the fastest form for the dense kernels."""
    sq, sk = mask.seq_lengths
    listed = mask.to_dense().repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)[..., :sq, :sk]
    visible = listed.bool() & create_mask(mask.mask_mod, 1, 1, sq, sk, listed.device)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def of_pytorch(bias: Tensor, *qkv: Tensor) -> Tensor:
    out = F.scaled_dot_product_attention(*(x.permute(1, 2, 0, 3) for x in qkv), bias)
    return out.permute(2, 0, 1, 3).flatten(2)


def step_of(attend: Callable[..., Tensor], inputs: Tensor) -> Callable[[], Tensor]:
    def step() -> Tensor:
        qkv = [x.detach().requires_grad_() for x in inputs[:3]]
        return torch.autograd.grad(attend(*qkv), qkv, inputs[3].flatten(2))[1]

    return step


def inputs_of(parallel: ParallelContext, args: Namespace, length: int) -> Tensor:
    shape = 4, length, 1, args.heads, args.head_dim
    return torch.randn(shape).to(parallel.device, DTYPES[args.dtype])


def against_dense(parallel: ParallelContext, args: Namespace) -> None:
    for name, mask in masks(args.heads, parallel.device).items():
        inputs = inputs_of(parallel, args, mask.shape[-1])
        steps = {
            "dense": step_of(partial(of_pytorch, dense(mask, inputs.dtype)), inputs),
            "ours": step_of(partial(FlashAttention(), attention_mask=mask), inputs),
        }
        expected, actual = (step().float() for step in steps.values())
        if (error := (actual - expected).norm() / expected.norm()) > 8 * torch.finfo(
            inputs.dtype
        ).eps:
            raise RuntimeError(f"The gradient differs by {error:.1e} under {name}.")
        title = f"{name}: {mask.to_dense().float().mean():.0%} of the blocks"
        _race.report(parallel, args, title, _race.take_turns(parallel, steps, args.rounds), {})


def scaling(parallel: ParallelContext, args: Namespace) -> None:
    def attend(frames: int, *qkv: Tensor) -> Tensor:
        mask = frame_causal_mask(frames, 390, window=2, keep_first=1, device=parallel.device)
        return FlashAttention()(*qkv, mask)

    steps = {
        f"{frames} frames": step_of(
            partial(attend, frames), inputs_of(parallel, args, 390 * frames)
        )
        for frames in (16, 160)
    }
    short, long = (_allocator.peak_bytes(step, parallel.device) for step in steps.values())
    times = _race.take_turns(parallel, steps, args.rounds)
    ratio = _race.median_ratio(*reversed(times.values()))
    print(f"160 frames over 16: {ratio:.1f} times the time, {long / short:.1f} times the memory")


def race(parallel: ParallelContext, args: Namespace) -> None:
    _race.take_one_core(parallel)
    torch.manual_seed(0)
    (scaling if args.scaling else against_dense)(parallel, args)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--heads", type=positive_int, default=4)
    parser.add_argument("--head-dim", type=positive_int, default=128)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--scaling", action="store_true")
    _race.add_race_arguments(parser)
    args = parser.parse_args()
    with one_line_errors("block_masks.py"):
        if args.tp * args.cp * (args.dp or 1) > 1 or args.link or args.trace or args.output:
            raise ValueError("This runs on one device, and takes no --link, --trace or --output.")
        _race.start(race, args)


if __name__ == "__main__":
    main()
