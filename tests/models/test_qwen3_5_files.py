"""The configs, weights and adapters of Qwen3.5, in the forms in which they are published."""

import copy
import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from mindspeed_mm.models import from_config, from_pretrained, from_transformers
from mindspeed_mm.models.common.lora import add_lora, load_adapter, save_adapter
from mindspeed_mm.models.llama.planning import shallow_decoder
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import Oracle, randomise, run_in
from tests.models.qwen3_5_configs import BUILDERS, DENSE, MOE, ROPE, VISION, moe_vision
from tests.models.test_qwen3_moe import IDS, PADDED

slow = pytest.mark.slow

RELEASED_TEXT = {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "output_gate_type": "swish",
}
IN_FLOAT32 = ("linear_attn.A_log", "linear_attn.norm.weight")


def write_as_released(model, folder):
    """Write in bfloat16 but for a few vectors, with a layer for drafting. Return the rest."""
    weights = {
        key: x if key.endswith(IN_FLOAT32) else x.bfloat16()
        for key, x in model.state_dict().items()
        if key != "lm_head.weight" or not model.config.tie_word_embeddings
    }
    drafting = {"mtp.fc.weight": torch.ones(20, 40), "mtp.norm.weight": torch.ones(20)}
    save_file(weights | drafting, folder / "model.safetensors")
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    config["text_config"] |= RELEASED_TEXT
    config["vision_config"] |= {"deepstack_visual_indexes": [], "model_type": config["model_type"]}
    (folder / "config.json").write_text(json.dumps(config))
    return weights


TIE = {"tie_word_embeddings": True}
released = pytest.mark.parametrize(
    ("name", "options"), [("dense_vision", TIE | {"text": TIE}), ("moe_vision", {})], ids=str
)


@pytest.mark.filterwarnings("error")
@released
def test_a_released_folder_is_saved_as_it_was_but_for_drafting(name, options, tmp_path):
    weights = write_as_released(randomise(BUILDERS[name](**options)), tmp_path)
    model = from_pretrained(tmp_path)
    assert model.dtype == model(IDS).logits.dtype == torch.bfloat16
    model.save_pretrained(tmp_path / "again")
    assert_close(load_file(tmp_path / "again/model.safetensors"), weights, rtol=0, atol=0)


def _sharded_loss(parallel, folder):
    model = from_pretrained(folder)
    expected = model(**PADDED).loss
    parallel.fully_shard(model)
    (loss := model(**PADDED).loss).backward()
    assert loss == expected and parallel.clip_grad_norm_(model, 1.0).isfinite()


@slow
def test_fsdp_takes_the_mixed_dtypes_of_a_released_folder(tmp_path):
    write_as_released(randomise(moe_vision()), tmp_path)
    run_ranks(_sharded_loss, tmp_path, dp=2, tp=2, ep=2, timeout=120)


@released
def test_the_text_model_loads_from_a_folder_with_a_tower(name, options, tmp_path):
    write_as_released(randomise(BUILDERS[name](**options)), tmp_path)
    theirs = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, experts_implementation="eager"
    )
    ours = from_pretrained(tmp_path, torch.float32, architecture=type(theirs).__name__)
    assert_close(ours(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=0)

    ours.save_pretrained(tmp_path / "text")
    again, report = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "text", output_loading_info=True
    )
    assert not any(report.values()), report
    assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for each in (from_pretrained(tmp_path / "text"), from_transformers(theirs)):
        assert_close(each.state_dict(), ours.state_dict(), rtol=0, atol=0)


@slow
@pytest.mark.parametrize("name", BUILDERS)
def test_the_default_config_has_the_weights_of_transformers(name):
    cls, sizes = type(BUILDERS[name]()), {}
    if name.endswith("vision"):
        sizes = {"vision_config": {"out_hidden_size": 2048 if name.startswith("moe") else 4096}}
    with torch.device("meta"):
        theirs = cls(cls.config_class(**copy.deepcopy(sizes)))
    ours = from_config({"model_type": theirs.config.model_type, **sizes}, device="meta")
    assert type(ours).__name__ == cls.__name__
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()


@pytest.mark.parametrize(
    ("text", "tower", "message"),
    [
        ({"layer_types": ["full_attention"]}, {}, "1 entries, but num_hidden_layers=3"),
        ({"layer_types": ["sliding_attention"] * 3}, {}, "must be .*linear_attention"),
        ({"layer_types": None, "full_attention_interval": 0}, {}, "full_attention_interval is 0"),
        ({"rope_parameters": ROPE | {"partial_rotary_factor": 0.2}}, {}, "rotate 3 features"),
        ({"rope_parameters": None, "partial_rotary_factor": 2}, {}, "from 2 to head_dim=16"),
        ({"hidden_act": "gelu"}, {}, "hidden_act='gelu' is not implemented"),
        ({"attn_output_gate": False}, {}, "attn_output_gate=False is not implemented"),
        ({"mlp_only_layers": [1]}, {}, r"mlp_only_layers=\[1\] is not implemented"),
        ({"num_experts": 0}, {}, "every layer has experts"),
        ({}, {"deepstack_visual_indexes": [0]}, r"indexes=\[0\] is not implemented"),
    ],
)
def test_a_config_that_cannot_work_is_refused(text, tower, message):
    config = {"text_config": MOE | text, "vision_config": VISION | tower}
    with pytest.raises(ValueError, match=message):
        from_config(config | {"model_type": "qwen3_5_moe"})


def test_the_planner_tells_the_two_kinds_of_layer_apart():
    sizes = DENSE | {"model_type": "qwen3_5_text", "layer_types": None, "num_hidden_layers": 9}
    small, repeats = shallow_decoder(from_config(sizes, device="meta").config)
    assert small.layer_types == ("linear_attention", "full_attention", "linear_attention")
    assert repeats == [6, 2, 1]  # the ninth comes after the last layer with attention


ATTENTION = ["q_proj", "v_proj", "o_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
ADAPTERS = {
    "dense_text": {"target_modules": [*ATTENTION, *DELTA_NET, "gate_proj", "down_proj"]},
    "dense_vision": {"target_modules": "all-linear"},
    "moe_text": {"target_modules": "all-linear"},
    "moe_vision": {
        "target_modules": [*ATTENTION, *DELTA_NET, "shared_expert.up_proj", "shared_expert_gate"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    },
}


def _lora_step(parallel, folder, adapter):
    model = from_pretrained(folder)
    load_adapter(model, adapter)
    model(**PADDED).loss.backward()
    parallel.reduce_gradients(model)
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
    save_adapter(model, adapter / "stepped")
    model.save_pretrained(adapter / "merged")


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("dense_text", {}),
        *(pytest.param(name, {"tp": 2, "cp": 2, "ep": 2}, marks=slow) for name in ADAPTERS),
    ],
    ids=str,
)
def test_a_step_with_lora_is_that_of_peft(name, layout, tmp_path, tmp_path_factory):
    oracle = Oracle.in_float64(BUILDERS[name], tmp_path_factory)
    config = peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **ADAPTERS[name])
    torch.manual_seed(0)
    theirs = peft.get_peft_model(copy.deepcopy(oracle.model), config)
    theirs.save_pretrained(tmp_path)
    run_in(layout, _lora_step, oracle.folder, tmp_path)
    with oracle.precision():
        loss = theirs(**PADDED).loss
    loss.backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    ours = peft.PeftModel.from_pretrained(copy.deepcopy(oracle.model), tmp_path / "stepped")
    assert_close(ours.state_dict(), theirs.state_dict())
    merged = type(oracle.model).from_pretrained(tmp_path / "merged")
    assert_close(merged.state_dict(), theirs.merge_and_unload().state_dict())


@pytest.mark.parametrize("name", BUILDERS)
def test_all_linear_means_what_it_does_in_peft(name, tmp_path):
    original = BUILDERS[name]()
    ours = from_transformers(original)
    add_lora(ours, 2, targets="all-linear")
    save_adapter(ours, tmp_path)
    theirs = peft.get_peft_model(original, peft.LoraConfig(r=2, target_modules="all-linear"))
    written = load_file(tmp_path / "adapter_model.safetensors")
    shapes = {key: x.shape for key, x in peft.get_peft_model_state_dict(theirs).items()}
    assert {key: x.shape for key, x in written.items()} == shapes


def test_the_error_for_half_of_a_stack_names_the_shared_expert():
    model = from_config(MOE | {"model_type": "qwen3_5_moe_text"})
    with pytest.raises(ValueError, match=r"such as 'shared_expert\.up_proj'"):
        add_lora(model, 2, targets=["up_proj"])
    add_lora(model, 2, targets=["shared_expert.up_proj"])
    trained = [key for key, p in model.named_parameters() if p.requires_grad]
    assert trained and all(".shared_expert." in key for key in trained)
