"""Train Wan by flow matching, with TP x CP, FSDP2, bfloat16 and recomputation.

On one host, with four ranks:

    python examples/train_wan.py --output runs/wan

On each of two nodes, which must both see the output folder:

    torchrun --nnodes 2 --node-rank 0 --nproc-per-node 8 --master-addr HOST \\
        examples/train_wan.py --config examples/configs/wan_14b.json --tp 2 --cp 4 \\
        --data clips --learning-rate 1e-5 --output runs/wan

The same command resumes from the newest checkpoint, in this layout or another. At the end,
diffusers' WanTransformer3DModel loads OUTPUT/transformer. `mindspeed-mm plan` suggests the flags.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.distributed.fsdp import MixedPrecisionPolicy

from mindspeed_mm import checkpoint, random
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout, positive_int
from mindspeed_mm.cli.training import add_training_arguments, layout_of
from mindspeed_mm.models.wan import WanTransformer3DModel

MADE_UP_SIZES = [(3, 6, 10), (1, 14, 10), (5, 6, 6), (2, 10, 14)]  # frames, height, width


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


def stored_clips(folder):
    """Return a function from an index to a clip of `folder`, in a new order in each epoch."""
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise ValueError(f"{folder} has no .safetensors file. See --help for what --data takes.")

    def clip(index):
        epoch, position = divmod(index, len(files))
        order = torch.randperm(len(files), generator=torch.Generator().manual_seed(epoch))
        tensors = load_file(file := files[order[position]])
        if not {"latents", "prompt"} <= tensors.keys():
            raise ValueError(f"{file} holds {sorted(tensors)}, but needs 'latents' and 'prompt'.")
        return tensors["latents"], tensors["prompt"]

    return clip


def build_model(parallel, args):
    """Return float32 weights that are sharded before they exist, and used in bfloat16."""
    if args.pretrained:
        model = WanTransformer3DModel.from_pretrained(args.pretrained, torch.float32, device="cpu")
    else:
        model = WanTransformer3DModel.from_config(args.config, device="meta")
    layout_of(args).apply_to(model)
    if args.fsdp and dist.is_initialized():
        # Casting the inputs would round the timesteps and the rotary tables too.
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        parallel.fully_shard(model, mp_policy=policy)
    if not args.pretrained:
        parallel.materialize(model)
    return model.to(parallel.device).train()


def flow_matching_loss(model, latents, prompt):
    """Ask the model for the way from a clip to noise, at a random point on that way."""
    noise = random.randn_like(latents, sequence_dim=2, whole=True)
    time = random.rand_per_sample(len(latents))
    noisy = torch.lerp(latents, noise, time.view(-1, 1, 1, 1, 1))
    with torch.autocast(latents.device.type, torch.bfloat16):
        flow = model(noisy.bfloat16(), 1000 * time, prompt.bfloat16()).sample
    return F.mse_loss(flow.float(), noise - latents)


def train(parallel, args):
    def report(text):
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(text, flush=True)

    random.set_random_seed(args.seed)
    model = build_model(parallel, args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    clip = stored_clips(args.data) if args.data else made_up_clips(model.config)

    done = 0
    if saved := sorted(args.output.glob("step-" + "[0-9]" * 8)):
        done = checkpoint.load(saved[-1], model, optimizer)["step"]
        report(f"resumed from {saved[-1]}")

    for step in range(done + 1, args.steps + 1):
        for turn in range((step - 1) * args.accumulate, step * args.accumulate):
            # A clip a replica. All ranks of the replica pass it whole, and the model splits it.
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
            checkpoint.save(path, model, optimizer, extra={"step": step})

    model.save_pretrained(args.output / "transformer")
    report(f"exported to {args.output / 'transformer'}")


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
        help="a folder with a .safetensors file for each clip: 'latents' [channels, frames, "
        "height, width] and 'prompt' [tokens, text_dim] (default: made-up clips)",
    )
    parser.add_argument("--output", type=Path, required=True, help="for checkpoints and the export")
    parser.add_argument("--steps", type=positive_int, default=40)
    parser.add_argument("--save-every", type=positive_int, default=20, metavar="STEPS")
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    add_layout_arguments(parser, tp=2, cp=2)
    add_training_arguments(parser, fsdp=True, recompute="full")
    args = parser.parse_args()
    with one_line_errors("train_wan"):
        launch_layout(train, args, schedule=layout_of(args).schedule)


if __name__ == "__main__":
    main()
