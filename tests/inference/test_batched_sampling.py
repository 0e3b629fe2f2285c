"""One batch in which every request has other settings."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_mm.inference._penalties import TokenContext
from mindspeed_mm.inference._sampling import choose, choose_together
from mindspeed_mm.inference._settings import Settings
from tests.inference.helpers import PROMPTS, complete, engine_for

VOCABULARY = 40
SETTINGS = [
    {},
    {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2},
    {"seed": 1},
    {"seed": 2, "temperature": 0.7, "top_k": 5},
    {"seed": 3, "top_p": 0.8, "presence_penalty": 0.5, "frequency_penalty": 0.25},
    {"seed": 4, "top_k": 9, "top_p": 0.6, "repetition_penalty": 0.5},
    {"seed": 5, "temperature": 1.5, "min_p": 0.2, "biases": (((3,), 2.0), ((4, 7), -math.inf))},
    {"seed": 6, "temperature": 1e-38, "top_k": 1000},
    {"seed": 7, "top_k": 5, "min_new_tokens": 9, "eos_token_ids": (0, 1, 2)},
    {"seed": 8, "top_p": 0.0},
]
RELEASED_TOKENS = (
    "23 19 9 14 22 25 10 20 17 33 14 12 35 18 13 5 13 20 6 5 25 24 29 22 14 30 24 21 37 2"
)


def mixed_batch():
    """Each of the settings at three positions."""
    contexts = [
        TokenContext(Settings(9, **settings), [4, 9, 30, 4, 4, 11, 4][:length], 2)
        for settings in SETTINGS
        for length in (4, 5, 7)
    ]
    logits = torch.randn(len(contexts), VOCABULARY, generator=torch.Generator().manual_seed(0))
    return 2 * logits, contexts


@pytest.mark.parametrize("way", [choose, choose_together])
def test_seeds_keep_their_released_tokens(way):
    assert way(*mixed_batch()).tokens.tolist() == list(map(int, RELEASED_TOKENS.split()))


@pytest.mark.parametrize("way", [choose, choose_together])
def test_a_row_gets_what_it_gets_alone_and_the_logits_stay(way):
    logits, contexts = mixed_batch()
    alone = [choose(row[None], [context]) for row, context in zip(logits, contexts, strict=True)]
    tokens, scores = way(logits, contexts)
    assert torch.equal(tokens, torch.cat([each.tokens for each in alone]))
    assert torch.equal(scores, torch.cat([each.scores for each in alone]))
    assert torch.equal(logits, mixed_batch()[0])


def test_a_cpu_sorts_and_draws_only_what_each_row_needs():
    ranked, noisy = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.topk.default:
                ranked.extend([args[1]] * len(args[0]))
            if op is torch.ops.aten.log_.default:
                noisy.append(len(args[0]))
            return op(*args, **(kwargs or {}))

    with Watch():
        choose(*mixed_batch())
    assert sorted(ranked) == sorted(3 * [1, 5, VOCABULARY, 9, 1, VOCABULARY, 5, VOCABULARY])
    assert sum(noisy) == 3 * 8


def test_each_request_keeps_its_own_logits_and_scores(model):
    engine = engine_for(model)
    wishes = [[], ["scores"], ["logits", "prompt_logits"], ["logits", "scores"], ["prompt_logits"]]
    configs = [
        {"max_new_tokens": 3, "do_sample": True, "seed": seed, "top_k": 3 + seed}
        | {f"output_{name}": True for name in names}
        for seed, names in enumerate(wishes)
    ]
    engine.add_request(prompts=PROMPTS[:5], generation_config=configs)
    for result, prompt, config in zip(engine.complete(), PROMPTS, configs, strict=False):
        (alone,) = complete(engine, prompt, **config)
        for name in ("token_ids", "logits", "scores", "prompt_logits"):
            actual, expected = getattr(result, name), getattr(alone, name)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
            assert (actual is not None) == config.get(f"output_{name}", name == "token_ids")
