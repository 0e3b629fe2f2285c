"""`from_pretrained(device="meta")`, `fully_shard`, `materialize`."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from mindspeed_mm.checkpoint import full_state_dict
from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.models.common.lora import add_lora
from mindspeed_mm.models.registry import architectures
from mindspeed_mm.parallel import get_parallel_context
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import Oracle, randomise
from tests.planning.workloads import CASES
from tests.recorded.test_families import INPUTS

SIZES = {"hidden_size": 12, "num_attention_heads": 3, "intermediate_size": 7}
IDS = torch.tensor([[3, 1, 4, 1, 5]])
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    options = {"num_hidden_layers": 2, "vocab_size": 11, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**SIZES, **options, num_key_value_heads=1)
    return Oracle(transformers.LlamaForCausalLM(config), tmp_path_factory)


def test_each_rank_reads_its_own_slices_and_the_export_is_the_original(llama, tmp_path):
    def on_rank(parallel, source):
        model = from_pretrained(source, device="meta")
        add_lora(model, targets=["q_proj", "down_proj"])
        assert all(parameter.is_meta for parameter in model.parameters())
        parallel.materialize(parallel.fully_shard(model))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.model.layers[0].mlp.net[2].adapter.down.full_tensor().std() > 0.01
        model.save_pretrained(tmp_path)
        return model(IDS).logits.detach()

    assert_close(run_ranks(on_rank, llama.folder, tp=2, cp=2), [llama.model(IDS).logits] * 4)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(exported.state_dict(), llama.model.state_dict(), **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", architectures())
def test_every_family(architecture, tmp_path):
    original = randomise(from_config(CASES[architecture][0], architecture=architecture)).eval()
    original.save_pretrained(tmp_path)
    inputs = INPUTS[architecture]

    def on_rank(parallel):
        model = from_pretrained(tmp_path, device="meta")
        parallel.materialize(parallel.fully_shard(model))
        return full_state_dict(model), model(**inputs)[0].detach()

    state, output = run_ranks(on_rank, tp=2, cp=2)[0]
    assert_close(state, dict(original.state_dict()), **EXACT)
    assert_close(output, original(**inputs)[0], rtol=1e-4, atol=1e-4)


def test_inside_a_model_of_the_users_and_beside_a_copy(llama):
    parallel, tower = get_parallel_context(), from_pretrained(llama.folder, device="meta")
    reference = copy.deepcopy(tower)
    with pytest.raises(ValueError, match="only a part of the model"):
        parallel.materialize(tower.model)
    with pytest.raises(RuntimeError, match=r"Call parallel\.materialize"):
        tower(IDS)
    tower.value_head = nn.Linear(12, 1, device="meta")
    model = parallel.materialize(nn.ModuleList([tower, nn.Linear(3, 300, device="meta")]))
    for each in (model[0], parallel.materialize(reference)):
        assert_close(each(IDS).logits, llama.model(IDS).logits)
    assert 0.1 < model[1].weight.std() < 1 and 0 < tower.value_head.weight.abs().max() < 1


def test_a_block_keeps_its_weights_when_another_is_removed(llama):
    model = from_pretrained(llama.folder, device="meta")
    del model.model.layers[0]
    kept = get_parallel_context().materialize(model).model.layers[0]
    assert_close(kept.state_dict(), llama.load().model.layers[1].state_dict(), **EXACT)


def test_a_fresh_classifier_and_a_file_that_does_not_fit(tmp_path):
    config = transformers.ViTConfig(**SIZES, num_hidden_layers=1, image_size=8, patch_size=4)
    randomise(transformers.ViTForImageClassification(config)).save_pretrained(tmp_path)
    options = {"overrides": {"num_labels": 5}}
    with pytest.raises(ValueError, match=r"classifier\.weight is \[2, 12\]"):
        from_pretrained(tmp_path, device="meta", **options)
    states = []
    for device in ("cpu", "meta"):
        torch.manual_seed(2)
        model = from_pretrained(tmp_path, device=device, reinitialize="classifier", **options)
        if device == "meta":
            get_parallel_context().materialize(model)
        states.append(model.state_dict())
    assert_close(*states, **EXACT)
