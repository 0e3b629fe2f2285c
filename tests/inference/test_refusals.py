"""Bad input is refused by name, and the other requests go on."""

import pytest
import torch
from transformers import GenerationConfig

from mindspeed_mm.inference import InferenceConfig, InferenceEngine, RefusedRequests
from tests.inference.helpers import (
    PROMPTS,
    byte_tokenizer,
    complete,
    engine_for,
    tiny_model,
    tokens_of,
)


@pytest.fixture(scope="module")
def engine(model):
    return engine_for(model, max_input_len=40, max_output_len=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [""]}, "Prompt 0 is refused: The prompt is empty"),
        ({"prompts_token_ids": [[]]}, "The prompt is empty"),
        ({"prompts": []}, "list of prompts is empty"),
        ({"prompts_token_ids": [[5] * 40]}, "40 tokens.* fewer than max_input_len=40"),
        ({"prompts": ["x" * 10**7]}, "too long: 10000000 characters"),
        ({"prompts_token_ids": [[5, 290]]}, "id 290, which is outside the vocabulary"),
        ({"prompts_token_ids": torch.tensor([[-1]])}, "id -1"),
        ({"prompts_token_ids": [[1.5]]}, "id 1.5"),
        ({"prompts": ["a"], "requests_id": ["good"]}, "'good' is a duplicate"),
        ({"prompts": ["a"], "requests_id": [1, 2]}, "requests_id has 2 entries"),
        ({"prompts": ["a"], "requests_id": [[1]]}, "integer or a string"),
        ({"prompts": {"role": "user", "content": "a"}}, "prompts must be a list"),
        ({"prompts": [b"a"]}, "must be a string"),
        ({"prompts": ["\ud800"]}, "not valid Unicode"),
        ({"prompts": ["a"], "prompts_token_ids": [[5]]}, "either prompts or"),
        ({"prompts": "a", "images": b"bytes"}, "reads text only"),
    ],
)
def test_a_bad_request(engine, expected, arguments, message):
    engine.add_request("good", PROMPTS[0])
    with pytest.raises(ValueError, match=message):
        engine.add_request(**arguments)
    assert tokens_of(engine.complete()) == [expected[0][:3]]


def test_the_good_prompts_of_a_call_are_queued(engine, expected):
    with pytest.raises(RefusedRequests, match=r"(?s)Request 'b' .*empty.*other 2 are") as refusal:
        engine.add_request(["a", "b", "c"], [PROMPTS[0], "", PROMPTS[1]])
    assert (list(refusal.value.reasons), refusal.value.accepted) == ([1], ["a", "c"])
    assert tokens_of(engine.complete()) == [expected[0][:3], expected[1][:3]]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (GenerationConfig(num_beams=2), "num_beams"),
        (GenerationConfig(do_sample=True, num_return_sequences=2), "num_return_sequences"),
        (GenerationConfig(do_sample=True, typical_p=0.5), "typical_p"),
        ({"temprature": 0.5}, "temprature"),
        ({"do_smaple": False}, "Did you mean do_sample"),
        ({"do_sample": False, "top_p": 2}, "top_p"),
        ({"do_sample": True, "temperature": -1}, "temperature"),
        ({"do_sample": True, "temperature": float("nan")}, "temperature"),
        ({"do_sample": True, "top_p": 1.5}, "top_p"),
        ({"do_sample": True, "top_k": 2.5}, "top_k"),
        ({"do_sample": "no"}, "do_sample"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_length": 2}, "max_length"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop_strings": [""]}, "stop_strings"),
        ({"bad_words_ids": [[]]}, "bad_words_ids"),
        ({"bad_words_ids": [5]}, "bad_words_ids"),
        ({"eos_token_id": 290}, "eos_token_id"),
        (0.5, "generation_config"),
    ],
)
def test_a_bad_setting(engine, expected, config, name):
    engine.add_request(prompts=PROMPTS[0])
    with pytest.raises(ValueError, match=name):
        engine.generate(config)
    assert tokens_of(engine.complete()) == [expected[0][:3]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_input_len": 60, "max_output_len": 50, "max_seq_len": 100}, "must fit into max_seq"),
        ({"max_batch_size": 0}, "max_batch_size=0"),
        ({"pack_weights": "no"}, "pack_weights='no' must be True or False"),
        ({"block_size": 1.5}, "block_size=1.5"),
        ({"dtype": "int8"}, "dtype='int8'"),
        ({"tp_size": 2}, "tp_size=2"),
        ({"pp_size": 2}, "pp_size=2"),
        ({"num_blocks": 3, "max_seq_len": 13}, "3 blocks of 4 tokens.*13 tokens"),
        ({"cache_bytes": 100}, "0 blocks"),
    ],
)
def test_a_bad_config(model, config, message):
    with pytest.raises(ValueError, match=message):
        engine_for(model, **config)


def test_a_wrong_kind_of_tokenizer_or_config(model):
    with pytest.raises(ValueError, match=r"tokenizer is a str.*AutoTokenizer"):
        InferenceEngine(model, "a name")
    with pytest.raises(ValueError, match="is a GenerationConfig, but must be an InferenceConfig"):
        InferenceEngine(model, byte_tokenizer(), GenerationConfig())


@pytest.mark.parametrize(("name", "usable"), [("num_beams", 1), ("max_length", 20)])
def test_a_bad_setting_of_the_model_is_blamed_on_it(name, usable):
    model = tiny_model()
    setattr(model.generation_config, name, 2)
    engine = engine_for(model)
    with pytest.raises(ValueError, match=f"{name} comes from the model's generation config"):
        engine.add_request(prompts=PROMPTS[0])
    assert engine.add_request(prompts=PROMPTS[0], generation_config={name: usable}) == [0]


def test_a_misspelt_setting_of_the_model_is_blamed_on_it():
    model = tiny_model()
    model.generation_config.temprature = 0.5
    with pytest.raises(ValueError, match="temprature comes from the model's generation config"):
        engine_for(model).add_request(prompts=PROMPTS[0])


def test_transformers_defaults_may_be_written_out(model):
    engine, defaults = engine_for(model), GenerationConfig._get_default_generation_params()
    (written_out,), (plain,) = complete(engine, "a", **defaults), complete(engine, "a")
    assert written_out.token_ids[:4] == plain.token_ids[:4]


def test_limits_default_to_the_model_and_to_what_the_cache_holds(model):
    limits = InferenceEngine(model, byte_tokenizer(), InferenceConfig()).limits
    assert (limits.max_input_len, limits.max_seq_len, limits.block_size) == (256, 256, 16)
    engine = engine_for(model, cache_bytes=5 * 4 * (2 * 2 * 3 * 8 * 4))
    assert (engine.limits.num_blocks, engine.limits.max_seq_len) == (5, 20)
    (result,) = complete(engine, "a", max_new_tokens=100)
    assert (len(result.token_ids), result.finish_reason) == (19, "length")
