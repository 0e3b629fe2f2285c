"""Greedy generation against transformers, however the engine batches, caches and shards."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from transformers import GenerationConfig, Qwen2ForCausalLM, Qwen3ForCausalLM

from mindspeed_mm.inference import InferenceConfig, InferenceEngine
from mindspeed_mm.models import from_transformers
from mindspeed_mm.models.common.lora import add_lora, merge_lora
from mindspeed_mm.testing import run_ranks
from tests.inference.helpers import (
    PROMPTS,
    byte_tokenizer,
    complete,
    engine_for,
    reference,
    reference_tokens,
    similar_model,
    tiny_model,
    tokens_of,
)
from tests.stand_ins import stand_in

CRAMPED = {"num_blocks": 24, "max_batch_size": 4, "max_batch_tokens": 19}


def test_a_random_llama_with_chinese_prompts():
    sizes = {"vocab_size": 50000, "hidden_size": 512, "intermediate_size": 1536}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    model = tiny_model(**sizes, **heads, num_hidden_layers=4, initializer_range=0.02)
    tokenizer, prompts = byte_tokenizer(), ["介绍一下今天的北京,", "介绍一下武汉,"]
    outputs = [reference(model, prompt, max_new_tokens=32) for prompt in prompts]

    engine = InferenceEngine(model, tokenizer, InferenceConfig(max_output_len=32), verbose=True)
    engine.add_request(prompts=prompts)
    assert engine.request_handler._has_waiting()
    results = engine.complete(GenerationConfig(do_sample=False))
    assert tokens_of(results) == [output.new_tokens for output in outputs]
    assert [len(result.token_ids) for result in results] == [32, 32]


@pytest.mark.parametrize(
    "config", [{}, {"max_batch_size": 1}, {"max_batch_tokens": 5, "block_size": 3}, CRAMPED]
)
def test_any_schedule_gives_transformers_tokens(model, expected, config):
    engine = engine_for(model, **config)
    assert tokens_of(complete(engine, max_new_tokens=32)) == expected
    scheduler = engine.request_handler
    assert (scheduler.preemptions > 0) == (config is CRAMPED)
    assert scheduler.blocks.num_free == engine.limits.num_blocks


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            Qwen2ForCausalLM,
            {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
        ),
        (Qwen3ForCausalLM, {"head_dim": 16, "tie_word_embeddings": True}),
    ],
)
def test_other_families(family, options):
    model = tiny_model(family, **options)
    assert tokens_of(complete(engine_for(model, **CRAMPED))) == reference_tokens(model)


@pytest.mark.parametrize(("tp", "sequence_parallel"), [(2, True), (4, False)])
def test_tensor_parallel_ranks_return_transformers_tokens(model, expected, tp, sequence_parallel):
    """On two ranks a KV head is shared and the groups are uneven; on four, heads are 2, 2, 1, 1."""
    ranks = run_ranks(_complete_cramped, model, tp=tp, sequence_parallel=sequence_parallel)
    assert tokens_of(ranks[0]) == [tokens[:10] for tokens in expected]
    assert all(results == ranks[0] for results in ranks)


def _complete_cramped(parallel, model):
    return complete(engine_for(model, **CRAMPED), max_new_tokens=10)


def test_a_rank_without_heads_and_ranks_with_different_seeds():
    model = tiny_model(num_attention_heads=2, num_key_value_heads=1)
    ranks = run_ranks(_sample_unseeded, model, similar_model(model), tp=3)
    assert ranks[0] == ranks[1] == ranks[2]
    torch.manual_seed(0)
    engine = engine_for(model)
    torch.manual_seed(0)
    assert tokens_of(ranks[0]) == tokens_of(complete(engine, PROMPTS[:2], do_sample=True))


def _sample_unseeded(parallel, model, draft):
    engine = engine_for(model, draft)
    torch.manual_seed(parallel.tp_rank)
    return complete(engine, PROMPTS[:2], do_sample=True)


def test_replicas_serve_their_own_requests(model, expected):
    ranks = run_ranks(_serve_own, model, dp=2)
    assert ranks == [[expected[0][:3]], [expected[1][:8]]]


def _serve_own(parallel, model):
    rank = parallel.dp_rank
    return tokens_of(complete(engine_for(model), PROMPTS[rank], max_new_tokens=3 + 5 * rank))


def test_context_parallelism_is_refused(model):
    with pytest.raises(ValueError, match="neither context nor pipeline"):
        run_ranks(_complete_cramped, model, cp=2)


def test_on_the_npu_stand_in():
    model = tiny_model(head_dim=64).to(torch.float16)
    prompt = PROMPTS[2] * 3
    (plain,) = complete(engine_for(model), prompt, max_new_tokens=3, output_logits=True)
    with stand_in("npu") as calls:
        engine = engine_for(model, block_size=None, max_batch_size=2)
        (result,) = complete(engine, prompt, max_new_tokens=3, output_logits=True)
    assert engine.limits.block_size == 128
    assert sum(call.op == "npu_fused_infer_attention_score" for call in calls) >= 2 * 2
    assert_close(result.logits, plain.logits, atol=0.05, rtol=0)


def test_on_the_cuda_stand_in():
    model = tiny_model().to(torch.float16)
    plain = complete(engine_for(model), max_new_tokens=2, output_logits=True)
    with stand_in("cuda") as calls:
        engine = engine_for(model, block_size=None, max_batch_size=8)
        results = complete(engine, max_new_tokens=2, output_logits=True)
    assert sum(call.op == "_flash_attention_forward" for call in calls) == 2 * 2
    assert_close([r.logits for r in results], [r.logits for r in plain], atol=0.05, rtol=0)


def test_texts_come_in_submission_order_and_steps_return_what_ended(model, expected):
    tokenizer, lengths = byte_tokenizer(), [9, 2, 5]
    texts = [
        tokenizer.decode(tokenizer.encode(prompt) + tokens[:length], skip_special_tokens=True)
        for prompt, tokens, length in zip(PROMPTS, expected, lengths, strict=False)
    ]
    engine, configs = engine_for(model), [{"max_new_tokens": n} for n in lengths]
    engine.add_request([7, "b", 0], PROMPTS[:3], generation_config=configs)
    assert engine.generate() == texts
    engine.add_request(request_ids=[7, "b", 0], prompts=PROMPTS[:3], generation_config=configs)
    steps = [engine.step() for _ in range(10)]
    assert steps == [[], [texts[1]], [], [], [texts[2]], [], [], [], [texts[0]], []]
    assert engine.generate() == []


@pytest.mark.parametrize("length", [2, 9])
def test_settings_given_after_some_steps_apply_from_the_first_token(model, length):
    engine, settings = engine_for(model), {"max_new_tokens": length, "repetition_penalty": 0.2}
    engine.add_request(prompts=PROMPTS[:2])
    for _ in range(5):
        engine.step()
    results = engine.complete(settings | {"output_logits": True})
    assert tokens_of(results) == reference_tokens(model, PROMPTS[:2], **settings)
    assert [len(result.logits) for result in results] == [length] * 2
    assert engine.request_handler.blocks.num_free == engine.limits.num_blocks


def test_updates_add_up_to_the_result_and_a_cancelled_request_frees_its_blocks(model, expected):
    engine = engine_for(model, max_batch_size=2, max_output_len=8)
    requests = [pickle.loads(pickle.dumps(engine.prepare(prompt))) for prompt in PROMPTS[:3]]
    kept, running, waiting = (engine.submit(request) for request in requests)
    updates = engine.advance() + engine.advance()
    partial = engine.cancel(running)
    assert (partial.token_ids, partial.finish_reason) == (expected[1][:2], "cancelled")
    assert engine.cancel(waiting).token_ids == []
    assert engine.cancel(running) is None
    while engine.has_unfinished():
        updates += engine.advance()
    *early, last = own = [update for update in updates if update.request_id == kept]
    assert [token for update in own for token in update.token_ids] == expected[0][:8]
    assert "".join(update.text for update in own) == last.result.text
    assert PROMPTS[0] + last.result.text == last.result.full_text
    assert [update.finish_reason for update in own] == [None] * len(early) + ["length"]
    assert engine.request_handler.blocks.num_free == engine.limits.num_blocks


@pytest.mark.parametrize("share", [True, False])
def test_a_shared_prefix_is_computed_once(model, expected, share):
    engine = engine_for(model, share_prefixes=share)
    (first,) = complete(engine, PROMPTS[0])
    (second,) = complete(engine, PROMPTS[4], max_new_tokens=32)
    assert second.cached_tokens == (len(first.prompt_token_ids) // 4 * 4 if share else 0)
    assert second.token_ids == expected[4]


def test_generating_between_training_steps_uses_the_new_weights(expected):
    theirs = tiny_model(attention_dropout=0.5)
    ours = from_transformers(theirs).train()
    engine, optimizer = engine_for(ours), torch.optim.AdamW(ours.parameters(), 0.05, fused=True)
    assert tokens_of(complete(engine, PROMPTS[2])) == [expected[2][:12]]
    assert all(module.training for module in ours.modules())
    ids = torch.arange(20)[None]
    ours.eval()(ids, labels=ids).loss.backward()
    optimizer.step()
    (result,) = complete(engine, PROMPTS[2])
    assert result.cached_tokens == 0
    assert [result.token_ids] == tokens_of(complete(engine_for(ours), PROMPTS[2]))
    assert result.token_ids != expected[2][:12]


def test_a_wrapped_model_shares_its_weights(model):
    ours = from_transformers(model)
    compiled, ddp = torch.compile(ours, backend="eager"), ours.parallel.ddp
    for wrapped in (ddp(ours), compiled, torch.compile(ddp(ours), backend="eager")):
        assert engine_for(wrapped).model is ours


def test_the_callers_model_and_tokenizer_stay_as_they_are(model):
    ours, tokenizer = from_transformers(model), copy.deepcopy(byte_tokenizer())
    tokenizer.backend_tokenizer.enable_truncation(3)
    before = copy.deepcopy(ours.state_dict()), tokenizer.backend_tokenizer.to_str()
    engine = InferenceEngine(ours, tokenizer, InferenceConfig(dtype="bf16"))
    (result,) = complete(engine, PROMPTS[2])
    assert engine.model.dtype == torch.bfloat16
    assert len(result.prompt_token_ids) > 3
    assert_close(ours.state_dict(), before[0], atol=0, rtol=0)
    assert (tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token) == (before[1], None)


def test_a_failed_step_loses_nothing(model, expected):
    engine = engine_for(model, max_output_len=6)
    engine.add_request(prompts=PROMPTS)
    engine.step()
    hook = engine.model.decoder.layers[1].register_forward_hook(lambda *_: 1 / 0)
    with hook, pytest.raises(ZeroDivisionError):
        engine.step()
    assert tokens_of(engine.complete()) == [tokens[:6] for tokens in expected]


@pytest.mark.parametrize("way", ["complete", "advance", "cancel"])
def test_a_failed_run_keeps_the_results_that_it_had(model, expected, way):
    engine, left = engine_for(model), iter([2, 1, 0])
    engine.add_request([0, 1], PROMPTS[:2], generation_config=[None, {"max_new_tokens": 1}])
    hook = engine.model.decoder.norm.register_forward_hook(lambda *_: 1 / next(left) and None)
    with hook, pytest.raises(ZeroDivisionError):
        engine.complete({"max_new_tokens": 5})
    wanted = [expected[0][:5], expected[1][:1]]
    if way != "complete":
        early = engine.cancel(1) if way == "cancel" else engine.advance()[0].result
        assert (early.token_ids, early.finish_reason) == (wanted.pop(), "length")
    assert tokens_of(engine.complete({"max_new_tokens": 5})) == wanted
    assert not engine.has_unfinished()


def test_packed_weights_give_the_same_tokens_and_follow_an_edit():
    theirs = tiny_model(hidden_size=264, intermediate_size=256, num_hidden_layers=1)
    theirs = theirs.bfloat16().float()
    theirs.model.rotary_emb = type(theirs.model.rotary_emb)(theirs.config)  # undo its rounding
    engine = engine_for(theirs)
    assert tokens_of(complete(engine)) == reference_tokens(theirs)
    for model in (theirs, engine.model):
        model.lm_head.weight.data[100:200] *= 2
    assert tokens_of(complete(engine)) == reference_tokens(theirs)


def test_adapters_take_part(model, expected):
    ours = from_transformers(model)
    add_lora(ours, 2, targets=["proj_qkv", "proj_out"])
    for parameter in ours.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    adapted = tokens_of(complete(engine_for(ours), PROMPTS[2]))
    merge_lora(ours)
    assert adapted == tokens_of(complete(engine_for(ours), PROMPTS[2])) != [expected[2][:12]]
