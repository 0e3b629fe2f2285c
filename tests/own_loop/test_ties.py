"""A head stays tied to its embedding through everything that replaces parameters."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_state_dict
from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.models.common.vocabulary import VocabParallelEmbedding, VocabParallelHead
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import Oracle
from tests.planning.workloads import CASES

SIZES = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "num_hidden_layers": 1}
IDS = torch.randint(13, (2, 7), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    config = hf.LlamaConfig(**SIZES, vocab_size=13, tie_word_embeddings=True)
    return Oracle(hf.LlamaForCausalLM(config), tmp_path_factory)


def cloned(state):
    return {key: x.clone() for key, x in state.items()}


def assigned(model, state):
    model.load_state_dict(cloned(state), assign=True)
    return model


def assigned_on_meta(model, state):
    return assigned(model.to("meta"), state)


def assigned_without_the_head(model, state):
    """safetensors stores a tied weight once."""
    state = {key: x for key, x in cloned(state).items() if key != "lm_head.weight"}
    model.to("meta").load_state_dict(state, strict=False, assign=True)
    return model


def assigned_to_the_decoder(model, state):
    assigned(model.model, {k[6:]: x for k, x in state.items() if k.startswith("model.")})
    return model


def assigned_to_a_users_model(model, state):
    return assigned(nn.Sequential(model), {f"0.{key}": x for key, x in state.items()})[0]


def filled_after_to_empty(model, state):
    nn.Sequential(model).to("meta").to_empty(device="cpu")
    model.load_state_dict(state)
    return model


def assigned_to_a_copy(model, state):
    weight = model.lm_head.weight
    twin = assigned(copy.deepcopy(model), state)
    assert model.lm_head.weight is model.model.embed_tokens.weight is weight
    return twin


WAYS = [
    assigned,
    assigned_on_meta,
    assigned_without_the_head,
    assigned_to_the_decoder,
    assigned_to_a_users_model,
    filled_after_to_empty,
    assigned_to_a_copy,
]


def logits_after_training(model, reduce=lambda model: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(2):
        model(IDS, labels=IDS).loss.backward()
        reduce(model)
        optimizer.step()
        optimizer.zero_grad()
    return model(IDS).logits.detach()


def test_training_is_that_of_transformers(llama):
    def train(parallel, folder):
        state, results = full_state_dict(from_pretrained(folder)), {}
        for way in WAYS:
            model = way(from_pretrained(folder), state)
            results[way.__name__] = logits_after_training(model, parallel.reduce_gradients)
        return results

    expected = logits_after_training(copy.deepcopy(llama.model))
    for results in run_ranks(train, llama.folder, tp=2):
        assert_close(results, dict.fromkeys(results, expected), rtol=0, atol=1e-4)


def test_fsdp_trains_the_assigned_weight(llama):
    def train(parallel, folder):
        model = parallel.fully_shard(from_pretrained(folder))
        model(IDS, labels=IDS).loss.backward()
        model.zero_grad()
        assigned(model, model.state_dict())
        return logits_after_training(model, parallel.reduce_gradients)

    expected = logits_after_training(copy.deepcopy(llama.model))
    assert_close(run_ranks(train, llama.folder, dp=2), [expected] * 2, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "architecture",
    ["Qwen3ForCausalLM", "Qwen2_5_VLForConditionalGeneration", "SmolVLMForConditionalGeneration"],
)
def test_the_other_families_stay_tied(architecture):
    config = CASES[architecture][0] | {"tie_word_embeddings": True}
    state = from_config(config, architecture=architecture).state_dict()
    model = assigned(from_config(config, architecture=architecture, device="meta"), state)
    assert model.lm_head.weight is model.decoder.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, state["lm_head.weight"])


def own_model():
    embedding = VocabParallelEmbedding(13, 4)
    return nn.Sequential(embedding, VocabParallelHead(4, 13, tied_to=embedding)).double()


@pytest.mark.parametrize("way", [assigned, assigned_on_meta, filled_after_to_empty])
def test_a_users_own_head_gets_both_gradients(way):
    weight = torch.randn(13, 4, dtype=torch.float64, requires_grad=True)
    upstream = torch.randn(2, 7, 13, dtype=torch.float64)
    F.linear(F.embedding(IDS, weight), weight).backward(upstream)
    model = pickle.loads(pickle.dumps(own_model()))
    way(model, {"0.weight": weight.detach(), "1.weight": weight.detach()})(IDS).backward(upstream)
    assert_close([parameter.grad for parameter in model.parameters()], [weight.grad])


def test_a_head_that_was_given_its_own_weight_stays_untied():
    model, state = own_model(), {"0.weight": torch.zeros(13, 4), "1.weight": torch.ones(13, 4)}
    model[1].weight = nn.Parameter(model[1].weight.detach().clone())
    assert_close(assigned_on_meta(model, state).state_dict(), state)


def test_two_values_for_one_weight_warn(llama):
    state = cloned(llama.load().state_dict())
    state["lm_head.weight"] += 1
    with pytest.warns(UserWarning, match=r"lm_head.weight is tied to model.embed_tokens.weight"):
        model = assigned(llama.load(), state)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    untied = from_config(llama.folder, overrides={"tie_word_embeddings": False})
    assert_close(assigned(untied, state).state_dict(), state)


def test_deleting_the_model_frees_the_weight_at_once():
    model = own_model()
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
