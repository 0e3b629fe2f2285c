"""Lists of messages as prompts, against transformers' `apply_chat_template` and `generate`."""

import base64
import copy

import pytest

from mindspeed_mm.inference import InferenceEngine
from tests.inference import vision
from tests.inference.helpers import byte_tokenizer, complete, engine_for, reference_on, tokens_of
from tests.inference.test_images import encoded, noise

CHAT = [
    {"role": "system", "content": "the dog"},
    {"role": "user", "content": "one two"},
    {"role": "assistant", "content": "three"},
    {"role": "user", "content": "北京"},
]
ROLES = (
    "{% for m in messages %}{% if m.role == 'cat' %}{{ raise_exception('No cats.') }}{% endif %}"
    "<s>{{ m.role + ': ' + m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.chat_template = ROLES
    return tokenizer


def test_a_conversation_alone_or_among_other_prompts(model, tokenizer):
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    expected = reference_on(model, inputs).new_tokens
    engine = InferenceEngine(model, tokenizer)
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    first, plain, third = complete(engine, [CHAT, "a", in_parts])
    assert first.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert plain.prompt_token_ids == tokenizer.encode("a")
    assert tokens_of([first, third, *complete(engine, CHAT)]) == [expected] * 3


def test_an_answer_that_was_begun_is_continued(model, tokenizer):
    ids = InferenceEngine(model, tokenizer).prepare(CHAT[:3]).token_ids
    assert tokenizer.decode(ids).endswith("one two</s><s>assistant: three")


@pytest.mark.parametrize("family", ["smolvlm", "qwen"])
def test_images_in_every_form(family, tmp_path):
    model, processor = getattr(vision, family)()
    first, second = noise(0), noise(1, 30, 12)
    first.save(path := tmp_path / "first.png")
    text = base64.b64encode(encoded(second)).decode()
    url = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}}
    prompts = [
        vision.conversation({"image": first}, {"image": second}),
        vision.conversation({"path": str(path)}, {"base64": text}),
        vision.conversation({"url": str(path)}, url),
        vision.conversation({"image": encoded(first)}, {"text": None}),
        vision.conversation({}, {}),
    ]
    expected = vision.answer_to(model, processor, prompts[0])
    prompts[4][1]["content"] = "the cat"  # this template, as SmolVLM's, would drop a string
    before = copy.deepcopy(prompts)
    engine = InferenceEngine(model, processor)
    engine.add_request(prompts=prompts, images=[None, None, None, second, [first, second]])
    assert tokens_of(engine.complete({"max_new_tokens": 12})) == [expected] * 5
    assert prompts == before


def says(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "Give a list of messages"),
        (["hi"], "Message 0 .*'hi' must be a dict with a role"),
        ([*CHAT, {"from": "human", "value": "hi"}], "Message 4 .*with a role"),
        ([{"role": "user", "text": "hi"}], "content=None must be a string"),
        (says({"type": "audio", "path": "a.wav"}), "'audio'.* is not supported"),
        (says({"type": "video", "path": "a.mp4"}), "generates from no videos"),
        (says({"type": "text", "text": 3}), "is not supported"),
        (says({"type": "image", "path": "a", "url": "b"}), "at most one of"),
        (says({"type": "image"}), r"1 image part\(s\) without an image, but 0"),
        (says({"type": "image", "url": "https://a.invalid/b.png"}), "is not fetched"),
        (says({"type": "image", "base64": "?"}), "in base64"),
        (says({"type": "image", "image": b"a"}), "reads text only"),
        ([{"role": "cat", "content": "hi"}], "chat template .*No cats"),
        ([{"role": "user", "content": "x" * 10**6}], r"too long: \d+ characters"),
        (CHAT * 64, "too long: 256 messages"),
        ([{"role": "user", "content": "\ud800"}], "not valid Unicode"),
    ],
)
def test_a_bad_conversation(model, tokenizer, messages, message):
    with pytest.raises(ValueError, match=message):
        InferenceEngine(model, tokenizer).add_request(prompts=[messages])


def test_images_beside_a_conversation_need_their_parts(model):
    with pytest.raises(ValueError, match=r"0 image part\(s\) without an image, but 1"):
        engine_for(model).add_request(prompts=CHAT, images=noise(0))
