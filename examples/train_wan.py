"""Train Wan by flow matching. The run uses TP x CP, FSDP2, bfloat16 and recomputation.

On one host, with four ranks:

    python examples/train_wan.py --output runs/wan

A LoRA, on a folder of clips with a CSV or JSON Lines file that has a "video" and a "caption":

    python examples/train_wan.py --pretrained Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data clips \\
        --fps 16 --lora-rank 16 --learning-rate 1e-4 --steps 1000 --output runs/lora

On each of two nodes, which must both see the output folder:

    torchrun --nnodes 2 --node-rank 0 --nproc-per-node 8 --master-addr HOST \\
        examples/train_wan.py --config examples/configs/wan_14b.json --tp 2 --cp 4 \\
        --data latents --learning-rate 1e-5 --output runs/wan

The same command resumes from the newest checkpoint, in this layout or another. At the end,
diffusers' WanTransformer3DModel loads OUTPUT/transformer, or a pipeline's `load_lora_weights`
loads OUTPUT/lora. `mindspeed-mm plan` suggests the flags.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from readers.clips import read_clips
from readers.ranks import map_on_ranks, report
from readers.rows import add_encoding_argument
from readers.video import Limits
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from mindspeed_mm import checkpoint, random
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout, positive_int
from mindspeed_mm.cli.training import add_training_arguments, layout_of
from mindspeed_mm.models.common.lora import add_lora, save_adapter
from mindspeed_mm.models.wan import WanTransformer3DModel

MADE_UP_SIZES = [(3, 6, 10), (1, 14, 10), (5, 6, 6), (2, 10, 14)]  # frames, height, width
LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]


def made_up_clips(config):
    """Return a function from an index to a clip of waves, whose colour its prompt gives away."""
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randn(3, 7, config.text_dim, generator=generator)
    colours = torch.randn(3, config.in_channels, 1, 1, 1, generator=generator)

    def clip(index):
        size = MADE_UP_SIZES[index % len(MADE_UP_SIZES)]
        frame, row, column = torch.meshgrid(*map(torch.arange, size), indexing="ij")
        waves = torch.sin(0.3 * (frame + row + column) + index)
        return colours[index % 3] + 0.3 * waves, prompts[index % 3]

    return clip


def stored_clips(files):
    """Return a function from an index to a clip, in a new order in each epoch.

    Args:
        files: for each clip, the file of its latents and that of its prompt, which may be one.
    """

    def clip(index):
        epoch, position = divmod(index, len(files))
        order = torch.randperm(len(files), generator=torch.Generator().manual_seed(epoch))
        latents, prompt = files[order[position]]
        return load_file(latents)["latents"], load_file(prompt)["prompt"]

    return clip


def check_latents(file):
    try:
        with safe_open(file, "pt") as tensors:
            names = sorted(tensors.keys())
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}. Write it again.") from None
    if not {"latents", "prompt"} <= set(names):
        raise ValueError(f"{file} holds {names}, but needs 'latents' and 'prompt'.")


def encoded_files(parallel, args):
    """Return what `stored_clips` takes."""
    if args.latents:
        map_on_ranks(check_latents, args.latents)
        return [(file, file) for file in args.latents]
    from readers.wan_cache import encode_clips  # which needs diffusers

    given = {name: getattr(args, name) for name in ("max_frames", "max_pixels", "fps")}
    limits = Limits(**{name: value for name, value in given.items() if value})
    cache = args.cache or args.output / "cache"
    return encode_clips(args.clips, args.pretrained, limits, cache, parallel.device)


def build_model(parallel, args):
    """Return a model that is sharded before its weights exist. Those that train are float32."""
    if args.pretrained:
        dtype = torch.bfloat16 if args.lora_rank else torch.float32
        model = WanTransformer3DModel.from_pretrained(args.pretrained, dtype, device="meta")
    else:
        model = WanTransformer3DModel.from_config(args.config, device="meta")
    if args.lora_rank:
        targets = args.lora_targets or LORA_TARGETS
        add_lora(model, args.lora_rank, alpha=args.lora_alpha, targets=targets, dtype=torch.float32)
    layout_of(args).apply_to(model)
    if args.fsdp and dist.is_initialized():
        # Casting the inputs would round the timesteps and the rotary tables too.
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        parallel.fully_shard(model, mp_policy=policy)
    return parallel.materialize(model).train()


def adapters_of(model):
    """Return the adapters as one module, so that a checkpoint need not hold the frozen weights."""
    named = model.named_modules()
    return nn.ModuleDict({k.replace(".", "/"): m for k, m in named if k.endswith(".adapter")})


def flow_matching_loss(model, latents, prompt):
    """Ask the model for the way from a clip to noise, at a random point on that way."""
    noise = random.randn_like(latents, sequence_dim=2, whole=True)
    time = random.rand_per_sample(len(latents))
    noisy = torch.lerp(latents, noise, time.view(-1, 1, 1, 1, 1))
    with torch.autocast(latents.device.type, torch.bfloat16):
        flow = model(noisy.bfloat16(), 1000 * time, prompt.bfloat16()).sample
    return F.mse_loss(flow.float(), noise - latents)


def resume(output, trained, optimizer, alpha):
    """Load the newest checkpoint, if there is one, and return how many steps are done."""
    if not (saved := sorted(output.glob("step-" + "[0-9]" * 8))):
        return 0
    extra = checkpoint.load(saved[-1], trained, optimizer)
    if extra.get("lora_alpha") != alpha:
        raise ValueError(
            f"{saved[-1]} was trained with --lora-alpha {extra.get('lora_alpha')}, not {alpha}. "
            "Pass that value, or another --output."
        )
    report(f"resumed from {saved[-1]}")
    return extra["step"]


def train(parallel, args):
    files = encoded_files(parallel, args) if args.data else None
    random.set_random_seed(args.seed)
    model = build_model(parallel, args)
    trained = adapters_of(model) if args.lora_rank else model
    optimizer = torch.optim.AdamW(trained.parameters(), lr=args.learning_rate)
    clip = stored_clips(files) if files else made_up_clips(model.config)

    alpha = args.lora_alpha or args.lora_rank
    done = resume(args.output, trained, optimizer, alpha)

    for step in range(done + 1, args.steps + 1):
        for turn in range((step - 1) * args.accumulate, step * args.accumulate):
            # Each replica has one clip. All its ranks pass the full clip, which the model shards.
            index = turn * parallel.dp_size + parallel.dp_rank
            latents, prompt = (x[None].to(parallel.device, torch.float32) for x in clip(index))
            loss = flow_matching_loss(model, latents, prompt)
            (loss / args.accumulate).backward()
        parallel.reduce_gradients(model)
        norm = parallel.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        size = "x".join(map(str, latents.shape[2:]))
        report(f"step {step}  clip {size}  loss {loss.item():.5f}  gradient norm {norm:.4f}")
        if step % args.save_every == 0 or step == args.steps:
            path = args.output / f"step-{step:08d}"
            checkpoint.save(path, trained, optimizer, extra={"step": step, "lora_alpha": alpha})

    if args.lora_rank:
        save_adapter(model, export := args.output / "lora")
    else:
        model.save_pretrained(export := args.output / "transformer")
    report(f"exported to {export}")


def add_clip_arguments(parser):
    group = parser.add_argument_group("clips with captions")
    add, number = group.add_argument, {"type": positive_int, "metavar": "N"}
    add("--max-frames", **number, help=f"from a clip's start (default: {Limits.max_frames})")
    add("--max-pixels", **number, help="larger frames are shrunk (default: 480 x 832 = 399360)")
    add("--fps", **number, help="faster clips lose frames (default: all frames are kept)")
    add("--cache", type=Path, help="the folder for the encoded clips (default: OUTPUT/cache)")
    add_encoding_argument(group)


def add_lora_arguments(parser):
    add = parser.add_argument_group("LoRA").add_argument
    add("--lora-rank", type=positive_int, metavar="N", help="train a LoRA instead of all weights")
    add("--lora-alpha", type=positive_int, metavar="N", help="default: the rank")
    add("--lora-targets", nargs="+", metavar="NAME", help=f"default: {' '.join(LORA_TARGETS)}")


def refuse_without(args, needed, *names):
    """Refuse flags that would have no effect."""
    for name in names:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs {needed}. Add that, or omit it.")


def find_data(args):
    """Return the files of latents and the clips with captions. At most one list has any."""
    latents = sorted(args.data.glob("*.safetensors")) if args.data else []
    if latents or not args.data:
        flags = "max_frames", "max_pixels", "fps", "cache", "encoding"
        refuse_without(args, "a file of captions as --data", *flags)
        return latents, []
    clips = read_clips(args.data, args.encoding)
    if not args.pretrained:
        raise ValueError("Clips need a VAE and a text encoder. Name a pipeline with --pretrained.")
    return [], clips


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    start = parser.add_mutually_exclusive_group()
    small = Path(__file__).parent / "configs" / "wan_small.json"
    start.add_argument("--config", default=small, help="the config of a model to train afresh")
    start.add_argument("--pretrained", help="the folder or hub name of a model to fine-tune")
    parser.add_argument(
        "--data",
        type=Path,
        help="a CSV or JSON Lines file with each clip's 'video' and 'caption', or its folder; or a "
        "folder with a .safetensors file for each clip: 'latents' [channels, frames, height, "
        "width] and 'prompt' [tokens, text_dim] (default: made-up clips)",
    )
    parser.add_argument("--output", type=Path, required=True, help="for checkpoints and the export")
    parser.add_argument("--steps", type=positive_int, default=40)
    parser.add_argument("--save-every", type=positive_int, default=20, metavar="STEPS")
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    add_clip_arguments(parser)
    add_lora_arguments(parser)
    add_layout_arguments(parser, tp=2, cp=2)
    add_training_arguments(parser, fsdp=True, recompute="full")
    args = parser.parse_args()
    with one_line_errors("train_wan"):
        if not args.pretrained:
            refuse_without(args, "--pretrained", "lora_rank")
        if not args.lora_rank:
            refuse_without(args, "--lora-rank", "lora_alpha", "lora_targets")
        args.latents, args.clips = find_data(args)
        preload = ["diffusers.pipelines.wan.pipeline_wan"] if args.clips else []
        launch_layout(train, args, preload=preload, schedule=layout_of(args).schedule)


if __name__ == "__main__":
    main()
