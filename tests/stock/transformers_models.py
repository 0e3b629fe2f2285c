"""Tiny transformers models with random weights, and a batch of two for each.

No batch has a token count divisible by three, and sliding windows are shorter than the sequence.
"""

from copy import deepcopy
from functools import partial

import torch

from tests.stock.case import Case

BATCH, TOKENS, TARGET_TOKENS, VOCAB = 2, 17, 11, 128
PAD, EOS, BOS, IMAGE, IMAGE_START, IMAGE_END, FIRST_WORD = range(7)  # CLIP ignores an EOS of 2
IGNORE = -100

CASES: dict[str, Case] = {}


def add(name, inputs, settings, **overrides):
    """Add a case for the class that `name` starts with, configured by the remaining arguments."""

    def build():
        import transformers

        model_class = getattr(transformers, name.partition(",")[0])
        # Configs write into the dictionaries they are given, and cases share those.
        return model_class(model_class.config_class(**deepcopy(settings | overrides)))

    CASES[name] = Case(build, inputs)


def words(length=TOKENS):
    return torch.randint(FIRST_WORD, VOCAB, (BATCH, length))


def text(length=TOKENS, *, left=0, right=0):
    """The first row is full, and the second has `left` and `right` tokens of padding."""
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[1, :left] = mask[1, length - right :] = 0
    ids = words(length).masked_fill(mask == 0, PAD)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, IGNORE)}


left_padded = partial(text, left=4)
right_padded = partial(text, right=4)


def unpadded():
    ids = words(20)
    return {"input_ids": ids, "labels": ids.clone()}


def packed():
    """Documents end to end. No document's first token is predicted from the one before."""
    rows = [(7, 9, 4), (12, 8)]
    positions = torch.tensor([[i for length in row for i in range(length)] for row in rows])
    ids = words(positions.shape[1])
    labels = ids.masked_fill(positions == 0, IGNORE)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


def target():
    return {"labels": text(TARGET_TOKENS, right=3)["labels"]}


def translation():
    return right_padded() | target()


def pixels(*frames, size=16):
    return torch.randn(BATCH, *frames, 3, size, size)


def images(*frames, size=16):
    return {"pixel_values": pixels(*frames, size=size), "labels": torch.arange(BATCH)}


def with_images(batch, *spans):
    """Put one image's placeholders into each row, at that row's (start, stop)."""
    for row, (start, stop) in enumerate(spans):
        image = [IMAGE_START, *[IMAGE] * (stop - start), IMAGE_END]
        batch["input_ids"][row, start - 1 : stop + 1] = torch.tensor(image)
        batch["labels"][row, start - 1 : stop + 1] = IGNORE
    return batch


def qwen_chat(**padding):
    """Images of 4 x 10 and 4 x 4 patches, which merge into 10 and 4 tokens."""
    batch = with_images(text(20, **padding), (3, 13), (7, 11))
    return batch | {
        "pixel_values": torch.randn(40 + 16, 3 * 2 * 4 * 4),  # channels, frames, height, width
        "image_grid_thw": torch.tensor([[1, 4, 10], [1, 4, 4]]),
        "mm_token_type_ids": (batch["input_ids"] == IMAGE).int(),
    }


def llava_chat():
    return with_images(text(29, right=4), (2, 18), (5, 21)) | {"pixel_values": pixels()}


def captions():
    batch = right_padded()
    del batch["labels"]
    # CLIP pools each caption at its end token.
    batch["input_ids"][torch.arange(BATCH), batch["attention_mask"].sum(1) - 1] = EOS
    return batch | {"pixel_values": pixels(), "return_loss": True}


def spectrograms():
    """40 frames, which become 20 tokens."""
    return {"input_features": torch.randn(BATCH, 8, 40)} | target()


def waveforms():
    """212 and 170 samples, which become 20 and 16 tokens."""
    mask = (torch.arange(212) < torch.tensor([[212], [170]])).long()
    return {"input_values": torch.randn(BATCH, 212) * mask, "attention_mask": mask} | target()


WORDS = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
STACK = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
BLOCKS = STACK | {"intermediate_size": 64}
ENCODER = WORDS | BLOCKS
DECODER = ENCODER | {"num_key_value_heads": 2}
SEQ2SEQ = WORDS | {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "decoder_start_token_id": BOS,
}
LOCAL_THEN_GLOBAL = {"layer_types": ["sliding_attention", "full_attention"]}
TOP_2 = {"num_experts_per_tok": 2}
PATCHES = {"image_size": 16, "patch_size": 4}  # 16 tokens, or 17 with a class token
QWEN_VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "out_hidden_size": 32,
    "num_heads": 4,
    "patch_size": 4,
}
QWEN_IMAGE_IDS = {
    "image_token_id": IMAGE,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}

# Decoders
add("LlamaForCausalLM", left_padded, DECODER)
add("LlamaForCausalLM, unpadded", unpadded, DECODER)
add("LlamaForCausalLM, packed", packed, DECODER)
add("LlamaForCausalLM, eager", right_padded, DECODER, attn_implementation="eager")
add("MistralForCausalLM", left_padded, DECODER, sliding_window=5)
add("MistralForCausalLM, packed", packed, DECODER, sliding_window=5)
add(
    "Gemma3ForCausalLM",
    right_padded,
    DECODER | LOCAL_THEN_GLOBAL,
    head_dim=8,
    sliding_window=5,
    query_pre_attn_scalar=4,
)
add("Qwen3ForCausalLM", right_padded, DECODER, head_dim=8)
add("Phi3ForCausalLM", left_padded, DECODER)
add("GPT2LMHeadModel", right_padded, WORDS, n_embd=32, n_layer=2, n_head=4)
add("GPTNeoXForCausalLM", left_padded, ENCODER)
add("FalconForCausalLM", left_padded, WORDS | STACK, new_decoder_architecture=True, num_kv_heads=2)
add("OPTForCausalLM", left_padded, WORDS | STACK, ffn_dim=64)

# Encoders
add("BertForMaskedLM", right_padded, ENCODER)
add("RobertaForMaskedLM", left_padded, ENCODER)
add(
    "ModernBertForMaskedLM",
    right_padded,
    ENCODER | LOCAL_THEN_GLOBAL,
    local_attention=8,
    cls_token_id=BOS,
    sep_token_id=EOS,
)
add(
    "DebertaV2ForMaskedLM",
    right_padded,
    ENCODER,
    relative_attention=True,
    pos_att_type=["p2c", "c2p"],
    position_buckets=8,
    position_biased_input=False,
)

# Encoder-decoders
add(
    "T5ForConditionalGeneration",
    translation,
    WORDS,
    d_model=32,
    d_kv=8,
    d_ff=64,
    num_layers=2,
    num_heads=4,
    decoder_start_token_id=PAD,
)
add("BartForConditionalGeneration", translation, SEQ2SEQ)

# Experts
add("MixtralForCausalLM", left_padded, DECODER | TOP_2, num_local_experts=4)
add("Qwen3MoeForCausalLM", right_padded, DECODER | TOP_2, num_experts=4, moe_intermediate_size=16)
add(
    "DeepseekV3ForCausalLM",
    left_padded,
    ENCODER | TOP_2,
    num_key_value_heads=4,  # latent attention expands to one key and value per query head
    q_lora_rank=16,
    kv_lora_rank=16,
    qk_nope_head_dim=8,
    qk_rope_head_dim=4,
    v_head_dim=8,
    first_k_dense_replace=1,
    n_routed_experts=8,
    n_group=2,
    topk_group=1,
    moe_intermediate_size=16,
)
add(
    "GptOssForCausalLM",
    right_padded,
    DECODER | TOP_2 | LOCAL_THEN_GLOBAL,
    head_dim=8,
    sliding_window=5,
    num_local_experts=4,
)

# Recurrent models and hybrids
add(
    "Qwen3_5ForCausalLM",
    left_padded,
    DECODER,
    layer_types=["linear_attention", "full_attention"],
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
)
add(
    "Mamba2ForCausalLM",
    left_padded,
    WORDS,
    hidden_size=32,
    num_hidden_layers=2,
    num_heads=4,
    head_dim=16,
    n_groups=2,
    state_size=8,
    chunk_size=8,
)
add(
    "JambaForCausalLM",
    left_padded,
    DECODER | TOP_2,
    num_experts=4,
    attn_layer_period=2,
    attn_layer_offset=1,
)
add("Lfm2ForCausalLM", right_padded, DECODER, layer_types=["conv", "full_attention"])

# Vision
add("ViTForImageClassification", images, BLOCKS | PATCHES)
add("Dinov2ForImageClassification", images, STACK | PATCHES)
add(
    "SwinForImageClassification",
    partial(images, size=32),
    {"image_size": 32, "embed_dim": 32},
    depths=[2, 2],  # only every second block shifts its windows
    num_heads=[4, 4],
    window_size=4,
)
add(
    "ResNetForImageClassification",
    partial(images, size=32),
    {"hidden_sizes": [16, 32], "depths": [1, 1]},
    embedding_size=16,
)
add(
    "ConvNextForImageClassification",
    partial(images, size=32),
    {"hidden_sizes": [16, 32], "depths": [1, 1]},
    num_stages=2,
    layer_scale_init_value=1.0,  # the default of 1e-6 would hide the blocks from any comparison
)

# Vision-language
add(
    "Qwen3VLForConditionalGeneration",
    partial(qwen_chat, right=4),
    QWEN_IMAGE_IDS,
    text_config=DECODER | MROPE | {"head_dim": 8},
    vision_config=QWEN_VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
)
add(
    "Qwen2_5_VLForConditionalGeneration",
    partial(qwen_chat, left=4),
    QWEN_IMAGE_IDS,
    text_config=DECODER | MROPE,
    vision_config=QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [1]},
)
add(
    "LlavaForConditionalGeneration",
    llava_chat,
    {"image_token_index": IMAGE, "image_seq_length": 16},
    text_config=DECODER | {"model_type": "llama"},
    vision_config=BLOCKS | PATCHES | {"model_type": "clip_vision_model"},
)
add(
    "CLIPModel",
    captions,
    {"projection_dim": 16},
    text_config=ENCODER,
    vision_config=BLOCKS | PATCHES,
)

# Audio
add(
    "WhisperForConditionalGeneration",
    spectrograms,
    SEQ2SEQ,
    num_mel_bins=8,
    max_source_positions=20,
)
add(
    "Wav2Vec2ForCTC",
    waveforms,
    ENCODER,
    conv_dim=[16, 16],
    conv_kernel=[10, 3],
    conv_stride=[5, 2],
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
)

# Video: four frames, which become 32 tokens
add("VideoMAEForVideoClassification", partial(images, 4), BLOCKS | PATCHES, num_frames=4)
add(
    "VJEPA2Model",
    lambda: {"pixel_values_videos": pixels(4)},
    STACK,
    crop_size=16,
    patch_size=4,
    frames_per_clip=4,
    pred_hidden_size=32,
    pred_num_attention_heads=4,
    pred_num_hidden_layers=2,
)
