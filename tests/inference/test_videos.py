"""Videos in the prompt, against transformers on the same processor."""

import base64
import io
import json

import av
import numpy as np
import pytest
from PIL import Image

from mindspeed_mm.cli import main
from mindspeed_mm.inference import InferenceConfig, InferenceEngine, Video
from mindspeed_mm.inference.decoder import EngineDecoder, Request
from mindspeed_mm.inference.videos import read_video
from mindspeed_mm.models import from_transformers
from mindspeed_mm.parallel import get_parallel_context
from mindspeed_mm.testing import run_ranks
from tests.inference import vision
from tests.inference.helpers import reference_on, tokens_of
from tests.inference.test_experts import EXPERTS
from tests.inference.test_images import encoded, noise

TEXT = "what is on the mat"


def frames(seed, count=4, height=8, width=12):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), dtype=np.uint8)


def filmed(pictures, rate=2, container="mov", codec="png", pixels="rgb24", rotation=0):
    """Return the bytes of a video file, which is lossless by default."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate)
        stream.height, stream.width, stream.pix_fmt = *pictures.shape[1:3], pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for picture in pictures:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def video(pictures, fps=2):
    return {"type": "video", "video": pictures, "fps": fps}


def image(seed):
    return {"type": "image", "image": noise(seed, 8, 8)}


def asks(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": TEXT}]}]


def answer_to(model, processor, *parts):
    """Return transformers' tokens."""
    videos = [part for part in parts if part["type"] == "video"]
    metadata = [
        {"fps": part["fps"], "total_num_frames": count, "frames_indices": list(range(count))}
        for part in videos
        for count in [len(part["video"])]
    ]
    inputs = processor(
        text=[processor.apply_chat_template(asks(*parts))],
        images=[part["image"] for part in parts if part["type"] == "image"] or None,
        videos=[part["video"] for part in videos] or None,
        **({"video_metadata": metadata, "do_sample_frames": False} if videos else {}),
        return_tensors="pt",
    )
    return reference_on(model, inputs).new_tokens


# The second differs from the first in its last frame alone, and the third in its rate.
CLIP = frames(0)
PARTS = [
    [video(CLIP)],
    [video(np.concatenate([CLIP[:3], frames(1, 1)]))],
    [video(CLIP, 0.7)],
    [video(frames(2, 3, 4, 8), 1), image(0), video(frames(3, 2, 8, 4), 5), image(1)],
    [image(0)],
]
FAMILIES = {"qwen": vision.qwen, "qwen3": vision.qwen3, "moe": lambda: vision.qwen3(**EXPERTS)}
SHORT = InferenceConfig(max_output_len=12, block_size=4)
_SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("qwen", "moe")]


@pytest.fixture(scope="module", params=["qwen3", *_SLOW])
def case(request):
    model, processor = FAMILIES[request.param]()
    expected = [answer_to(model, processor, *parts) for parts in PARTS]
    assert expected[1] != expected[0] != expected[2]
    return model, processor, expected


def _answer_all(engine):
    engine.add_request(prompts=[asks(*parts) for parts in PARTS])
    return tokens_of(engine.complete())


def test_chunks_and_preemption_give_transformers_tokens(case):
    model, processor, expected = case
    sizes = [len(InferenceEngine(*case[:2]).prepare(asks(*PARTS[i])).token_ids) for i in (0, 3)]
    blocks = max(2 * sizes[0] + 10, sizes[1] + 16) // 4  # two prompts fit, but not their answers
    config = InferenceConfig(max_output_len=12, block_size=4, num_blocks=blocks, max_batch_tokens=7)
    engine = InferenceEngine(model, processor, config)
    assert _answer_all(engine) == expected
    assert engine.request_handler.preemptions > 0


def test_a_shared_prefix_never_confuses_two_videos(case):
    model, processor, expected = case
    engine, results = InferenceEngine(model, processor, SHORT), []
    for index in (0, 1, 2, 0):
        engine.add_request(prompts=asks(*PARTS[index]))
        results += engine.complete()
    first, other, slower, again = results
    assert tokens_of(results) == [expected[index] for index in (0, 1, 2, 0)]
    assert first.prompt_token_ids == other.prompt_token_ids
    assert max(other.cached_tokens, slower.cached_tokens) <= first.prompt_token_ids.index(3)
    assert again.cached_tokens >= len(first.prompt_token_ids) - 4


def _on_ranks(parallel, model, processor):
    config = InferenceConfig(max_output_len=12, max_batch_tokens=19)
    return _answer_all(InferenceEngine(model, processor, config))


@pytest.mark.slow
def test_on_two_ranks(case):
    model, processor, expected = case
    ep = 2 if "moe" in model.config.model_type else 1
    assert run_ranks(_on_ranks, model, processor, tp=2, ep=ep) == [expected] * 2


def test_every_form_of_a_video_makes_the_same_request(case, tmp_path):
    model, processor, expected = case
    engine = InferenceEngine(model, processor, SHORT)
    (path := tmp_path / "clip.mov").write_bytes(file := filmed(CLIP.repeat(3, 0), rate=6))
    pictures = [Image.fromarray(frame) for frame in CLIP]
    forms = [CLIP, pictures, [pictures], Video([*map(encoded, pictures)]), path, str(path), file]
    engine.add_request(prompts=[TEXT] * len(forms), videos=forms, chat=True)
    engine.add_request(prompts=processor.apply_chat_template(asks(video(CLIP))), videos=CLIP)
    url = f"data:video/quicktime;base64,{base64.b64encode(file).decode()}"
    engine.add_request(prompts=asks({"type": "video_url", "video_url": {"url": url}}))
    engine.add_request(prompts=asks({"type": "video", "fps": 0.7}), videos=CLIP)
    assert tokens_of(engine.complete()) == [expected[0]] * (len(forms) + 2) + [expected[2]]


@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")]
)
def test_a_file_is_sampled_by_its_times(container, codec):
    ramp = np.arange(0, 252, 14, np.uint8).reshape(-1, 1, 1, 1) + np.zeros((32, 48, 3), np.uint8)
    clip = read_video(Video(filmed(ramp, 30, container, codec, "yuv420p"), fps=10))
    assert clip.ticks == list(range(6)) and clip.fps == 10
    np.testing.assert_allclose(clip.frames.mean((1, 2, 3)), range(0, 252, 42), atol=6)


def test_a_slow_file_keeps_its_rate_and_is_turned_upright():
    clip = read_video(filmed(CLIP, rate=1, rotation=90))
    assert (clip.fps, clip.ticks) == (1, [0, 1, 2, 3])
    np.testing.assert_array_equal(clip.frames, np.rot90(CLIP, axes=(1, 2)))


def test_bad_videos_are_refused(tmp_path):
    engine = InferenceEngine(*vision.qwen())
    for given, message in [
        (b"no video", "video 0 cannot be read"),
        (tmp_path / "missing.mp4", "missing.mp4' cannot be read"),
        (Video([]), "has no frames"),
        (3, "it is a int"),
        ([noise(0, 4, 4), noise(0, 8, 4)], "sizes 4x4, 4x8"),
        (CLIP / 255, "uint8"),
        (filmed(frames(0, 769, 4, 4)), "769 of its frames.*Lower fps"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.prepare(TEXT, videos=given, chat=True)
    for prompt, videos, message in [
        ("what is <|video_pad|>", None, "1 video tokens and 0 videos"),
        (TEXT, CLIP, r"1 videos, but its prompt has <\|video_pad\|> 0 times"),
        (asks({"type": "video"}), None, r"1 video part\(s\) without a video"),
        (asks(video(CLIP, 0)), None, "fps=0 must be a number"),
        (asks(video(CLIP, "2")), None, "fps='2' must be a number"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.prepare(prompt, videos=videos)
    request = Request(np.array([[TEXT]]), max_tokens=np.array([[1]]))
    request.video_input = np.array([[Video(tmp_path / "clip.mov")]], object)
    with pytest.raises(Exception, match="not their names"):
        EngineDecoder(engine, chat=True).prepare(request)


def test_a_model_for_images_alone_refuses_videos():
    theirs, processor = vision.qwen()
    model = from_transformers(theirs).eval()
    inherited = model.prompt_positions
    model.prompt_positions = lambda ids, pixel_values, image_grid_thw: inherited(
        ids, pixel_values, image_grid_thw
    )
    own = InferenceEngine(model, processor, SHORT)
    own.add_request(prompts=asks(image(0)))
    assert tokens_of(own.complete()) == [answer_to(theirs, processor, image(0))]
    for engine in (own, InferenceEngine(*vision.smolvlm())):
        with pytest.raises(ValueError, match=r"generates from no videos.*frames as images"):
            engine.prepare(asks(video(CLIP)))
    with pytest.raises(ValueError, match="processor with its video part"):
        InferenceEngine(theirs, processor.tokenizer).prepare(asks(video(CLIP)))


@pytest.mark.slow
def test_the_command_takes_videos(tmp_path, monkeypatch, capsys):
    model, processor = vision.qwen3()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("mindspeed_mm.cli.loading.load_processor", lambda *_, **__: processor)
    (path := tmp_path / "clip.mov").write_bytes(filmed(CLIP))
    part = {"type": "video", "path": "clip.mov", "fps": 1}
    (messages := tmp_path / "chat.json").write_text(json.dumps(asks(part)))
    tokens = answer_to(model, processor, video(CLIP[::2], 1))
    for flags in ([TEXT, "--video", str(path), "--video-fps", "1"], ["--messages", str(messages)]):
        assert main(["generate", str(tmp_path), "--max-new-tokens", "12", *flags]) == 0
        get_parallel_context().destroy()
        assert capsys.readouterr().out == processor.decode(tokens, skip_special_tokens=True) + "\n"
