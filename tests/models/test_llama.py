import pytest
import torch
import transformers as hf
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from transformers import LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM

from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.models.common.tiles import set_tile_tokens
from mindspeed_mm.testing import run_ranks
from tests.models.cache import GrowingCache
from tests.models.oracle import Oracle, assert_pretrained_matches, layouts

SIZES = {
    "vocab_size": 37,
    "hidden_size": 36,
    "intermediate_size": 23,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
FAMILIES = {
    LlamaForCausalLM: {"tie_word_embeddings": True, "rope_parameters": LLAMA3, "mlp_bias": True},
    Qwen2ForCausalLM: WINDOWS,
    Qwen3ForCausalLM: {"head_dim": 8, "rope_parameters": STRETCHED | {"rope_type": "yarn"}},
}

IDS = torch.randint(37, (3, 11), generator=torch.Generator().manual_seed(0))
# A full row, one that is padded on the left and one that is padded on the right.
REAL = torch.tensor([[1] * 11, [0] * 4 + [1] * 7, [1] * 5 + [0] * 6])
PADDED = {"input_ids": IDS * REAL, "attention_mask": REAL}
LABELS = IDS.masked_fill(REAL == 0, -100)


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    return {
        family: Oracle(family(family.config_class(**SIZES, **options)), tmp_path_factory)
        for family, options in FAMILIES.items()
    }


@pytest.fixture(params=FAMILIES, ids=["llama", "qwen2", "qwen3"])
def tiny(request, oracles):
    return oracles[request.param]


@pytest.fixture
def llama(oracles):
    return oracles[LlamaForCausalLM]


@layouts
def test_logits_of_a_padded_batch_match_transformers(tiny, layout):
    tiny.assert_matches(layout, keep=REAL.bool(), **PADDED)


@layouts
def test_the_loss_matches_transformers(llama, layout):
    llama.assert_matches(layout, **PADDED, labels=LABELS)


JUMPS = torch.tensor([[*range(7), 0, *range(3)], list(range(11)), [*range(2), *range(9)]])
BANDED = torch.ones(11, 11).tril().triu(-3).bool().expand(3, 1, 11, 11)
CALLS = {
    "no_mask": {"input_ids": IDS},
    "two_tokens": {"input_ids": IDS[:, :2], "labels": IDS[:, :2]},
    "embeddings": {
        "inputs_embeds": IDS[..., None].mul(torch.arange(36)).sin(),
        "logits_to_keep": 2,
    },
    "chosen_logits": {"input_ids": IDS, "logits_to_keep": torch.tensor([7, 0])},
    "own_positions": PADDED | {"position_ids": REAL.cumsum(1), "labels": LABELS},
    "summed_loss": {"input_ids": IDS, "labels": LABELS, "num_items_in_batch": 50},
    # transformers tells documents apart only where it keeps no cache, as in training.
    "packed": {"input_ids": IDS, "position_ids": JUMPS},
    "packed_alike": {"input_ids": IDS, "position_ids": JUMPS[:1], "labels": IDS},
    "mask_4d": {"input_ids": IDS, "attention_mask": BANDED},
}


@pytest.mark.parametrize("inputs", CALLS.values(), ids=CALLS)
def test_other_calls_match_transformers(llama, inputs, monkeypatch):
    monkeypatch.setattr(llama.model.config, "use_cache", False)
    llama.assert_matches({"tp": 2, "cp": 2}, **inputs)


def test_tensor_parallelism_without_sequence_parallelism(tiny):
    tiny.assert_matches({"tp": 2, "sequence_parallel": False}, **PADDED, labels=LABELS)


def test_golden(tiny, golden):
    tiny.assert_golden(golden, input_ids=IDS)


def test_transformers_loads_the_export(tiny, tmp_path):
    tiny.assert_round_trip(tmp_path, input_ids=IDS)


def test_tiles_leave_the_loss_as_it_is(llama):
    model = llama.load()
    set_tile_tokens(model, 5)
    assert_close(model(**PADDED, labels=LABELS).loss, llama.model(**PADDED, labels=LABELS).loss)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_decoding_with_a_cache_gives_the_logits_of_one_pass(llama, sequence_parallel):
    @torch.no_grad()
    def decode(parallel, folder):
        model, cache = from_pretrained(folder), GrowingCache()
        steps = torch.arange(11).split([8, 1, 2])
        hidden = [model.decode(model.embed_tokens(IDS[0, at]), at, cache) for at in steps]
        return model.logits(torch.cat(hidden))

    for logits in run_ranks(decode, llama.folder, tp=2, sequence_parallel=sequence_parallel):
        assert_close(logits, llama.model(IDS).logits[0], atol=1e-4, rtol=0)


def test_the_older_spelling_of_rope_options_means_the_same(llama):
    older = {"rope_parameters": None, "rope_theta": 10000, "rope_scaling": LLAMA3}
    assert torch.equal(llama.load(overrides=older)(IDS).logits, llama.load()(IDS).logits)


def test_a_rope_option_is_never_lost_between_the_spellings(llama):
    def options(**overrides):
        config = llama.model.config.to_dict() | {"rope_parameters": {"rope_theta": 500.0}}
        return from_config(config, device="meta", overrides=overrides).config.rope_options()

    linear = {"rope_type": "linear", "factor": 2.0}
    expected = {"theta": 500.0, "scaling": linear}
    assert options(rope_parameters=linear) == expected
    assert options(rope_theta=500, rope_scaling=linear) == expected
    assert options(rope_theta=500, rope_scaling=linear, rope_parameters=linear) == expected
    for conflict in (
        {"rope_theta": 7},
        {"rope_scaling": linear},
        {"rope_theta": 500, "rope_scaling": linear, "rope_parameters": linear | {"factor": 4}},
    ):
        with pytest.raises(ValueError, match="contradicts the older spelling"):
            options(**conflict)


def test_a_training_step_needs_no_values(llama):
    with FakeTensorMode() as mode:
        ids = mode.from_tensor(IDS)
        model = from_config(llama.folder)
        model(ids, labels=ids).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "exactly one of input_ids and inputs_embeds"),
        ({"input_ids": IDS[:, :0]}, "no tokens"),
        ({"input_ids": IDS[:0]}, "no tokens"),
        ({"input_ids": IDS + 1}, "include 37, but the vocabulary runs from 0 to 36"),
        ({"input_ids": IDS, "labels": IDS[:, 1:]}, r"labels has the shape \[3, 10\]"),
        ({"input_ids": IDS, "labels": IDS, "logits_to_keep": 1}, "Leave out logits_to_keep"),
        ({"input_ids": IDS, "attention_mask": BANDED.mT}, "shows a query a later key"),
    ],
)
def test_a_wrong_call_raises_on_every_rank(llama, inputs, message):
    def call(parallel, folder):
        with pytest.raises(ValueError, match=message):
            from_pretrained(folder)(**inputs)

    run_ranks(call, llama.folder, cp=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not implemented"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"use_sliding_window": False}, "needs use_sliding_window=true"),
    ],
)
def test_an_option_that_is_not_implemented_is_named(oracles, options, message):
    with pytest.raises(ValueError, match=message):
        oracles[Qwen2ForCausalLM].load(overrides=options)


@pytest.mark.slow
def test_smollm2_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["The capital of France is Paris, and the capital of Japan is", "Water boils at"]
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    oracle = LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_pretrained_matches(name, oracle, keep=inputs.attention_mask.bool(), **inputs)
