"""Qwen3-MoE, and what every decoder with experts does with its router's loss."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from mindspeed_mm import checkpoint
from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.models.common.moe import MixtureOfExperts
from mindspeed_mm.models.llama.planning import shallow_decoder
from mindspeed_mm.random import set_random_seed
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import MAX_NORM, Oracle, layouts

slow = pytest.mark.slow

EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 11,
    "mlp_only_layers": [1],
    "router_aux_loss_coef": 0.7,
}
SIZES = EXPERTS | {
    "vocab_size": 37,
    "hidden_size": 20,
    "intermediate_size": 23,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "use_cache": False,  # or transformers would not tell documents apart
}
BALANCED = {"output_router_logits": True}
# With the wrapper of `assert_step_matches`. Without dp, there is one batch.
STEPS = [
    ({"tp": 2, "cp": 2, "ep": 4}, None),
    ({"tp": 2, "ep": 2, "sequence_parallel": False}, None),
    ({"dp": 2, "cp": 2, "ep": 2}, None),
    ({"dp": 2, "cp": 2, "ep": 4}, "fsdp"),
    ({"dp": 2, "cp": 2, "ep": 2}, "meta"),
]


def original(**options):
    config = hf.Qwen3MoeConfig(**SIZES | options, experts_implementation="eager")
    return hf.Qwen3MoeForCausalLM(config)


def labelled(rows):
    """In `rows`, 0 is padding."""
    ids = torch.tensor(rows)
    real = ids != 0
    labels = ids.where(real & real.roll(1, 1), -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


PADDED = labelled([[5, 9, 2, 31, 7, 7, 12, 3, 25], [0, 0, 4, 18, 6, 36, 1, 0, 0]])
SHORTER = labelled([[8, 3, 20, 11, 13, 2, 9], [14, 6, 6, 29, 1, 17, 22]])  # as many labels
IDS, MASK = PADDED["input_ids"], PADDED["attention_mask"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Oracle(original(norm_topk_prob=True), tmp_path_factory)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return Oracle.in_float64(original, tmp_path_factory)


def assert_step(oracle, layout, wrapper, batches, folder):
    layout = dict(layout)
    batches = [batch | BALANCED for batch in batches[: layout.pop("dp", 1)]]
    oracle.assert_step_matches(layout | {"timeout": 120}, folder, *batches, wrapper=wrapper)


@pytest.mark.parametrize("balanced", [False, True])
def test_the_loss_of_a_padded_batch_matches_transformers(exact, balanced):
    exact.assert_matches({}, **PADDED, output_router_logits=balanced)


def test_a_step_with_experts_across_replicas(exact, tmp_path):
    assert_step(exact, {"dp": 2, "cp": 2, "ep": 4}, None, [PADDED, SHORTER], tmp_path)


@slow
@pytest.mark.parametrize("precision", ["tiny", "exact"])
@pytest.mark.parametrize(("layout", "wrapper"), STEPS, ids=str)
def test_transformers_reads_back_its_own_step(request, precision, layout, wrapper, tmp_path):
    assert_step(request.getfixturevalue(precision), layout, wrapper, [PADDED, SHORTER], tmp_path)


@slow
@layouts
def test_without_labels_the_routers_loss_stands_beside_the_logits(exact, layout):
    exact.assert_matches(layout, keep=MASK.bool(), input_ids=IDS, attention_mask=MASK, **BALANCED)


DOCUMENTS = torch.tensor([[0, 1, 2, 3, 0, 1, 2], [0, 1, 0, 1, 2, 3, 4]])
CALLS = {
    "packed": SHORTER | {"attention_mask": None, "position_ids": DOCUMENTS},
    "num_items_in_batch": PADDED | {"num_items_in_batch": 40},
}


@pytest.mark.parametrize("inputs", CALLS.values(), ids=CALLS)
def test_other_calls_match_transformers(exact, inputs):
    exact.assert_matches({}, **inputs, **BALANCED)


CONFIGS = {
    "every_second_layer": {"decoder_sparse_step": 2, "mlp_only_layers": [], "num_hidden_layers": 4},
    "loss_in_the_config": BALANCED,
    "windows": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2},
    "biases_and_a_tie": {"attention_bias": True, "tie_word_embeddings": True, "hidden_act": "gelu"},
    "all_experts": {"num_experts_per_tok": 7},
    "no_experts": {"num_experts": 0},
}


@pytest.mark.parametrize("options", CONFIGS.values(), ids=CONFIGS)
def test_other_configs_match_transformers(options, tmp_path_factory):
    Oracle(original(**options), tmp_path_factory).assert_matches({}, **PADDED)


def test_padding_is_left_out_of_packed_rows_and_under_a_4d_mask(exact):
    model = exact.load(overrides=BALANCED)
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3], [0, 0, 0, 1, 2, 3, 4, 5, 6]])
    apart = labelled([[5, 9, 2, 31, 7], [7, 12, 3, 25, 0], [4, 18, 6, 36, 1]])
    assert_close(model(IDS, MASK, positions).aux_loss, model(**apart).aux_loss)

    visible = torch.ones(9, 9).tril().bool() & MASK.bool()[:, None, None]
    additive = torch.zeros(visible.shape).double().masked_fill(~visible, -1e30)
    for mask in (visible, additive):
        assert_close(model(IDS, mask).aux_loss, model(IDS, MASK).aux_loss)


def test_the_keyword_decides_over_the_config(tiny):
    plain, balanced = tiny.load(), tiny.load(overrides=BALANCED)
    (loss,) = without = balanced(**PADDED, output_router_logits=False)
    total, aux_loss = balanced(**PADDED)
    assert without.aux_loss is None and loss == plain(**PADDED).loss
    assert_close(total, loss + 0.7 * aux_loss)


def test_log_probs_bring_the_routers_loss_only_if_the_call_asks(tiny):
    model = tiny.load(overrides=BALANCED)
    (expected,) = model(**PADDED, return_log_probs=True)
    assert torch.equal(model.token_log_probs(**PADDED), expected)
    both = model(**PADDED, return_log_probs=True, **BALANCED)
    assert_close(both, (expected, model(**PADDED).aux_loss))
    with pytest.raises(ValueError, match="return_log_probs=True and output_router_logits=True"):
        model.token_log_probs(**PADDED, **BALANCED)


def test_tiles_and_recomputation_change_nothing(tiny):
    tiny.assert_recomputes(**PADDED, **BALANCED)
    model = tiny.load(overrides=BALANCED)
    expected = model(**PADDED)
    model.set_tile_tokens(4)
    assert_close(model(**PADDED), expected)


def test_a_model_without_experts_has_no_routers_loss():
    sizes = {name: size for name, size in SIZES.items() if name not in EXPERTS}
    for config in ({"model_type": "qwen3"}, {"model_type": "qwen3_moe", "num_experts": 0}):
        with pytest.raises(ValueError, match=r"no layer of this Qwen3\w+ has experts"):
            from_config(sizes | config)(IDS, **BALANCED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_local_experts": 8}, "num_experts=7 contradicts.*num_local_experts=8"),
        ({"num_experts_per_tok": 8}, "num_experts_per_tok=8 must be from 1 to num_experts=7"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ({"shared_expert_intermediate_size": 9}, "shared_expert_intermediate_size=9 is not"),
    ],
)
def test_a_config_that_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        from_config(SIZES | options | {"model_type": "qwen3_moe"})


@pytest.mark.filterwarnings("error")
def test_the_keys_of_released_configs_are_known():
    released = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "max_window_layers": 48,
        "qkv_bias": False,
        "rope_scaling": None,
        "rope_theta": 1000000.0,
        "shared_expert_intermediate_size": 0,
        "sliding_window": None,
        "torch_dtype": "bfloat16",
        "use_qk_norm": True,
        "use_sliding_window": False,
    }
    assert from_config(SIZES | released, device="meta").config.num_experts == 7


@slow
def test_the_default_config_has_the_weights_of_transformers():
    with torch.device("meta"):
        theirs = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig())
    ours = from_config({"model_type": "qwen3_moe"}, device="meta")
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()


def test_dense_and_sparse_layers_are_kinds_of_their_own(tiny):
    config = tiny.load().config.from_dict(
        SIZES | {"num_hidden_layers": 9, "decoder_sparse_step": 2}
    )
    small, repeats = shallow_decoder(config)
    assert [*map(small.is_sparse, range(3))] == [False, True, False] and repeats == [5, 3, 1]
    assert shallow_decoder(config, kept=2)[1] == [1, 1, 3, 3, 1]


def _train(parallel, source, steps, load=None, save=None):
    model = from_pretrained(source, overrides=BALANCED).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    if load is not None:
        checkpoint.load(load, model, optimizer)
    for step in steps:
        model(**[PADDED, SHORTER][(step + parallel.dp_rank) % 2]).loss.backward()
        parallel.clip_grad_norm_(model, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    if save is not None:
        checkpoint.save(save, model, optimizer)
    return checkpoint.full_state_dict(model)


@slow
def test_a_run_saved_at_ep_4_resumes_at_ep_2(exact, tmp_path):
    unbroken = run_ranks(_train, exact.folder, range(4), dp=2)[0]
    halfway = run_ranks(_train, exact.folder, range(2), None, tmp_path, dp=2, cp=2, ep=4)[0]
    resumed = run_ranks(_train, exact.folder, range(2, 4), tmp_path, dp=2, tp=2, ep=2)[0]
    assert_close(resumed, unbroken, rtol=1e-8, atol=1e-8)
    assert not any(torch.allclose(halfway[key], x) for key, x in unbroken.items())


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def _logits_with_copied_experts(parallel, inputs):
    """Qwen3 would normalise queries and keys, so the mixtures go into the Llama itself."""
    model = from_pretrained(SMOLLM2, torch.float32)
    sizes = model.config.hidden_size, model.config.intermediate_size
    set_random_seed(0)
    for layer in model.decoder.layers:
        dense = checkpoint.full_state_dict(layer.mlp)
        up, gate = dense["net.0.proj.weight"].chunk(2)
        layer.mlp = MixtureOfExperts(*sizes, num_experts=4, top_k=2)
        layer.mlp.experts.gate_up_proj.copy_(torch.cat([gate, up]))
        layer.mlp.experts.down_proj.copy_(dense["net.2.weight"])
    return model(**inputs).logits


@slow
def test_smollm2_copied_into_four_experts_gives_its_own_logits():
    texts = ["The capital of France is Paris, and the capital of Japan is", "Water boils at"]
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    with torch.no_grad():
        expected = hf.LlamaForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)(
            **inputs
        ).logits
    real = inputs["attention_mask"].bool()
    for logits in run_ranks(_logits_with_copied_experts, inputs, tp=2, cp=2, ep=4):
        assert_close(logits[real], expected[real], rtol=0, atol=1e-3)
