"""Train a small diffusion transformer to draw digits. Every layout gives the same run.

    python examples/train_digits.py
    python examples/train_digits.py --tp 2 --cp 2 --wrap fsdp
    torchrun --nproc-per-node 8 examples/train_digits.py --tp 2 --cp 2

Run a command again, in any layout, to continue from the last checkpoint in --output.
The 1,797 images of 8 x 8 pixels come with scikit-learn. They are from "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

import argparse
import itertools
import json
from pathlib import Path

import torch
import torch.distributed as dist
from einops import rearrange
from rich.progress import MofNCompleteColumn, Progress
from torch import nn

from mindspeed_mm import checkpoint
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout, positive_int
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.models.common.patches import patchify, unpatchify
from mindspeed_mm.parallel import GlobalBatchSampler, get_parallel_context
from mindspeed_mm.random import rand_per_sample, randn_like, set_random_seed

PATCH, GRID, TOKENS, PIXELS = (2, 2), (4, 4), 16, 4
WIDTH, HEADS, DEPTH, DROPOUT = 64, 4, 3, 0.05


class Block(nn.Module):
    """Attention and a feed-forward, on norms that the noise level and the digit shift and scale."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.modulation = nn.Linear(WIDTH, 4 * WIDTH)
        self.attention = ParallelAttention(
            WIDTH, None, HEADS, WIDTH, is_qkv_concat=True, dropout=DROPOUT, attention_dropout=0.0
        )
        self.mlp = FeedForward(WIDTH, mult=2, activation_fn="swiglu")
        self.dropout = Dropout(DROPOUT)

    def forward(self, x, condition, partition):
        shift1, scale1, shift2, scale2 = self.modulation(condition).chunk(4, -1)
        x = x + self.attention(self.norm(x) * (1 + scale1) + shift1, partition=partition)
        update = self.mlp(self.norm(x) * (1 + scale2) + shift2, partition=partition)
        return x + self.dropout(update, partition=partition)


class DigitTransformer(nn.Module):
    """Predicts the direction from an image to its noise, for this rank's patches."""

    def __init__(self):
        super().__init__()
        self.parallel = get_parallel_context()
        self.patches = nn.Linear(PIXELS, WIDTH)
        self.positions = nn.Parameter(torch.randn(TOKENS, 1, WIDTH) * 0.5)
        self.digits = nn.Embedding(10, WIDTH)
        self.level = nn.Sequential(nn.Linear(1, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, PIXELS))

    def forward(self, x, level, digit):
        """Map x [s/(cp tp), b, pixels], its noise level [b, 1] and digit [b] to the shape of x."""
        partition = self.parallel.partition(TOKENS)
        x = self.patches(x) + self.parallel.split_sequence(self.positions, 0)
        condition = nn.functional.silu(self.level(8 * level - 4) + self.digits(digit))
        for block in self.blocks:
            x = block(x, condition, partition)
        return self.head(x)


def load_patches(device, dtype):
    """Return all images as [tokens, images, pixels] from -1 to 1, and their digits."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = torch.tensor(data.images / 8 - 1, dtype=dtype, device=device)
    patches = patchify(images[:, None], PATCH).transpose(0, 1)
    return patches, torch.tensor(data.target, device=device)


def flow_loss(parallel, model, images, digits):
    """Mix each image with noise, and score the predicted direction between the two."""
    clean = parallel.split_sequence(images, 0)
    noise = randn_like(clean)
    level = rand_per_sample(len(digits), dtype=clean.dtype)[:, None]
    direction = model(clean.lerp(noise, level), level, digits)
    # Ranks may hold unequal numbers of patches, so a mean on each would weigh them wrongly.
    return parallel.token_mean((direction - (noise - clean)).square())


@torch.no_grad()
def draw_digits(parallel, model, rows=5, steps=20):
    """Follow the predicted directions from noise to [rows * 10, 1, 8, 8]. Replicas draw alike."""
    like = {"device": parallel.device, "dtype": parallel.params_dtype}
    digits = torch.arange(10, device=parallel.device).repeat(rows)
    x = parallel.split_sequence(torch.randn(TOKENS, len(digits), PIXELS).to(**like), 0)
    model.eval()
    for step in range(steps):
        x = x - model(x, torch.full((len(digits), 1), 1 - step / steps, **like), digits) / steps
    return unpatchify(parallel.gather_sequence(x, 0).transpose(0, 1), GRID, PATCH)


def save_pictures(folder, losses, samples):
    from matplotlib.figure import Figure
    from matplotlib.image import imsave

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    figure.add_subplot(xlabel="step", ylabel="loss").plot(range(1, len(losses) + 1), losses)
    figure.savefig(folder / "loss.png")
    sheet = rearrange(
        nn.functional.pad(samples, [1] * 4, value=-1), "(r d) 1 h w -> (r h) (d w)", d=10
    )
    enlarged = sheet.float().cpu().numpy().repeat(8, 0).repeat(8, 1)
    imsave(folder / "samples.png", enlarged, cmap="gray_r", vmin=-1, vmax=1)


def train(parallel, args):
    first_rank = not dist.is_initialized() or dist.get_rank() == 0
    images, digits = load_patches(parallel.device, parallel.params_dtype)
    sampler = GlobalBatchSampler(len(digits), args.batch_size, seed=args.seed)

    set_random_seed(args.seed)
    model = DigitTransformer().to(parallel.device, parallel.params_dtype)
    if args.wrap:
        model = parallel.ddp(model) if args.wrap == "ddp" else parallel.fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters())

    losses, last = [], args.output / "checkpoint"
    if last.exists():
        extra = checkpoint.load(last, model, optimizer)
        losses = extra["losses"]
        sampler.load_state_dict(extra["sampler"])
        if first_rank:
            print(f"Continuing after step {len(losses)}, from {last}")

    batches = itertools.chain.from_iterable(itertools.repeat(sampler))
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, disable=not first_rank) as progress:
        bar = progress.add_task("training", total=args.steps, completed=len(losses))
        for step in range(len(losses) + 1, args.steps + 1):
            batch = next(batches)
            loss = flow_loss(parallel, model, images[:, batch], digits[batch])
            optimizer.zero_grad()
            loss.backward()
            parallel.reduce_gradients(model)
            parallel.clip_grad_norm_(model, 1.0)
            optimizer.param_groups[0]["lr"] = 3e-3 * min(step / 20, (100 / step) ** 0.5, 1)
            optimizer.step()

            losses.append(loss.item())
            progress.update(bar, advance=1, description=f"loss {losses[-1]:.3f}")
            if step % args.save_every == 0 or step == args.steps:
                extra = {"losses": losses, "sampler": sampler.state_dict()}
                checkpoint.save(last, model, optimizer, extra=extra)
                if first_rank and not progress.console.is_terminal:  # a log shows no moving bar
                    print(f"step {step}: loss {losses[-1]:.3f}", flush=True)

    checkpoint.export(args.output / "model.safetensors", model)
    samples = draw_digits(parallel, model)
    if first_rank:
        (args.output / "losses.json").write_text(json.dumps(losses))
        save_pictures(args.output, losses, samples)
        print(f"Wrote loss.png, samples.png, losses.json and model.safetensors to {args.output}")


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--output", type=Path, default="outputs/digits", help="a folder for all results" + default)
    add("--steps", type=positive_int, default=1000, help="in total, over all runs" + default)
    add("--batch-size", type=positive_int, default=64, help="over all replicas" + default)
    add("--save-every", type=positive_int, default=200, metavar="STEPS", help=default)
    add("--wrap", choices=("ddp", "fsdp"), help="default: neither")
    add("--dtype", choices=("float32", "float64"), default="float32", help=default)
    add("--seed", type=int, default=0, help=default)
    add_layout_arguments(parser)
    return parser.parse_args(arguments)


def main(arguments=None):
    args = parse_arguments(arguments)
    with one_line_errors("train_digits"):
        preload = ["sklearn.datasets", "matplotlib.figure"]
        launch_layout(train, args, preload=preload, params_dtype=getattr(torch, args.dtype))


if __name__ == "__main__":
    main()
