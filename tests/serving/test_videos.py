"""Videos in a request are bytes, and of a limited size."""

import base64

import numpy as np
import pytest
from PIL import Image

from mindspeed_mm.inference import InferenceEngine
from mindspeed_mm.serving import Limits
from tests.inference import vision
from tests.inference.test_videos import CLIP, TEXT, answer_to, asks, filmed, frames, video
from tests.serving.helpers import ask, events, infer, local_server
from tests.serving.test_images import as_text

ROUTE = "/v2/models/m/generate"


def in_base64(data):
    return base64.b64encode(data).decode()


def stills(pictures):
    return [as_text(Image.fromarray(picture)) for picture in pictures]


@pytest.fixture(scope="module")
def server():
    model, processor = vision.qwen()
    limits = Limits(
        max_videos=2, max_video_frames=6, max_image_pixels=1000, max_video_pixels=20 * 256 * 256
    )
    with local_server(InferenceEngine(model, processor), chat=True, limits=limits) as server:
        server.answer = lambda part: processor.decode(
            answer_to(model, processor, part), skip_special_tokens=True
        )
        yield server


@pytest.mark.slow
def test_a_video_travels_as_a_file_or_as_frames(server, protocol):
    expected, file = server.answer(video(CLIP)), filmed(CLIP)
    arrays = {
        "text_input": np.array([[TEXT]], object),
        "max_tokens": np.int32([[12]]),
        "video_input": np.array([[file]], object),
    }
    assert infer(server, protocol, arrays).as_numpy("text_output").tolist() == [expected.encode()]
    slower = {"type": "video", "base64": stills(CLIP), "fps": 0.7}
    for body, answer in [
        ({"text_input": TEXT, "video_input": in_base64(file)}, expected),
        ({"messages": asks({"type": "video"}), "video_input": in_base64(file)}, expected),
        ({"messages": asks({"type": "video", "base64": in_base64(file)})}, expected),
        ({"messages": asks(slower)}, server.answer(video(CLIP, 0.7))),
    ]:
        pieces = events(server, body | {"max_tokens": 12})
        assert "".join(piece["text_output"] for piece in pieces) == answer


def test_no_path_is_read_and_no_url_fetched(server, tmp_path, monkeypatch):
    (path := tmp_path / "clip.mov").write_bytes(filmed(CLIP))
    monkeypatch.chdir(tmp_path)
    playlist = b"ffconcat version 1.0\nfile clip.mov\n"
    for fields, message in [
        ({"path": str(path)}, "not fetched or opened"),
        ({"video": [str(path)]}, "not fetched or opened"),
        ({"video_url": {"url": f"http://{server.http_address}/v2"}}, "not fetched or opened"),
        ({"video": [[str(path)]]}, "the bytes of its file"),
        ({"video": []}, "the bytes of its file"),
        ({"base64": in_base64(bytes(path))}, "cannot be read"),
        ({"base64": in_base64(playlist)}, "cannot be read"),
    ]:
        status, reply = ask(server, ROUTE, {"messages": asks({"type": "video", **fields})})
        assert status == 400 and message in reply["error"]
    status, reply = ask(server, ROUTE, {"text_input": TEXT, "video_input": str(path)})
    assert status == 400 and "video" in reply["error"]


def test_too_much_is_refused_before_decoding(server, monkeypatch):
    monkeypatch.setattr("mindspeed_mm.inference._prompts.read_video", None)
    short = in_base64(filmed(CLIP))
    for videos, message in [
        ([short] * 3, "max_videos=2"),
        ([short] * 2, "8 frames, more than max_video_frames=6"),
        ([stills(frames(0, 7))], "7 frames, more than max_video_frames=6"),
        ([stills(frames(0, 2, 24, 24))], "1152 pixels"),
        ([in_base64(filmed(frames(0, 2, 24, 24)))], "1152 pixels"),
        ([in_base64(filmed(frames(0, 11), rate=30))] * 2, "max_video_pixels"),
    ]:
        parts = [{"type": "video", "base64": each} for each in videos]
        status, reply = ask(server, ROUTE, {"messages": asks(*parts)})
        assert status == 413 and message in reply["error"]
