"""What a decoding step asks of an NPU and of the other hosts."""

import torch

from mindspeed_mm.inference import InferenceConfig, InferenceEngine
from mindspeed_mm.models import from_config
from tests.dry_run import counting, run_dry

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 64,
    "vocab_size": 100,
    "eos_token_id": 5,
}

QWEN3_5 = LLAMA | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
}


class Letters:
    """A tokenizer that spares the ranks the import of transformers."""

    eos_token_id = None

    def decode(self, tokens, **options):
        return "a" * len(tokens)

    def get_vocab(self):
        return {"a": 0}


def count_step(configs, family=LLAMA, arrivals=0):
    """Count a step in which each config's request decodes, and `arrivals` others start."""
    model = from_config(family, torch.bfloat16).eval()
    engine = InferenceEngine(model, Letters(), InferenceConfig(num_blocks=64))
    prompts = [[1, 2, 3 + i] for i in range(len(configs))]
    engine.add_request(prompts_token_ids=prompts, generation_config=configs)
    engine.advance()
    for i in range(arrivals):
        engine.add_request(prompts_token_ids=[7] * (70 + i))
    with counting() as counts:
        assert len(engine.advance()) == len(configs) + arrivals
    return counts


def every_setting(i):
    return {
        "do_sample": True,
        "seed": i,
        "temperature": 0.5 + i / 100,
        "top_k": i,
        "top_p": 1 - i / 100,
        "min_p": i / 1000,
        "repetition_penalty": 1 + i / 100,
        "presence_penalty": i / 100,
        "no_repeat_ngram_size": i % 3,
        "sequence_bias": [[[i], 1.0]],
        "output_logits": i % 2 == 0,
        "output_scores": i % 3 == 0,
    }


def test_sampling_adds_a_kernel_a_request_and_no_wait():
    def program(parallel):
        batches = [{}], [{"do_sample": True}] * 2, [every_setting(i) for i in range(48)]
        return [count_step(configs) for configs in batches]

    [(greedy, two, many)] = run_dry(program)
    assert len(many.kernels) <= len(two.kernels) + 48
    assert len(many.device_waits) == len(two.device_waits) == len(greedy.device_waits) == 1
    assert many.fallbacks == []


def test_tensor_parallel_hosts_exchange_one_message_a_step():
    for counts in run_dry(lambda parallel: count_step([every_setting(1)]), tp=2):
        assert len(counts.host_messages) == 1
        assert counts.collectives.count("HcclBroadcast") == 1


def test_recurrent_states_add_no_wait_and_no_kernel_for_a_request():
    def program(parallel):
        steps = [(2, 0), (40, 0), (2, 2), (40, 2)]
        recurrent = [count_step([{}] * count, QWEN3_5, arrivals) for count, arrivals in steps]
        return count_step([{}] * 2), recurrent

    for llama, (two, many, two_mixed, many_mixed) in run_dry(program, tp=2):
        assert len(many.kernels) == len(two.kernels)
        assert len(many_mixed.kernels) == len(two_mixed.kernels)
        for counts in (two, many, two_mixed, many_mixed):
            assert len(counts.device_waits) == len(llama.device_waits)
            assert len(counts.blocking_copies) == len(llama.blocking_copies)
            assert len(counts.host_messages) == 1
            assert counts.fallbacks == []
