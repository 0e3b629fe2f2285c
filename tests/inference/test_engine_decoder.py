"""Requests as arrays, on a real engine."""

import numpy as np
import pytest
import torch

from mindspeed_mm.inference.decoder import EngineDecoder, Request, RequestValidationError
from tests.inference.helpers import (
    PROMPTS,
    byte_tokenizer,
    complete,
    engine_for,
    reference,
    similar_model,
    tiny_model,
)


@pytest.fixture(scope="module")
def engine(model):
    return engine_for(model)


def request_for(*prompts, **fields):
    arrays = {name: np.atleast_2d(value) for name, value in ({"max_tokens": 12} | fields).items()}
    return Request(np.array([[prompt.encode()] for prompt in prompts], object), **arrays)


def decoded(sequences):
    return byte_tokenizer().batch_decode(sequences, skip_special_tokens=True)


def texts_of(responses):
    return [response.text_output.item() for response in responses]


def test_one_prompt_with_logits_and_log_probabilities(model, engine):
    flags = ("return_log_probs", "return_context_logits", "return_generation_logits")
    (ours,) = EngineDecoder(engine).decode(request_for(PROMPTS[0], **dict.fromkeys(flags, True)))
    theirs = reference(model, PROMPTS[0])
    assert texts_of([ours]) == decoded(theirs.sequences)
    with torch.no_grad():
        logits = model(theirs.sequences).logits
    logprobs = logits[0, -13:-1].log_softmax(-1)[range(12), theirs.new_tokens].numpy()
    assert ours.context_logits == pytest.approx(logits[:, :-12].numpy(), abs=1e-4)
    assert ours.generation_logits == pytest.approx(logits[None, :, -13:-1].numpy(), abs=1e-4)
    assert ours.output_log_probs == pytest.approx(logprobs[None, None], abs=1e-4)
    assert ours.cum_log_probs == pytest.approx(logprobs.sum().reshape(1, 1), abs=1e-3)


def test_a_batch_has_settings_per_prompt(engine, expected):
    request = request_for(*PROMPTS[:2], max_tokens=[[9], [4]], exclude_input_in_output=True)
    responses = list(EngineDecoder(engine).decode(request))
    assert [response.batch_index.item() for response in responses] == [1, 0]
    assert texts_of(responses) == decoded([expected[1][:4], expected[0][:9]])


@pytest.mark.parametrize(
    ("accumulate", "texts"),
    [(False, ["", "", "北", "", "", "京"]), (True, ["", "", "北", "北", "北", "北京"])],
)
def test_streamed_text_never_splits_a_character(accumulate, texts):
    model, tokens = tiny_model(), byte_tokenizer().encode("a北京")
    biases = [[tokens[:end], 50.0] for end in range(2, len(tokens) + 1)]
    model.generation_config.sequence_bias = biases
    decoder = EngineDecoder(engine_for(model), streaming=True, accumulate=accumulate)
    assert texts_of(decoder.decode(request_for("a", max_tokens=6))) == texts


@pytest.mark.parametrize("with_model", [True, False])
def test_speculation_gives_the_plain_text(model, engine, with_model):
    decoder = EngineDecoder(engine_for(model, similar_model(model) if with_model else None))
    request = request_for(PROMPTS[5], num_draft_tokens=3, use_draft_logits=True)
    plain = list(EngineDecoder(engine).decode(request_for(PROMPTS[5])))
    assert list(decoder.decode(request, speculative_decoding=True)) == plain


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"top_k": 1, "top_p": 0.0, "temperature": 1.0}, {}),
        ({"top_k": 0, "top_p": 0.0, "temperature": 1.0, "beam_width": 1, "pad_id": 2}, {}),
        ({"top_k": 5, "random_seed": 3}, {"do_sample": True, "top_k": 5, "seed": 3}),
        ({"temperature": 1.0, "random_seed": 3}, {"do_sample": True, "top_k": 0, "seed": 3}),
        ({"repetition_penalty": 0.5}, {"repetition_penalty": 0.5}),
    ],
)
def test_fields_mean_what_the_engines_settings_do(engine, fields, settings):
    responses = EngineDecoder(engine).decode(request_for(PROMPTS[0], **fields))
    assert texts_of(responses) == [complete(engine, PROMPTS[0], **settings)[0].full_text]


def test_words(engine):
    def answer(**fields):
        biased = {"embedding_bias_words": ["x", "y"], "embedding_bias_weights": [90.0, 50.0]}
        request = request_for("a", max_tokens=4, **biased, **fields)
        return texts_of(EngineDecoder(engine).decode(request))[0]

    x = byte_tokenizer().encode("x")[0]
    assert answer() == answer(end_id=-1, stop_words=[""]) == "axxxx"
    assert answer(stop_words=["zz", "xx"]) == "axx"
    assert answer(bad_words=["xx"]) == "axyxy"
    assert answer(end_id=x, min_length=2) == "ayyx"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"beam_width": 2}, "beam_width is not supported"),
        ({"prompt_embedding_table": [0.0]}, "prompt_embedding_table"),
        ({"top_k": [[1], [2], [3]]}, r"top_k has the shape \[3, 1\]"),
        ({"top_k": [1, 2]}, "top_k has 2 values"),
        ({"stop_words": [b"\xff"]}, "stop_words is not valid UTF-8"),
        ({"image_input": "photo.png"}, "image_input holds"),
        ({"image_input": np.array(["photo.png"], object)}, "not its name"),
        ({"embedding_bias_words": "a"}, "one weight per word"),
        ({"top_p": [[0.5], [2.0]]}, "Prompt 1 of the request: top_p=2.0"),
    ],
)
def test_a_bad_field_is_named_and_nothing_is_queued(engine, fields, message):
    with pytest.raises(RequestValidationError, match=message):
        next(EngineDecoder(engine).decode(request_for("a", "b", **fields)))
    assert not engine.has_unfinished()


def test_an_abandoned_stream_is_cancelled_and_a_busy_engine_is_left_alone(engine):
    stream = EngineDecoder(engine, streaming=True).decode(request_for("a"))
    next(stream)
    with pytest.raises(RuntimeError, match="other requests"):
        next(EngineDecoder(engine).decode(request_for("b")))
    stream.close()
    assert not engine.has_unfinished()
