"""Generation with gated delta nets, against transformers' Qwen3.5."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.cli import main
from mindspeed_mm.inference import InferenceConfig, InferenceEngine, RefusedRequests
from mindspeed_mm.inference.decoder import EngineDecoder, Request, RequestValidationError
from mindspeed_mm.models import from_transformers
from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from mindspeed_mm.parallel import get_parallel_context
from tests.inference import qwen3_5
from tests.inference.helpers import (
    PROMPTS,
    byte_tokenizer,
    complete,
    engine_for,
    reference,
    tiny_model,
    tokens_of,
)
from tests.inference.qwen3_5 import EXPERTS, LINEAR, STATE_BYTES, TOKEN_BYTES
from tests.inference.test_videos import CLIP, answer_to, asks, frames, image, video
from tests.models.oracle import FLOAT64_TOLERANCE, OnlyFloat64, run_in

CLOSE = {"rtol": 0, "atol": FLOAT64_TOLERANCE}
# Prompts go in chunks beside others' decoding, wait for a state, and are preempted.
TIGHT = {"max_batch_size": 3, "max_batch_tokens": 7, "num_blocks": 18}
NO_DRAFTS = "has a recurrent state, from which a rejected draft cannot be taken back"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@torch.no_grad()
def exact_logits(model, ids):
    with OnlyFloat64():
        return model(torch.tensor([ids]), use_cache=False).logits[0]


def answers_of(model):
    """Return transformers' tokens for each prompt, and their log-probabilities."""
    answers = []
    for prompt in PROMPTS:
        output = reference(model, prompt)
        tokens, ids = output.new_tokens, output.sequences[0].tolist()
        logprobs = exact_logits(model, ids[:-1])[-len(tokens) :].log_softmax(-1)
        answers.append((tokens, logprobs[range(len(tokens)), tokens]))
    return answers


def assert_same(results, answers):
    for result, (tokens, logprobs) in zip(results, answers, strict=True):
        assert result.token_ids == tokens
        assert_close(torch.tensor(result.logprobs, dtype=torch.float64), logprobs, **CLOSE)


def delta_nets(engine):
    return [module for module in engine.model.modules() if isinstance(module, GatedDeltaNet)]


@pytest.fixture(scope="module")
def model():
    return qwen3_5.text_model()


@pytest.fixture(scope="module")
def answers(model):
    return answers_of(model)


def _in_a_tight_cache(parallel, model):
    engine = engine_for(model, **TIGHT)
    results = complete(engine)
    assert engine.request_handler.preemptions > 0
    return results


@pytest.mark.parametrize(
    "layout",
    [{}, {"tp": 2}, slow({"tp": 2, "sequence_parallel": False}), slow({"tp": 4})],
    ids=str,
)
def test_chunks_preemption_and_reused_states_give_transformers_answers(model, answers, layout):
    for results in run_in(layout, _in_a_tight_cache, model):
        assert_same(results, answers)


@pytest.mark.parametrize("layout", [{}, slow({"tp": 2, "ep": 2})], ids=str)
def test_with_experts(layout):
    model = qwen3_5.text_model(**EXPERTS)
    answers = answers_of(model)
    for results in run_in(layout, _in_a_tight_cache, model):
        assert_same(results, answers)


@pytest.mark.parametrize(
    ("experts", "layout"), [({}, {}), slow(EXPERTS, {}), slow({}, {"tp": 2})], ids=str
)
def test_images_and_videos(experts, layout):
    model, processor = qwen3_5.vision_model(**experts)
    prompts = [[image(0)], [video(CLIP)], [video(frames(2, 3, 4, 8), 1), image(1)], []]
    expected = [answer_to(model, processor, *parts) for parts in prompts]
    for tokens in run_in(layout, _look, model, processor, [asks(*parts) for parts in prompts]):
        assert tokens == expected


def _look(parallel, model, processor, conversations):
    config = InferenceConfig(max_output_len=12, max_batch_size=3, max_batch_tokens=7)
    engine = InferenceEngine(model, processor, config)
    engine.add_request(prompts=conversations)
    return tokens_of(engine.complete())


def test_a_model_without_attention_needs_memory_for_its_states_alone():
    model = qwen3_5.text_model([LINEAR, LINEAR])
    config = InferenceConfig(cache_bytes=3 * STATE_BYTES, max_batch_tokens=7)
    engine = InferenceEngine(model, byte_tokenizer(), config)
    assert (engine.limits.max_batch_size, engine.limits.max_seq_len) == (3, 256)
    for result in complete(engine, output_logits=True):
        logits = exact_logits(model, result.prompt_token_ids + result.token_ids[:-1])
        assert_close(result.logits, logits[-len(result.token_ids) :], **CLOSE)


def test_no_prefix_is_shared(model, answers):
    engine = engine_for(model)
    results = complete(engine) + complete(engine)
    assert_same(results, answers * 2)
    assert not any(result.cached_tokens for result in results)


def test_samples_of_one_prompt_are_those_that_each_gives_alone(model):
    configs = [{"do_sample": True, "seed": seed, "max_new_tokens": 12} for seed in range(4)]
    engine = engine_for(model, **TIGHT)
    alone = [complete(engine, PROMPTS[0], **config)[0].token_ids for config in configs]
    engine.add_request(prompts=[PROMPTS[0]] * 4, generation_config=configs)
    assert tokens_of(engine.complete()) == alone
    assert len({tuple(tokens) for tokens in alone}) == 4


def test_prompt_logits(model):
    for result in complete(engine_for(model, **TIGHT), output_prompt_logits=True):
        assert_close(result.prompt_logits, exact_logits(model, result.prompt_token_ids), **CLOSE)


def test_a_cancelled_request_leaves_its_state_to_no_other(model, answers):
    engine = engine_for(model, max_batch_size=2, max_output_len=12)
    engine.add_request(prompts=PROMPTS)
    for _ in range(3):
        engine.advance()
    engine.cancel(0)
    engine.cancel(5)  # which still waits
    assert_same(engine.complete(), answers[1:5])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("steps", [1, 6])
def test_a_step_that_fails_between_two_layers_can_be_retried(model, answers, steps, error):
    engine = engine_for(model, **TIGHT, max_output_len=12)
    engine.add_request(prompts=PROMPTS)
    for _ in range(steps):
        engine.advance()
    failing = mock.patch.object(delta_nets(engine)[1], "forward", side_effect=error)
    with failing, pytest.raises(error):
        engine.advance()
    assert_same(engine.complete(), answers)


def test_new_weights_count_even_after_states_of_nan(model, answers):
    engine = engine_for(model)
    weights = copy.deepcopy(engine.model.state_dict())
    for parameter in delta_nets(engine)[0].parameters():
        parameter.data.fill_(torch.nan)
    complete(engine, max_new_tokens=2)
    engine.model.load_state_dict(weights)
    assert_same(complete(engine), answers)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_narrower_dtypes(model, answers, dtype):
    (result,) = complete(engine_for(model, dtype=dtype), PROMPTS[0], max_new_tokens=3)
    assert result.token_ids == answers[0][0][:3]


def test_a_narrower_copy_keeps_in_float32_what_loading_does(model):
    copied = engine_for(from_transformers(model), dtype="bf16").model
    loaded = from_transformers(model, torch.bfloat16)
    assert_close(copied.state_dict(), loaded.state_dict(), rtol=0, atol=0)


# Memory


@pytest.mark.parametrize(
    ("config", "batch"),
    [
        ({}, 10),  # half of the memory
        ({"max_seq_len": 4}, 13),  # more, since the blocks could not use it
        ({"max_seq_len": 160}, 1),  # fewer, since one request needs it
        ({"max_batch_size": 15}, 15),
    ],
)
def test_states_and_blocks_share_the_budget(model, config, batch):
    room, block = 20 * STATE_BYTES, 4 * TOKEN_BYTES
    limits = engine_for(model, cache_bytes=room, **config).limits
    assert limits.max_batch_size == batch
    longest = batch * limits.max_seq_len // 4
    assert limits.num_blocks == min((room - batch * STATE_BYTES) // block, longest)


@pytest.mark.parametrize(("room", "batch"), [(STATE_BYTES, None), (5 * STATE_BYTES, 6)])
def test_states_that_leave_no_room_are_refused(model, room, batch):
    count = batch or 1
    message = f"states take {count * STATE_BYTES} bytes .* max_batch_size={count}. Raise cache_b"
    with pytest.raises(ValueError, match=message):
        engine_for(model, cache_bytes=room, max_batch_size=batch)


# What is refused


def test_an_engine_with_drafts_is_refused(model):
    for target, draft in [(model, "prompt_lookup"), (model, tiny_model()), (tiny_model(), model)]:
        with pytest.raises(ValueError, match=f"Qwen3_5ForCausalLM {NO_DRAFTS}. Leave out the dr"):
            engine_for(target, draft)


@pytest.mark.parametrize(
    "name", ["num_draft_tokens", "num_assistant_tokens", "prompt_lookup_num_tokens"]
)
def test_drafts_are_refused_in_a_request_and_off_in_the_models_settings(model, answers, name):
    ours = from_transformers(model)
    ours.generation_config = {name: 3}
    engine, message = engine_for(ours), f"asks for 3 draft tokens, but the model {NO_DRAFTS}"
    with pytest.raises(RefusedRequests, match=f"{message}. Leave out .*{name}"):
        complete(engine, **{name: 3})
    with pytest.raises(ValueError, match=message):
        engine.complete({name: 3})
    with pytest.raises(ValueError, match=message):
        engine.submit(engine_for(tiny_model()).prepare("a", generation_config={name: 3}))
    (result,) = complete(engine, PROMPTS[5])
    assert (result.token_ids, result.drafted_tokens) == (answers[5][0], 0)


def test_a_layer_without_the_cache_is_refused(model):
    engine = engine_for(model)
    delta_nets(engine)[0].register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"cache": None}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="did not pass the cache to 1 of its GatedDeltaNet"):
        complete(engine)


def test_a_layer_that_runs_twice_is_refused(model):
    engine = engine_for(model)
    first, second = delta_nets(engine)
    second.forward = first.forward
    with pytest.raises(ValueError, match="runs twice in a step"):
        complete(engine)


# Other ways in


def test_the_decoder(model, answers):
    decoder = EngineDecoder(engine_for(model))
    fields = {"max_tokens": np.array([[12]]), "return_log_probs": np.array([[True]])}
    request = Request(np.array([[PROMPTS[0]]]), **fields)
    (response,) = decoder.decode(request)
    assert_close(torch.tensor(response.output_log_probs[0, 0]), answers[0][1].float())
    request.num_draft_tokens = np.array([[2]])
    with pytest.raises(RequestValidationError, match=NO_DRAFTS):
        next(decoder.decode(request, speculative_decoding=True))


def test_the_command(model, answers, tmp_path, capsys):
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    command = ["generate", str(tmp_path), PROMPTS[0], "--raw", "--max-new-tokens=12"]
    try:
        assert main(command) == 0
        text = byte_tokenizer().decode(answers[0][0], skip_special_tokens=True)
        assert capsys.readouterr().out == text + "\n"
        for flag in ("--draft=lookup", "--draft-tokens=2"):
            get_parallel_context().destroy()
            with pytest.raises(SystemExit, match="1"):
                main([*command, flag])
            assert NO_DRAFTS in capsys.readouterr().err
    finally:
        get_parallel_context().destroy()
