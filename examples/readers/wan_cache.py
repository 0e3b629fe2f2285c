"""Encode each captioned clip once, with the encoders of a Wan pipeline.

The clips are distributed over the ranks. Each rank holds one encoder at a time, and none by the
time training starts.
"""

import gc
import hashlib
import uuid
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, WanPipeline
from safetensors.torch import save_file
from transformers import AutoTokenizer, UMT5EncoderModel

from mindspeed_mm.models.wan import WanTransformer3DModel

from .ranks import map_on_ranks, report
from .rows import naming
from .video import decode

PROMPT_TOKENS = 512  # to which the pipeline pads a prompt when it generates


def encode_clips(clips, pipeline, limits, folder, device):
    """Return the files of each clip's latents and prompt, and write those that `folder` lacks."""
    patch_size = _patch_size(pipeline)
    source = str(Path(pipeline).resolve()) if Path(pipeline).is_dir() else pipeline
    videos = [_file(folder, source, limits, *_version(clip.file)) for clip in clips]
    prompts = [_file(folder, source, clip.caption) for clip in clips]
    folder.mkdir(parents=True, exist_ok=True)
    _fill("latents", videos, clips, lambda: _video_encoder(pipeline, limits, patch_size, device))
    _fill("prompt", prompts, clips, lambda: _caption_encoder(pipeline, device))
    return list(zip(videos, prompts, strict=True))


def _patch_size(pipeline):
    config = WanTransformer3DModel.from_config(pipeline, device="meta").config
    with naming(f"--pretrained {pipeline} must be a whole pipeline, with a VAE, to encode clips"):
        WanPipeline.load_config(pipeline)
        channels = AutoencoderKLWan.load_config(pipeline, subfolder="vae")["z_dim"]
    if config.in_channels != channels:
        raise ValueError(
            f"The transformer of {pipeline} takes {config.in_channels} channels, and its VAE gives "
            f"{channels}. Use a text-to-video pipeline."
        )
    return config.patch_size


def _version(file):
    return str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns


def _file(folder, *inputs):
    """Name a file after all that decides its content, so that no stale one is found."""
    return folder / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.safetensors"


@torch.no_grad()
def _fill(name, files, clips, load_encoder):
    clip_of = {}
    for file, clip in zip(files, clips, strict=True):
        clip_of.setdefault(file, clip)
    exists = map_on_ranks(Path.exists, list(clip_of))
    missing = [file for file, found in zip(clip_of, exists, strict=True) if not found]
    report(f"{name}: {len(clip_of) - len(missing)} in the cache, {len(missing)} to encode")
    if not missing:
        return
    encode = load_encoder()

    def write(file):
        with naming(clip_of[file].place):
            tensor = encode(clip_of[file])
        unfinished = file.with_suffix(f".{uuid.uuid4().hex}.unfinished")
        save_file({name: tensor.cpu().contiguous()}, unfinished)
        unfinished.replace(file)
        print(f"{clip_of[file].place}: {name} {list(tensor.shape)}", flush=True)

    map_on_ranks(write, missing)
    encode = None
    gc.collect()  # the encoder's memory is the transformer's from here on


def _video_encoder(pipeline, limits, patch_size, device):
    vae = AutoencoderKLWan.from_pretrained(pipeline, subfolder="vae").to(device)
    mean, std = (
        torch.tensor(values, device=device).view(-1, 1, 1, 1)
        for values in (vae.config.latents_mean, vae.config.latents_std)
    )
    sides = [vae.config.scale_factor_spatial * side for side in patch_size[1:]]

    def encode(clip):
        video = decode(clip.file, limits, vae.config.scale_factor_temporal, *sides)
        latents = vae.encode(video[None].to(device)).latent_dist.mode()[0]
        if (frames := latents.shape[1]) < patch_size[0]:
            raise ValueError(f"it has {frames} latent frame(s), and a patch takes {patch_size[0]}.")
        return (latents[:, : frames - frames % patch_size[0]] - mean) / std

    return encode


def _caption_encoder(pipeline, device):
    tokenizer = AutoTokenizer.from_pretrained(pipeline, subfolder="tokenizer")
    text_encoder = UMT5EncoderModel.from_pretrained(
        pipeline, subfolder="text_encoder", dtype=torch.bfloat16, device_map=device
    )
    text_only = WanPipeline(tokenizer, text_encoder, vae=None, scheduler=None)
    options = {"do_classifier_free_guidance": False, "max_sequence_length": PROMPT_TOKENS}

    def encode(clip):
        if (count := len(tokenizer(clip.caption).input_ids)) > PROMPT_TOKENS:
            raise ValueError(
                f"the caption has {count} tokens, and Wan reads {PROMPT_TOKENS}. Shorten it."
            )
        return text_only.encode_prompt(clip.caption, device=device, **options)[0][0]

    return encode
