"""A small workload for each architecture, with several blocks of each kind."""

import torch

from mindspeed_mm.planning import Workload

ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
}
DECODER = ENCODER | {"num_key_value_heads": 2, "vocab_size": 101}
SLIDING = DECODER | {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
DIT = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 3}
WAN = DIT | {"_class_name": "WanTransformer3DModel", "ffn_dim": 160, "text_dim": 24}
FLUX = DIT | {"num_single_layers": 2, "axes_dims_rope": [4, 6, 6], "joint_attention_dim": 24}
QWEN_IMAGE = DIT | {"axes_dims_rope": [4, 6, 6], "joint_attention_dim": 24}
HUNYUAN_VIDEO = DIT | {"num_single_layers": 2, "rope_axes_dim": [4, 6, 6], "text_embed_dim": 24}
COGVIDEOX = DIT | {"text_embed_dim": 24, "time_embed_dim": 40, "max_text_seq_length": 7}
SIGLIP = {"vision_config": ENCODER, "text_config": ENCODER | {"num_hidden_layers": 2}}
SMOLVLM = {
    "vision_config": ENCODER | {"num_hidden_layers": 2, "image_size": 256},
    "text_config": DECODER,
    "image_token_id": 100,
}
QWEN_VL = {
    "vision_config": {
        "depth": 3,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_heads": 4,
        "out_hidden_size": 64,
        "fullatt_block_indexes": [1],
    },
    "text_config": DECODER | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
    "image_token_id": 100,
}
QWEN3_VL = {
    "vision_config": {
        "depth": 5,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_heads": 4,
        "out_hidden_size": 64,
        "num_position_embeddings": 25,
        "deepstack_visual_indexes": [2],
    },
    "text_config": DECODER | {"head_dim": 16, "rope_scaling": {"mrope_section": [4, 2, 2]}},
    "image_token_id": 100,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "mlp_only_layers": [1],
    "num_hidden_layers": 4,
}
QWEN3_VL_MOE = QWEN3_VL | {"text_config": QWEN3_VL["text_config"] | EXPERTS}
HYBRID = DECODER | {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
HYBRID_MOE = HYBRID | EXPERTS | {"mlp_only_layers": [], "shared_expert_intermediate_size": 40}
QWEN3_5 = QWEN3_VL | {
    "vision_config": QWEN3_VL["vision_config"] | {"depth": 2, "deepstack_visual_indexes": []},
    "text_config": HYBRID,
}
QWEN3_5_MOE = QWEN3_5 | {"text_config": HYBRID_MOE}

CASES = {
    "LlamaForCausalLM": (DECODER, {"tokens": 301}),
    "Qwen2ForCausalLM": (SLIDING, {"tokens": 301}),
    "Qwen3ForCausalLM": (DECODER | {"tie_word_embeddings": True}, {"tokens": 301}),
    "Qwen3MoeForCausalLM": (DECODER | EXPERTS, {"tokens": 301}),
    "ViTForImageClassification": (ENCODER | {"hidden_dropout_prob": 0.1}, {"batch": 2}),
    "ViTModel": (ENCODER, {"image": (256, 320)}),
    "SiglipModel": (SIGLIP, {"batch": 2}),
    "SiglipTextModel": (SIGLIP, {"batch": 8}),
    "SiglipVisionModel": (SIGLIP, {}),
    "Qwen2_5_VLForConditionalGeneration": (QWEN_VL, {"tokens": 301, "video": (2, 112, 224)}),
    "Qwen3VLForConditionalGeneration": (QWEN3_VL, {"tokens": 301, "video": (4, 128, 224)}),
    "Qwen3VLMoeForConditionalGeneration": (QWEN3_VL_MOE, {"tokens": 301, "video": (4, 128, 224)}),
    "Qwen3_5ForCausalLM": (HYBRID, {"tokens": 301}),
    "Qwen3_5MoeForCausalLM": (HYBRID_MOE, {"tokens": 301}),
    "Qwen3_5ForConditionalGeneration": (QWEN3_5, {"tokens": 301, "video": (4, 128, 224)}),
    "Qwen3_5MoeForConditionalGeneration": (QWEN3_5_MOE, {"tokens": 301, "image": (128, 224)}),
    "Idefics3ForConditionalGeneration": (SMOLVLM, {"tokens": 301, "image": (256, 500)}),
    "SmolVLMForConditionalGeneration": (SMOLVLM, {"tokens": 301}),
    "FluxTransformer2DModel": (FLUX, {"image": (256, 320), "prompt_tokens": 21}),
    "QwenImageTransformer2DModel": (QWEN_IMAGE, {"image": (256, 320), "prompt_tokens": 21}),
    "HunyuanVideoTransformer3DModel": (
        HUNYUAN_VIDEO,
        {"video": (9, 160, 176), "prompt_tokens": 21},
    ),
    "CogVideoXTransformer3DModel": (COGVIDEOX, {"video": (9, 160, 176), "prompt_tokens": 21}),
    "WanTransformer3DModel": (WAN, {"video": (9, 160, 176), "prompt_tokens": 21}),
}


def workload_of(architecture):
    config, sizes = CASES[architecture]
    return Workload(config, architecture=architecture, dtype=torch.float32, **sizes)
