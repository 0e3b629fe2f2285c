"""Real weights in float32: the greedy tokens are those of transformers."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from mindspeed_mm.inference import InferenceConfig, InferenceEngine
from mindspeed_mm.models import from_pretrained
from tests.inference.helpers import reference_on, tokens_of
from tests.models.oracle import photograph, run_in

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SETTINGS = {"max_new_tokens": 32, "min_new_tokens": 32}
PROMPTS = [
    "Once",
    "The three laws of motion are",
    "介绍一下北京",
    "def fibonacci(n):\n    '''Return the n-th Fibonacci number, counting from zero.'''\n",
    "Rivers carry rain from the mountains to the sea. On their way they wear down rock, and",
]


@pytest.fixture(scope="module")
def expected():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    return [reference_on(model, each, **SETTINGS).new_tokens for each in inputs]


@pytest.mark.parametrize("tp", [1, 2, 3])
def test_smollm_in_a_cache_that_forces_preemption(expected, tp):
    layout = {"tp": tp, "sequence_parallel": False} if tp > 1 else {}
    assert run_in(layout, _generate) == [expected] * tp


def _generate(parallel):
    config = InferenceConfig(max_batch_size=4, block_size=8, num_blocks=20)
    model, tokenizer = from_pretrained(SMOLLM, torch.float32), AutoTokenizer.from_pretrained(SMOLLM)
    engine = InferenceEngine(model, tokenizer, config)
    engine.add_request(prompts=PROMPTS)
    results = engine.complete(SETTINGS)
    assert engine.request_handler.preemptions > 0
    return tokens_of(results)


def test_smolvlm_describes_a_photograph():
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor, question = AutoProcessor.from_pretrained(SMOLVLM), "Describe this image."
    processor.image_processor.do_image_splitting = False  # one tile, instead of thirteen
    content = [{"type": "image"}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[photograph()], return_tensors="pt")

    engine = InferenceEngine(model, processor, InferenceConfig())
    engine.add_request(prompts=question, images=photograph(), chat=True)
    (result,) = engine.complete(SETTINGS)
    assert result.token_ids == reference_on(model, inputs, **SETTINGS).new_tokens
    assert "cat" in result.text
