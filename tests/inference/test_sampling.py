"""Each setting against transformers' own processing, and samples against their distribution."""

import pytest
import torch
from torch.testing import assert_close
from transformers import GenerationConfig

from mindspeed_mm.inference._penalties import TokenContext
from mindspeed_mm.inference._sampling import choose
from mindspeed_mm.inference._settings import Settings
from tests.inference.helpers import (
    PROMPTS,
    byte_tokenizer,
    complete,
    engine_for,
    reference,
    tiny_model,
    tokens_of,
)

PROMPT = PROMPTS[2]


@pytest.fixture(scope="module")
def engine(model):
    return engine_for(model)


def _greedy_cases(plain):
    text = byte_tokenizer().decode(plain[2:])
    stop = next(text[i : i + 2] for i in range(len(text)) if text[i : i + 2].isascii())
    prompt_length = len(byte_tokenizer().encode(PROMPT))
    return {
        "repetition": ({"repetition_penalty": 3.0}, "length"),
        "ngram": ({"no_repeat_ngram_size": 1}, "length"),
        "bad word": ({"bad_words_ids": [plain[1:3], plain[5:6]]}, "length"),
        "suppressed": ({"suppress_tokens": plain[:2]}, "length"),
        "bias": ({"sequence_bias": [[[plain[0], 7], 30.0], [[9], 2.0]]}, "length"),
        "several eos": ({"eos_token_id": [plain[6], plain[3]]}, "eos"),
        "min new": ({"eos_token_id": [plain[1], plain[2]], "min_new_tokens": 2}, "eos"),
        "min length": ({"eos_token_id": plain[1:3], "min_length": prompt_length + 2}, "eos"),
        "max length": ({"max_new_tokens": None, "max_length": prompt_length + 5}, "length"),
        "stop": ({"stop_strings": ["never", stop]}, "stop"),
    }


@pytest.mark.parametrize("case", _greedy_cases(list(range(70, 80))))
def test_greedy_settings_equal_transformers(model, engine, expected, case):
    settings, reason = _greedy_cases(expected[2])[case]
    settings = {"max_new_tokens": 32, "output_scores": True, "output_logits": True} | settings
    theirs = reference(model, PROMPT, **settings)
    engine.add_request(prompts=[PROMPT])
    (ours,) = engine.complete(GenerationConfig(**settings))
    assert ours.token_ids == theirs.new_tokens != expected[2]
    assert ours.finish_reason == reason
    logits = torch.cat(theirs.logits)
    assert_close((ours.logits, ours.scores), (logits, torch.cat(theirs.scores)), atol=1e-4, rtol=0)
    logprobs = logits.log_softmax(-1)[range(len(logits)), theirs.new_tokens]
    assert ours.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_k": 7},
        {"top_k": 0, "top_p": 0.7},
        {"top_k": 9, "top_p": 0.8, "temperature": 1.5, "repetition_penalty": 1.4},
        {"top_k": 1000, "min_p": 0.1},
        {"top_p": 0.0},
    ],
)
def test_sampling_sees_transformers_scores(model, engine, settings):
    settings = {"do_sample": True, "max_new_tokens": 1, "output_scores": True} | settings
    (ours,) = complete(engine, PROMPT, **settings)
    assert_close(ours.scores, reference(model, PROMPT, **settings).scores[0], atol=1e-4, rtol=0)
    assert ours.scores[0, ours.token_ids[0]].isfinite()


def test_presence_and_frequency_penalties_count_new_tokens_only():
    settings = Settings(9, presence_penalty=1.0, frequency_penalty=0.25)
    choices = choose(torch.zeros(1, 4), [TokenContext(settings, [0, 1, 2, 2], prompt_length=1)])
    assert choices.scores[0].tolist() == [0, -1.25, -1.5, 0]


@pytest.mark.parametrize("over", ["seeds", "positions"])
def test_samples_follow_the_softmax(over):
    logits, draws = torch.tensor([0.0, 1.0, -1.0, 2.0, -torch.inf]), 2000
    seeds = [(n, 0) if over == "seeds" else (0, n) for n in range(draws)]
    contexts = [TokenContext(Settings(1, seed=s, temperature=2.0), [0] * n, 0) for s, n in seeds]
    counts = choose(logits.expand(draws, -1), contexts).tokens.bincount(minlength=5)
    expected = draws * (logits[:4] / 2).softmax(0)
    assert counts[4] == 0
    assert ((counts[:4] - expected) ** 2 / expected).sum() < 16.3  # chi-squared, 3 dof, p = 0.001


def test_a_seed_gives_the_same_tokens_in_any_batch(model, engine):
    configs = [{"do_sample": True, "seed": seed, "max_new_tokens": 20} for seed in range(6)]
    alone = [complete(engine, p, **c)[0].token_ids for p, c in zip(PROMPTS, configs, strict=True)]
    cramped = engine_for(model, num_blocks=20, max_batch_tokens=11)
    cramped.add_request(prompts=PROMPTS[::-1], generation_config=configs[::-1])
    assert tokens_of(cramped.complete())[::-1] == alone
    assert cramped.request_handler.preemptions > 0
    assert complete(engine, PROMPTS[0], **configs[1])[0].token_ids != alone[0]


def test_without_a_seed_requests_differ_and_follow_torchs_generator(engine):
    runs = []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(tokens_of(complete(engine, [PROMPT] * 2, do_sample=True)))
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-300])
def test_a_vanishing_temperature_is_greedy(engine, expected, temperature):
    (result,) = complete(engine, PROMPT, do_sample=True, temperature=temperature)
    assert result.token_ids == expected[2][:12]


def test_prompt_logits_are_whole_despite_chunks_preemption_and_shared_prefixes(model):
    engine = engine_for(model, num_blocks=20, max_batch_tokens=7)
    complete(engine, PROMPTS[0])
    for result in complete(engine, output_prompt_logits=True, max_new_tokens=24):
        expected = model(torch.tensor([result.prompt_token_ids])).logits[0]
        assert_close(result.prompt_logits, expected, atol=1e-4, rtol=0)
    assert engine.request_handler.preemptions > 0


def test_the_models_own_settings_are_the_defaults(expected):
    model = tiny_model()
    model.generation_config.update(repetition_penalty=3.0, eos_token_id=[expected[2][9]])
    engine = engine_for(model)
    assert complete(engine, PROMPT)[0].token_ids == reference(model, PROMPT).new_tokens
    assert complete(engine, PROMPT, repetition_penalty=1)[0].token_ids == expected[2][:10]
