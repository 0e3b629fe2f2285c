"""Drafts change the number of steps, and nothing else."""

import pytest
import torch

from mindspeed_mm.inference._drafts import look_up
from tests.inference.helpers import (
    PROMPTS,
    complete,
    engine_for,
    similar_model,
    tiny_model,
    tokens_of,
)


@pytest.mark.parametrize(
    ("tokens", "proposal"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 1], [2, 3]),
        ([1, 2, 7, 8, 9, 6, 2, 5, 1, 2], [7, 8, 9, 6]),  # the longest match, not the latest
        ([1, 2, 1, 2, 1], [2, 1, 2, 1, 2]),
    ],
)
def test_prompt_lookup(tokens, proposal):
    assert look_up(tokens, 5) == proposal


@pytest.mark.parametrize("config", [{}, {"num_blocks": 24, "max_batch_tokens": 19}])
def test_greedy_speculation_gives_greedys_tokens(model, expected, config):
    engine = engine_for(model, similar_model(model), **config)
    results = complete(engine, max_new_tokens=32)
    assert tokens_of(results) == expected
    assert 0 < sum(r.accepted_tokens for r in results) < sum(r.drafted_tokens for r in results)
    assert engine.request_handler.blocks.num_free == engine.limits.num_blocks


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "seed": 0, "repetition_penalty": 2}])
def test_a_perfect_draft_is_always_accepted_also_on_a_shared_prefix(model, settings):
    engine = engine_for(model, model)
    (first,) = complete(engine, PROMPTS[0], max_new_tokens=21, **settings)
    longer = first.prompt_token_ids + first.token_ids
    engine.add_request(
        prompts_token_ids=longer, generation_config={"max_new_tokens": 21} | settings
    )
    (second,) = engine.complete()
    assert second.cached_tokens >= 20
    assert [(r.drafted_tokens, r.accepted_tokens) for r in (first, second)] == [(16, 16)] * 2


def test_an_end_inside_an_accepted_run_cuts_it(model, expected):
    (result,) = complete(engine_for(model, model), PROMPTS[2], eos_token_id=expected[2][2])
    assert (result.token_ids, result.finish_reason) == (expected[2][:3], "eos")


@pytest.mark.parametrize("vocab_size", [270, 300])
def test_a_draft_with_another_vocabulary_size(model, expected, vocab_size):
    engine = engine_for(model, tiny_model(vocab_size=vocab_size, num_hidden_layers=1))
    assert tokens_of(complete(engine)) == [tokens[:12] for tokens in expected]


def test_lookup_speeds_up_a_loop_and_keeps_its_tokens(model):
    loop = {"sequence_bias": [[[5], 20.0], [[5, 6], 40.0], [[6, 7], 40.0]], "max_new_tokens": 30}
    plain = complete(engine_for(model), **loop)
    by_engine = complete(engine_for(model, "prompt_lookup"), **loop)
    by_request = complete(engine_for(model), **loop, prompt_lookup_num_tokens=6)
    assert tokens_of(by_engine) == tokens_of(by_request) == tokens_of(plain)
    assert all(result.accepted_tokens > 18 for result in by_engine + by_request)


def test_sampled_speculation_keeps_the_targets_distribution(model):
    """The joint distribution of two tokens, against the one that transformers' logits imply."""
    prompt, allowed, draws = [40, 41, 42], torch.tensor([10, 11, 12]), 600
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, token] for token in allowed])).logits[..., allowed]
    joint = logits[0, -2].softmax(0)[:, None] * logits[:, -1].softmax(1)

    biases = [[[token], 50.0] for token in allowed.tolist()]
    settings = {"do_sample": True, "max_new_tokens": 3, "sequence_bias": biases}
    configs = [settings | {"seed": seed} for seed in range(draws)]
    runs = []
    for draft in (similar_model(model, noise=0.1), None):
        engine = engine_for(model, draft)
        engine.add_request(prompts_token_ids=[prompt] * draws, generation_config=configs)
        runs.append(engine.complete())
    speculated, plain = runs

    accepted = sum(r.accepted_tokens for r in speculated) / sum(
        r.drafted_tokens for r in speculated
    )
    assert 0.2 < accepted < 0.8
    pairs = torch.tensor(tokens_of(speculated))[:, :2] - 10
    counts, expected = (
        (pairs[:, 0] * 3 + pairs[:, 1]).bincount(minlength=9),
        draws * joint.flatten(),
    )
    assert ((counts - expected) ** 2 / expected).sum() < 26.1  # chi-squared, 8 dof, p = 0.001
    assert tokens_of(speculated) == tokens_of(plain)
