"""Tiny Qwen3.5 models of transformers. Attention and the delta net both have 3 key heads."""

import transformers as hf

from tests.models.test_qwen2_5_vl import TOKEN_IDS

ROPE = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.75,
    "mrope_section": [3, 2, 1],
    "mrope_interleaved": True,
}
TEXT = {
    "vocab_size": 37,
    "hidden_size": 20,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
    "rope_parameters": ROPE,
}
DENSE = TEXT | {"intermediate_size": 23}
MOE = TEXT | {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 11,
    "shared_expert_intermediate_size": 13,
    "router_aux_loss_coef": 0.7,
}
VISION = {
    "depth": 2,
    "hidden_size": 24,
    "intermediate_size": 19,
    "num_heads": 3,
    "patch_size": 2,
    "num_position_embeddings": 25,
    "out_hidden_size": 20,
}
_EAGER = {"experts_implementation": "eager"}  # the others have no float64


def _text(sizes, changes):
    """transformers writes into the rotary options that it is given."""
    return sizes | {"rope_parameters": dict(ROPE)} | dict(changes)


def dense_text(**options):
    return hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**_text(DENSE, options)))


def moe_text(**options):
    return hf.Qwen3_5MoeForCausalLM(hf.Qwen3_5MoeTextConfig(**_text(MOE, options), **_EAGER))


def dense_vision(text=(), tower=(), **options):
    sections = {"text_config": _text(DENSE, text), "vision_config": VISION | dict(tower)}
    return hf.Qwen3_5ForConditionalGeneration(hf.Qwen3_5Config(**sections, **TOKEN_IDS | options))


def moe_vision(text=(), tower=(), **options):
    sections = {"text_config": _text(MOE, text), "vision_config": VISION | dict(tower)}
    config = hf.Qwen3_5MoeConfig(**sections, **TOKEN_IDS | options, **_EAGER)
    return hf.Qwen3_5MoeForConditionalGeneration(config)


BUILDERS = {each.__name__: each for each in (dense_text, moe_text, dense_vision, moe_vision)}
