"""`train_wan.py` on a folder of clips with captions."""

import re
import shutil
import sys
from fractions import Fraction

import av
import diffusers
import numpy as np
import pytest
import torch
import transformers
from readers import wan_cache
from readers.clips import read_clips
from readers.video import Limits, decode
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close

from examples import train_wan
from mindspeed_mm.parallel.open_contexts import destroy_all
from mindspeed_mm.testing import run_ranks
from tests.examples.test_train_wan import SCRIPT, run_together, steps_in

CPU = torch.device("cpu")
WORDS = ["<pad>", "<unk>", "NA", "007", "1e3", "red"]
CAPTIONS = "video;caption\r\nwide.mp4;NA\r\nmore\\tall.mkv;007\r\nstill.mp4;1e3\r\n"
MEAN, STD = torch.tensor([0.5, -0.5, 1.0, 0.0]), torch.tensor([0.5, 2.0, 1.0, 1.5])


def write_clip(file, frames, height, width, rate=16, rotation=0, pixel_aspect=1):
    """Frame n has the grey level 8 n, and its top left quarter is white."""
    with av.open(str(file), "w") as container:
        stream = container.add_stream("libx264", rate, {"crf": "0"}, height=height, width=width)
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            picture = np.full((height, width, 3), 8 * number, np.uint8)
            picture[: height // 2, : width // 2] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return file


@pytest.fixture
def clips(tmp_path):
    (folder := tmp_path / "my clips" / "more").mkdir(parents=True)
    write_clip(folder.parent / "wide.mp4", 7, 36, 70)
    write_clip(folder / "tall.mkv", 10, 50, 32)
    write_clip(folder.parent / "still.mp4", 1, 34, 34)
    (folder.parent / "captions.csv").write_bytes(CAPTIONS.encode("utf-8-sig"))
    return folder.parent


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    text = transformers.UMT5Config(
        vocab_size=6, d_model=12, d_kv=4, d_ff=8, num_layers=1, num_heads=1
    )
    statistics = {"latents_mean": MEAN.tolist(), "latents_std": STD.tolist()}
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 12, "freq_dim": 8, "ffn_dim": 20}
    diffusers.WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(
            3, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **statistics
        ),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=4, attention_head_dim=12, num_layers=2, **sizes
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    ).save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


@pytest.fixture
def run_here(monkeypatch):
    """Run the script in this process, and leave no context behind."""

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["train_wan", *flags])
        try:
            train_wan.main()
        finally:
            destroy_all()

    return run


def encoded(clips, pipeline, **limits):
    cache = clips.parent / "cache"
    return wan_cache.encode_clips(read_clips(clips), str(pipeline), Limits(**limits), cache, CPU)


@pytest.mark.parametrize(
    ("limits", "numbers", "size"),
    [
        ({}, range(21), (32, 64)),
        ({"max_frames": 8}, range(5), (32, 64)),
        ({"fps": 15}, range(0, 18, 2), (32, 64)),
        ({"fps": 60, "max_pixels": 18 * 35}, range(21), (16, 32)),
    ],
)
def test_a_clip_is_cut_to_fit(tmp_path, limits, numbers, size):
    file = write_clip(tmp_path / "clip.mkv", 23, 36, 70, rate=30)
    video = decode(file, Limits(**limits), 4, 16, 16)
    assert video.shape == (3, len(numbers), *size)
    assert ((video[0, :, -1, -1] + 1) * 127.5 / 8).round().tolist() == list(numbers)
    assert (video[0, 0] > 0).float().mean() == pytest.approx(0.25, abs=0.02)  # cropped evenly


def test_a_clip_is_shown_as_a_player_shows_it(tmp_path):
    file = write_clip(tmp_path / "phone.mp4", 1, 16, 24, rotation=-90, pixel_aspect=2)
    picture = decode(file, Limits(), 4, 16, 16)[0, 0]
    assert picture.shape == (48, 16)
    assert (picture[::47, ::15] > 0).tolist() == [[False, True], [False, False]]  # clockwise


def test_the_cache_holds_what_the_pipeline_would_use(clips, pipeline):
    stock = diffusers.WanPipeline.from_pretrained(pipeline)
    stock.text_encoder.bfloat16()
    shapes = []
    for clip, (latents, prompt) in zip(read_clips(clips), encoded(clips, pipeline), strict=True):
        latents = load_file(latents)["latents"]
        expected = stock.vae.encode(decode(clip.file, Limits(), 4, 16, 16)[None]).latent_dist.mean
        assert_close(latents.movedim(0, -1) * STD + MEAN, expected[0].movedim(0, -1))
        expected = stock.encode_prompt(clip.caption, max_sequence_length=512)[0]
        assert_close(load_file(prompt)["prompt"], expected[0])
        shapes.append(latents.shape[1:])
    assert shapes == [(2, 4, 8), (3, 6, 4), (1, 4, 4)]


@pytest.mark.slow
def test_only_what_has_changed_is_encoded_again(clips, pipeline, capsys):
    def counts(**limits):
        encoded(clips, pipeline, **limits)
        return list(map(int, re.findall(r"(\d+) to encode", capsys.readouterr().out)))

    assert counts() == [3, 3]
    assert counts() == [0, 0]
    write_clip(clips / "still.mp4", 1, 32, 16)
    (clips / "captions.csv").write_text(CAPTIONS.replace("007", "red"), newline="")
    assert counts() == [1, 1]
    assert counts(max_frames=1) == [3, 0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.mp4;red", "there is no file .*gone.mp4"),
        ("wide.mp4;", "'caption' or .* is missing"),
        ("tiny.mp4;red", "the clip comes to 40x8 pixels"),
        ("still.mp4;" + "red " * 513, "the caption has 513 tokens"),
    ],
    ids=["no file", "no caption", "too small", "too long"],
)
def test_a_bad_row_is_named(clips, pipeline, row, message):
    write_clip(clips / "tiny.mp4", 1, 8, 40)
    (clips / "captions.csv").write_text(f"video;caption\n\n{row}")
    with pytest.raises(ValueError, match=f"Line 3 of .*captions.csv: {message}"):
        encoded(clips, pipeline)


@pytest.mark.slow
def test_a_damaged_clip_stops_every_rank(clips, pipeline):
    (clips / "more" / "tall.mkv").write_bytes(b"no video")

    def encode(parallel):
        with pytest.raises(ValueError, match=r"Line 3 of .*tall.mkv cannot be decoded"):
            encoded(clips, pipeline)

    run_ranks(encode, cp=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-rank 4", "--lora-rank needs --pretrained"),
        ("--pretrained a --lora-alpha 4", "--lora-alpha needs --lora-rank"),
        ("--fps 16", "--fps needs a file of captions"),
        ("--data .", "Name a pipeline with --pretrained"),
        ("--data more", "needs one CSV or JSON Lines file of captions, but it has none"),
        ("--data . --tp 1 --cp 1 --pretrained {}/transformer", "must be a whole pipeline"),
    ],
)
def test_flags_that_do_not_fit_are_refused(clips, pipeline, flags, message, run_here, capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.chdir(clips)
        run_here("--output=out", *flags.format(pipeline).split())
    assert message in capsys.readouterr().err


def test_a_lora_resumes_only_with_its_alpha(pipeline, tmp_path, run_here, capsys):
    def train(*flags):
        folders = [f"--pretrained={pipeline}", f"--output={tmp_path}"]
        run_here(*folders, "--lora-rank=2", "--tp=1", "--cp=1", *flags)
        return [step for step, *_ in steps_in(capsys.readouterr().out)]

    assert train("--steps=1", "--lora-alpha=6") == [1]
    with pytest.raises(SystemExit, match="1"):
        train("--steps=2")
    assert "was trained with --lora-alpha 6, not 2" in capsys.readouterr().err
    assert train("--steps=2", "--lora-alpha=6") == [2]


@torch.no_grad()
def loss_in_diffusers(transformer, cache):
    """The mean over the clips, with the same noise and times in each call."""
    generator, losses = torch.Generator().manual_seed(0), []
    time = torch.linspace(0.1, 0.9, 8)
    for latents, prompt in cache:
        latents = load_file(latents)["latents"]
        prompt = load_file(prompt)["prompt"].float().expand(8, -1, -1)
        noise = torch.randn(8, *latents.shape, generator=generator)
        noisy = torch.lerp(latents, noise, time.view(-1, 1, 1, 1, 1))
        losses.append(
            (transformer(noisy, 1000 * time, prompt)[0] - (noise - latents)).square().mean()
        )
    return torch.stack(losses).mean().item()


@pytest.mark.slow
def test_one_command_trains_a_lora_that_diffusers_loads(clips, pipeline, tmp_path):
    command = [SCRIPT, "--pretrained", pipeline, "--data", clips, "--cache", tmp_path / "cache"]
    command += ["--lora-rank=4", "--lora-alpha=8", "--learning-rate=1e-2", "--steps=24"]
    output = run_together([*command, "--output", tmp_path / "straight"])
    print(output)
    assert "warn" not in output.lower()
    steps = steps_in(output)
    assert {size for _, size, _ in steps} == {"2x4x8", "3x6x4", "1x4x4"}

    stock, cache = diffusers.WanPipeline.from_pretrained(pipeline), encoded(clips, pipeline)
    before = loss_in_diffusers(stock.transformer, cache)
    stock.load_lora_weights(tmp_path / "straight" / "lora")
    after = loss_in_diffusers(stock.transformer, cache)
    print(before, after)
    assert after < 0.8 * before
    assert stock.transformer.blocks[1].attn2.to_k.scaling == {"default_0": 2}

    saved = shutil.copytree(tmp_path / "straight/step-00000020", tmp_path / "resumed/step-00000020")
    keys = " ".join(key for file in saved.glob("*.safetensors") for key in load_file(file))
    assert "adapter" in keys and "patch_embedding" not in keys
    output = run_together([*command, "--output", tmp_path / "resumed"])
    assert output.count(" 0 to encode") == 2
    assert steps_in(output) == steps[20:]

    shutil.copytree(saved, tmp_path / "alone" / saved.name)
    output = run_together([*command, "--output", tmp_path / "alone", "--tp=1", "--cp=1"])
    losses = [loss for *_, loss in steps[20:]]
    assert [loss for *_, loss in steps_in(output)] == pytest.approx(losses, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--cp=1 --dp=2", "--cp=1 --no-fsdp --lora-rank=4"])
def test_other_layouts_learn_from_clips(clips, pipeline, tmp_path, flags):
    command = [SCRIPT, "--pretrained", pipeline, "--data", clips / "captions.csv", "--tp=1"]
    run_together(
        [*command, "--output", tmp_path, "--learning-rate=1e-2", "--steps=20", *flags.split()]
    )
    stock, cache = diffusers.WanPipeline.from_pretrained(pipeline), encoded(clips, pipeline)
    before, model = loss_in_diffusers(stock.transformer, cache), stock.transformer
    if "lora" in flags:
        stock.load_lora_weights(tmp_path / "lora")
    else:
        model = type(model).from_pretrained(tmp_path / "transformer")
    print(before, after := loss_in_diffusers(model, cache))
    assert after < 0.8 * before
