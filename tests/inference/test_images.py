"""Images in the prompt, against transformers on the same processor."""

import io

import numpy as np
import pytest
from PIL import Image

from mindspeed_mm.inference import InferenceConfig, InferenceEngine
from mindspeed_mm.inference.decoder import EngineDecoder, Request
from mindspeed_mm.inference.images import read_image
from mindspeed_mm.testing import run_ranks
from tests.inference import vision
from tests.inference.helpers import reference_on, tiny_model, tokens_of


def noise(seed, height=20, width=30):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


# The first two differ in their pixels alone.
IMAGES = [[noise(0)], [noise(1)], [], [noise(2, 30, 12), noise(0)]]
TEXT = "what is on the mat"
CRAMPED = InferenceConfig(max_output_len=24, block_size=4, num_blocks=27, max_batch_tokens=7)


@pytest.fixture(
    scope="module", params=["smolvlm", "qwen", pytest.param("qwen3", marks=pytest.mark.slow)]
)
def case(request):
    model, processor = getattr(vision, request.param)()
    expected = []
    for images in IMAGES:
        content = [{"type": "image"}] * len(images) + [{"type": "text", "text": TEXT}]
        text = processor.apply_chat_template([{"role": "user", "content": content}])
        inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
        expected.append(reference_on(model, inputs, max_new_tokens=24).new_tokens)
    assert expected[0] != expected[1]
    return model, processor, expected


def test_chunks_and_preemption_give_transformers_tokens(case):
    model, processor, expected = case
    engine = InferenceEngine(model, processor, CRAMPED)
    engine.add_request(prompts=[TEXT] * 4, images=IMAGES, chat=True)
    assert tokens_of(engine.complete()) == expected
    assert engine.request_handler.preemptions > 0


def test_a_shared_prefix_never_confuses_two_images(case):
    model, processor, expected = case
    config = InferenceConfig(max_output_len=6, block_size=4)
    engine, results = InferenceEngine(model, processor, config), []
    for index in (0, 1, 0):
        engine.add_request(prompts=TEXT, images=IMAGES[index], chat=True)
        results += engine.complete()
    first, other, again = results
    assert tokens_of(results) == [expected[index][:6] for index in (0, 1, 0)]
    assert first.prompt_token_ids == other.prompt_token_ids
    assert other.cached_tokens <= first.prompt_token_ids.index(2)
    assert again.cached_tokens >= len(first.prompt_token_ids) - 4


def test_on_two_ranks_with_a_draft_that_sees_no_image(case):
    _, _, expected = case
    ranks = run_ranks(_describe, *case[:2], tiny_model(), tp=2)
    assert ranks == [[tokens[:6] for tokens in expected]] * 2


def _describe(parallel, model, processor, draft):
    engine = InferenceEngine(model, processor, InferenceConfig(max_output_len=6), draft=draft)
    engine.add_request(prompts=[TEXT] * 4, images=IMAGES, chat=True)
    return tokens_of(engine.complete())


def test_the_decoder_takes_files_and_pixels(case):
    model, processor, expected = case
    decoder = EngineDecoder(InferenceEngine(model, processor), chat=True)
    (image,) = IMAGES[0]
    for array in (np.array([[encoded(image)]], object), np.asarray(image)[None]):
        request = Request(np.array([[TEXT]]), image_input=array, max_tokens=np.array([[6]]))
        request.exclude_input_in_output = np.array([[True]])
        (response,) = decoder.decode(request, is_multimodal=True)
        assert response.text_output == processor.decode(expected[0][:6], skip_special_tokens=True)


def test_bad_images_are_refused_by_name_and_the_rest_go_on(case, tmp_path):
    model, processor, expected = case
    engine = InferenceEngine(model, processor, InferenceConfig(max_output_len=2))
    good, truncated = tmp_path / "good.png", tmp_path / "truncated.png"
    good.write_bytes(encoded(IMAGES[0][0]))
    truncated.write_bytes(good.read_bytes()[:200])
    images = [truncated, "missing.png", bytes(good), good]
    with pytest.raises(ValueError, match=r"(?s)truncated.png.*missing.png.*image 0 cannot be read"):
        engine.add_request(prompts=[TEXT] * 4, images=images, chat=True)
    with pytest.raises(ValueError, match="Write it once per image"):
        engine.add_request(prompts=TEXT, images=good)
    with pytest.raises(ValueError, match="1 image tokens and 0 images"):
        engine.add_request(prompts=processor.image_token)
    assert tokens_of(engine.complete()) == [expected[0][:2]]


def test_images_are_read_as_a_viewer_shows_them():
    upright, exif = noise(0), Image.Exif()
    exif[0x0112] = 6
    sideways = encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert read_image(sideways, 0) == read_image(Image.open(io.BytesIO(sideways)), 0)
    assert read_image(sideways, 0).tobytes() == upright.tobytes()
    clear, deep = Image.new("RGBA", (2, 2)), Image.new("I;16", (2, 2), 0x8000)
    assert read_image(encoded(clear), 0).getpixel((0, 0)) == (255, 255, 255)
    assert read_image(encoded(deep), 0).getpixel((0, 0)) == (128, 128, 128)


LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16)
WORDS = LEVELS.astype(np.uint16) * 257


def assert_shows(source, levels):
    np.testing.assert_array_equal(read_image(source), np.dstack([levels] * 3))


@pytest.mark.parametrize(
    "source",
    [
        b"P5 16 16 65535\n" + WORDS.astype(">u2").tobytes(),
        encoded(Image.fromarray(WORDS.astype(np.int32)), "TIFF"),
        encoded(Image.fromarray(LEVELS / np.float32(255)), "TIFF"),
        encoded(Image.fromarray(LEVELS / np.float32(255)), "PPM"),
    ],
    ids=["16-bit PGM", "32-bit TIFF", "float TIFF", "PFM"],
)
def test_deep_files_keep_their_grey_levels(source):
    assert_shows(source, LEVELS)


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_of_pillow(mode):
    grey = Image.fromarray(LEVELS)
    if mode.startswith("I"):
        order = {"I": "=i4", "I;16B": ">u2", "I;16N": "=u2"}.get(mode, "<u2")
        assert_shows(Image.frombytes(mode, grey.size, WORDS.astype(order).tobytes()), LEVELS)
    elif mode in ("1", "LAB"):  # these cannot hold every level
        image = grey.convert("RGB").convert(mode)
        np.testing.assert_array_equal(read_image(image), image.convert("RGB"))
    else:
        step = {"La": "LA", "RGBa": "RGBA", "HSV": "RGB"}.get(mode, mode)
        assert_shows(grey.convert(step).convert(mode), LEVELS)


def test_deep_values_out_of_range_or_transparent():
    assert_shows(Image.fromarray(np.float32([[-1, np.nan, 0.2, 1.5]])), [[0, 0, 51, 255]])
    assert_shows(Image.fromarray(np.int32([[-5, 0x4000, 70_000]])), [[0, 64, 255]])
    keyed = encoded(Image.fromarray(np.uint16([[0x4000, 0x4001]])), transparency=0x4000)
    assert_shows(keyed, [[255, 64]])
