"""Tiny Qwen3.5 models in float64, whose tokens depend on the recurrent states."""

import torch
import transformers

from tests.inference import vision
from tests.inference.helpers import EOS
from tests.models.oracle import OnlyFloat64

EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 12,
}
LINEAR, FULL = "linear_attention", "full_attention"
# In float64: 3 earlier inputs of 2 x 3 x 4 + 6 x 5 channels, and 6 heads of 4 x 5, in two layers.
STATE_BYTES = 2 * 8 * (3 * 54 + 6 * 4 * 5)
TOKEN_BYTES = 8 * 2 * 2 * 16  # keys and values of 2 heads, in the one attention layer


def _text(layer_types=(LINEAR, FULL, LINEAR), **experts):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
    return {
        "vocab_size": 290,
        "hidden_size": 48,
        "num_hidden_layers": len(layer_types),
        "layer_types": list(layer_types),
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 5,
        "max_position_embeddings": 256,
        "rope_parameters": rope | {"mrope_section": [3, 2, 1], "mrope_interleaved": True},
        "bos_token_id": 0,
        "eos_token_id": EOS,
        **(experts or {"intermediate_size": 40}),
    }


def text_model(layer_types=(LINEAR, FULL, LINEAR), **experts):
    family = transformers.Qwen3_5MoeForCausalLM if experts else transformers.Qwen3_5ForCausalLM
    return _randomised(family, family.config_class(**_text(layer_types, **experts)))


def vision_model(**experts):
    """Return the model and its processor."""
    name = "Qwen3_5MoeForConditionalGeneration" if experts else "Qwen3_5ForConditionalGeneration"
    family = getattr(transformers, name)
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = family.config_class(
        text_config=_text(**experts),
        vision_config=tower
        | {"patch_size": 2, "num_position_embeddings": 9, "out_hidden_size": 48},
        image_token_id=2,
        video_token_id=3,
        vision_start_token_id=4,
        vision_end_token_id=5,
    )
    model = _randomised(family, config)
    model.generation_config.suppress_tokens = [2, 3]  # transformers expects no new image tokens
    return model, vision.qwen3_processor()


def _randomised(family, config):
    with OnlyFloat64():
        model = family(config).double()
    model.set_experts_implementation("eager")  # the grouped matmul has no float64
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        # With transformers' own A_log, most heads forget a token within a step or two.
        mean = -3.0 if name.endswith("A_log") else float(name.endswith("linear_attn.norm.weight"))
        parameter.data.normal_(mean, 0.2, generator=generator)
    return model.eval()
