"""`token_log_probs`, against a log-softmax of the original model's logits."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.models import from_config, from_pretrained
from tests.models.oracle import Oracle, randomise, run_in
from tests.planning.workloads import CASES
from tests.recorded.test_families import INPUTS

IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2], [0, 0, 3, 5, 8, 9, 0]])
MASK = (IDS != 0).long()
UPSTREAM = torch.randn(2, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 12, "num_attention_heads": 3, "intermediate_size": 7}
    config = transformers.LlamaConfig(**sizes, vocab_size=11, num_hidden_layers=2)
    return Oracle(transformers.LlamaForCausalLM(config), tmp_path_factory)


def written_out(logits, ids):
    return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


@pytest.mark.parametrize(
    ("layout", "tile_tokens", "sharded"),
    [({}, None, False), ({"tp": 2, "cp": 2}, 3, True), ({"cp": 3}, None, False)],
)
def test_values_and_gradients_are_those_of_transformers(llama, layout, tile_tokens, sharded):
    llama.model.zero_grad()
    expected = written_out(llama.model(IDS, MASK).logits, IDS) * MASK[:, 1:] * MASK[:, :-1]
    expected.backward(UPSTREAM)

    def on_rank(parallel, source):
        model = from_pretrained(source)
        model.set_tile_tokens(tile_tokens)
        if sharded:
            parallel.fully_shard(model)
        actual = model.token_log_probs(input_ids=IDS, attention_mask=MASK)
        actual.backward(UPSTREAM)
        parallel.reduce_gradients(model)
        return actual.detach(), full_gradients(model)

    gradients = llama.gradients_by_our_keys(llama.load())
    for actual in run_in(layout, on_rank, llama.folder):
        assert_close(actual, (expected, gradients), rtol=1e-4, atol=1e-4)


def test_labels_choose_the_tokens_and_packed_rows_keep_their_shape(llama):
    model, labels = llama.load(), IDS.masked_fill(IDS > 4, -100)
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 0, 1]])}
    expected = written_out(model(IDS, **packed).logits, IDS) * (labels[:, 1:] != -100)
    assert_close(model.token_log_probs(IDS, labels=labels, **packed), expected)
    assert torch.equal(
        model.token_log_probs(IDS, **packed) == 0, packed["position_ids"][:, 1:] == 0
    )
    embeddings = model.embed_tokens(IDS)
    assert_close(model.token_log_probs(inputs_embeds=embeddings, labels=labels, **packed), expected)
    with pytest.raises(ValueError, match="need input_ids or labels"):
        model.token_log_probs(inputs_embeds=embeddings)


@pytest.mark.parametrize(
    "architecture", ["Idefics3ForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration"]
)
def test_prompts_with_images(architecture):
    model = randomise(from_config(CASES[architecture][0], architecture=architecture)).eval()
    inputs = INPUTS[architecture]
    expected = written_out(model(**inputs).logits, inputs["input_ids"])
    assert_close(model.token_log_probs(**inputs), expected * inputs["attention_mask"][:, 1:])
