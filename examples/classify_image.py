"""Classify a photograph with a pretrained ViT on 8 ranks. transformers checks the result.

    python examples/classify_image.py [photo.jpg] [--tp 2] [--cp 4]

The model has 197 tokens and 12 heads, and 8 ranks divide neither. It runs on the CPU unless
there is an accelerator for every rank.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from mindspeed_mm import backends
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.launcher import launched_world_size
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout
from mindspeed_mm.inference import read_image
from mindspeed_mm.models import from_pretrained
from mindspeed_mm.parallel import Schedule

MODEL = "google/vit-base-patch16-224"
TOLERANCE = 1e-3


def console():
    return Console(quiet=os.environ.get("RANK", "0") != "0", markup=False, highlight=False)


def classify(parallel, args):
    """What each rank runs. Only `from_pretrained` and the call are needed; the rest is display."""
    backends.forbid_fallback()  # the fused kernel, or an error
    model = from_pretrained(MODEL).to(parallel.device)
    pixels = torch.from_numpy(args.pixels).to(parallel.device)

    with Progress(console=console()) as progress, torch.no_grad():
        layers = progress.add_task("Layers", total=len(model.vit.layers))
        for layer in model.vit.layers:
            layer.register_forward_hook(lambda *_: progress.advance(layers))
        logits = model(pixels).logits

    attention = model.vit.layers[0].attn
    kernel = backends.kernel_for(parallel.device, logits.dtype, attention.head_dim)
    rows = [describe_this_rank(parallel, model)]
    if dist.is_initialized():
        mine, rows = rows[0], [None] * dist.get_world_size()
        dist.all_gather_object(rows, mine)
    return logits[0].cpu(), rows, kernel


def describe_this_rank(parallel, model):
    tokens = parallel.split_sequence(torch.arange(model.vit.positions.shape[1]), dim=0)
    # Heads are sharded over TP, and again over CP by the exchange inside attention.
    ulysses = parallel.groups.ulysses
    heads = model.vit.layers[0].attn.head_partition.subdivided(ulysses.size)
    heads = range(*heads.span(parallel.tp_rank * ulysses.size + ulysses.rank))
    weights = sum(parameter.numel() for parameter in model.parameters())
    coordinates = f"{parallel.tp_rank}, {parallel.cp_rank}"
    return (
        coordinates,
        str(parallel.device),
        format_range(tokens),
        format_range(heads),
        f"{weights / 1e6:.1f} M",
    )


def format_range(items):
    return f"{len(items)} ({items[0]} to {items[-1]})" if len(items) else "none"


def run_transformers(image):
    """Return the model's input, and the logits and the labels of transformers in one process."""
    import transformers  # here, since the ranks import this file and have no use for it

    transformers.logging.set_verbosity_error()
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL)
    pixels = processor(image, return_tensors="pt", input_data_format="channels_last").pixel_values
    model = transformers.ViTForImageClassification.from_pretrained(MODEL)
    with torch.no_grad():
        return pixels.numpy(), model(pixels).logits[0], model.config.id2label


def show(logits, labels, rows):
    ranks = Table("rank", "tp, cp", "device", "tokens", "heads", "weights", box=None)
    for rank, row in enumerate(rows):
        ranks.add_row(str(rank), *row)
    top = Table("probability", "label", box=None)
    for probability, index in zip(*logits.softmax(0).topk(5), strict=True):
        top.add_row(f"{probability:11.1%}", labels[int(index)])
    for table in (ranks, top):
        console().print("", table)


def sample_photograph():
    import skimage.data

    return skimage.data.chelsea()  # a cat, photographed by Stefan van der Walt (CC0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", type=Path, help="default: a cat from scikit-image")
    add_layout_arguments(parser, tp=2, cp=4)
    args = parser.parse_args()
    alone = launched_world_size() is None
    say = console().print
    if alone and not (args.device or args.distributed_backend):
        kind = backends.detect_device_type()
        args.device = kind if backends.device_count(kind) >= args.tp * args.cp else "cpu"

    image = read_image(args.image or sample_photograph())
    say(f"Classifying {args.image or 'a sample photograph'} with {MODEL}", soft_wrap=True)
    say("1. With transformers, in one process. The first run downloads 350 MB.")
    args.pixels, expected, labels = run_transformers(image)
    say(f"2. With mindspeed_mm, on TP {args.tp} x CP {args.cp}, with overlap.")
    schedule = Schedule(overlap=True)  # by default, only larger tensors are worth it
    logits, rows, kernel = launch_layout(
        classify, args, preload=["torch._dynamo"], schedule=schedule
    )

    show(logits, labels, rows)
    difference = (logits - expected).abs().max().item()
    say(f"\nAttention kernel: {kernel}")
    say(f"Largest difference from transformers: {difference:.1e} (limit {TOLERANCE:g})")
    return 0 if difference < TOLERANCE else 1


if __name__ == "__main__":
    with one_line_errors("classify_image"):
        sys.exit(main())
