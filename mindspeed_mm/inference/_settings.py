"""One request's sampling settings, read from transformers' `GenerationConfig` or from a dict."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import torch

from ._checks import flag, integer, listed, number, token_ids

Bias = tuple[tuple[int, ...], float]  # added to the last token's score when the others precede it

# The settings that we follow, with transformers' defaults.
_DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": None,
    "min_new_tokens": None,
    "min_length": 0,
    "eos_token_id": (),
    "stop_strings": (),
    "do_sample": False,
    "seed": None,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": (),
    "suppress_tokens": (),
    "sequence_bias": (),
    "skip_special_tokens": True,
    "output_logits": False,
    "output_scores": False,
    "output_prompt_logits": False,
    "num_draft_tokens": 0,
    "num_assistant_tokens": None,
    "prompt_lookup_num_tokens": None,
}
# The names for the number of draft tokens. The first that is set counts.
DRAFT_FIELDS = ("prompt_lookup_num_tokens", "num_assistant_tokens", "num_draft_tokens")
# Features that we lack, at their defaults. All others are off at None or False.
_OFF = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "diversity_penalty": 0.0,
    "penalty_alpha": 0.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "guidance_scale": 1.0,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "num_assistant_tokens_schedule": "constant",
    "assistant_confidence_threshold": 0.4,
    "assistant_lookbehind": 10,
    "target_lookbehind": 10,
}
# These change no token: nothing is padded, and how the cache is kept is the engine's affair.
_WITHOUT_EFFECT = {
    "bos_token_id",
    "pad_token_id",
    "use_cache",
    "cache_implementation",
    "disable_compile",
    "return_dict_in_generate",
    "transformers_version",
}


@dataclass(frozen=True)
class Settings:
    """Checked settings. The defaults decode greedily, and lengths count new tokens only."""

    max_new_tokens: int
    min_new_tokens: int = 0
    eos_token_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    seed: int | None = None  # None is greedy
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    biases: tuple[Bias, ...] = ()
    skip_special_tokens: bool = True
    output_logits: bool = False
    output_scores: bool = False
    output_prompt_logits: bool = False
    num_draft_tokens: int = 0
    prompt_lookup: bool = False  # even if the engine has a draft model


def given_fields(generation_config: Any) -> dict[str, Any]:
    """Return the fields that are set in a `GenerationConfig`, a dict or None."""
    if generation_config is None:
        return {}
    if not isinstance(generation_config, Mapping):
        if not hasattr(generation_config, "do_sample"):
            raise ValueError(
                f"generation_config is a {type(generation_config).__name__}. Pass a "
                "transformers.GenerationConfig, or a dict of its fields."
            )
        generation_config = vars(generation_config)
    return {
        name: value
        for name, value in generation_config.items()
        if value is not None and not str(name).startswith("_") and name not in _WITHOUT_EFFECT
    }


def read_settings(
    given: Mapping[str, Any], *, prompt_length: int, room: int, vocab_size: int
) -> Settings:
    """Check the fields of a request, for which the engine has `room` for new tokens."""
    for name, value in given.items():
        if name not in _DEFAULTS:
            _require_off(name, value)
    values = _DEFAULTS | dict(given)
    eos = values["eos_token_id"]
    eos = eos.tolist() if hasattr(eos, "tolist") else eos
    eos = token_ids("eos_token_id", [eos] if isinstance(eos, int) else eos, vocab_size)
    repetition_penalty = number("repetition_penalty", values["repetition_penalty"], 0)
    if repetition_penalty == 0:
        raise ValueError("repetition_penalty=0 must be above 0. Use 1 for no penalty.")
    draft = next(name for name in DRAFT_FIELDS if values[name] is not None)
    return Settings(
        max_new_tokens=min(room, _most_new_tokens(values, prompt_length) or room),
        min_new_tokens=_fewest_new_tokens(values, prompt_length),
        eos_token_ids=eos,
        stop_strings=_stop_strings(values["stop_strings"]),
        **_random_choice(values),
        repetition_penalty=repetition_penalty,
        presence_penalty=number("presence_penalty", values["presence_penalty"]),
        frequency_penalty=number("frequency_penalty", values["frequency_penalty"]),
        no_repeat_ngram_size=integer("no_repeat_ngram_size", values["no_repeat_ngram_size"]),
        biases=_biases(values, eos, vocab_size),
        skip_special_tokens=flag("skip_special_tokens", values["skip_special_tokens"]),
        output_logits=flag("output_logits", values["output_logits"]),
        output_scores=flag("output_scores", values["output_scores"]),
        output_prompt_logits=flag("output_prompt_logits", values["output_prompt_logits"]),
        num_draft_tokens=integer(draft, values[draft]),
        prompt_lookup=draft == "prompt_lookup_num_tokens",
    )


def unknown_names(given: Mapping[str, Any]) -> list[str]:
    """Return the names that neither the engine nor transformers has a feature for."""
    others = [name for name in given if name not in _DEFAULTS and name not in _OFF]
    if not others:
        return []
    from transformers import GenerationConfig

    features = vars(GenerationConfig())
    return [name for name in others if name not in features]


def _require_off(name: str, value: Any) -> None:
    if name not in _OFF and (meant := get_close_matches(str(name), _DEFAULTS, 1, cutoff=0.85)):
        remedy = f"Did you mean {meant[0]}?"
    elif value is not False and value != _OFF.get(name):
        remedy = f"Leave it out. The engine takes {', '.join(_DEFAULTS)}."
    else:
        return
    raise ValueError(f"The setting {name}={value!r:.80} is not supported. {remedy}")


def _most_new_tokens(values: Mapping[str, Any], prompt_length: int) -> int | None:
    if values["max_new_tokens"] is not None:
        return integer("max_new_tokens", values["max_new_tokens"], 1)
    if values["max_length"] is None:
        return None
    if integer("max_length", values["max_length"]) <= prompt_length:
        raise ValueError(
            f"max_length={values['max_length']} leaves no room after a prompt of {prompt_length} "
            "tokens. Set max_new_tokens instead."
        )
    return values["max_length"] - prompt_length


def _fewest_new_tokens(values: Mapping[str, Any], prompt_length: int) -> int:
    if values["min_new_tokens"] is not None:
        return integer("min_new_tokens", values["min_new_tokens"])
    return max(integer("min_length", values["min_length"]) - prompt_length, 0)


def _stop_strings(value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else listed("stop_strings", value)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise ValueError(f"stop_strings={value!r:.80} must be strings, and none of them empty.")
    return tuple(stops)


def _random_choice(values: Mapping[str, Any]) -> dict[str, Any]:
    choice = {
        "temperature": number("temperature", values["temperature"], 0),
        "top_k": integer("top_k", values["top_k"]),
        "top_p": number("top_p", values["top_p"], 0, 1),
        "min_p": number("min_p", values["min_p"], 0, 1),
    }
    seed = None if values["seed"] is None else integer("seed", values["seed"], -math.inf)
    samples = flag("do_sample", values["do_sample"])
    if not samples or choice["temperature"] < torch.finfo(torch.float32).tiny:
        return {}
    return choice | {"seed": int(torch.randint(2**62, (), device="cpu")) if seed is None else seed}


def _biases(values: Mapping[str, Any], eos: tuple[int, ...], vocab_size: int) -> tuple[Bias, ...]:
    def word(name: str, ids: Any) -> tuple[int, ...]:
        if checked := token_ids(f"A word of {name}", ids, vocab_size):
            return checked
        raise ValueError(f"{name} holds an empty word. Give each word at least one token id.")

    given = values["sequence_bias"]
    pairs = given.items() if isinstance(given, Mapping) else listed("sequence_bias", given)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"sequence_bias={given!r:.80} must hold pairs of token ids and a bias.")
    biases = [
        (word("sequence_bias", ids), bias if bias == -math.inf else number("sequence_bias", bias))
        for ids, bias in pairs
    ]
    bad = [word("bad_words_ids", ids) for ids in listed("bad_words_ids", values["bad_words_ids"])]
    # As in transformers, a bad word cannot keep a sequence from ending.
    banned = [ids for ids in bad if not (len(ids) == 1 and ids[0] in eos)]
    banned += [(i,) for i in token_ids("suppress_tokens", values["suppress_tokens"], vocab_size)]
    return (*biases, *((ids, -math.inf) for ids in banned))
