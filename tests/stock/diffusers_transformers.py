"""Every transformer of diffusers, tiny: 2 blocks of each kind, 4 heads of 16, batch 2.

Unless a model needs otherwise, an image is 4 x 7 tokens, a video 2 x 4 x 5 and a prompt 7, so that
none divides by 3, alone or joined to the prompt.
An entry reads `tiny(class name, **config)(**inputs)`.
"""

from functools import partial
from importlib import import_module

import torch
from torch.utils._pytree import tree_map

from tests.stock.case import Case

# Parameters that diffusers allocates with `torch.empty` and leaves for a checkpoint to fill.
UNSET = ("pad_token", "experts.gate_up_proj", "experts.down_proj")


def tiny(name, prepare=None, /, **config):
    """Returns a function from inputs to `(name, case)`. A callable input is called at each use."""

    def build():
        model = getattr(import_module("diffusers.models"), name)(**config)
        for key, parameter in model.named_parameters():
            # A gate that starts at zero would hide its whole branch.
            if key.endswith(UNSET) or not parameter.any():
                torch.nn.init.normal_(parameter, std=0.1)
        if prepare:
            prepare(model)
        return model

    def make(value):
        if isinstance(value, torch.Tensor):
            return value.clone()
        return value() if callable(value) else value

    return lambda **inputs: (name, Case(build, lambda: tree_map(make, inputs)))


def noise(*shape):
    return partial(torch.randn, shape)


def grid(*sizes):
    """The coordinates of every cell, one row each."""
    return torch.cartesian_prod(*(torch.arange(size) for size in sizes))


def axes(*sizes):
    return [torch.arange(size) for size in sizes]


def rotary(tokens, width):
    """Cosines and sines for the models whose pipeline computes the rotary table."""
    angles = torch.outer(torch.arange(tokens), torch.linspace(1, 0.01, width // 2))
    angles = angles.repeat_interleave(2, dim=1)
    return angles.cos(), angles.sin()


def cameras():
    """A pose and four intrinsics for each frame, with the camera away from the origin.

    At the origin, SanaWM clamps a ratio of exactly 1 to 1, so rounding would pick its gradient.
    """
    poses = torch.eye(4).repeat(2, 2, 1, 1)
    poses[..., :3, 3] = torch.randn(2, 2, 3)
    return torch.cat([poses.flatten(2), torch.tensor([4, 4, 2.5, 2]).expand(2, 2, 4)], dim=2)


def wan_animate_cache():
    from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

    return WanAnimate2KVCache(2)


# Inputs
IMAGE, VIDEO, TOKENS = noise(2, 4, 8, 14), noise(2, 4, 2, 8, 10), noise(2, 28, 4)
FRAMES_FIRST, CHANNELS_LAST = noise(2, 2, 4, 8, 10), noise(2, 2, 8, 10, 4)
TEXT, POOLED = noise(2, 7, 16), noise(2, 8)
MASK = torch.arange(7) < torch.tensor([[7], [4]])
SHORT_MASK = torch.arange(5) < torch.tensor([[3], [5]])
TOKEN_MASK = torch.arange(28) < torch.tensor([[28], [23]])
STEP, SIGMA = torch.tensor([300.0, 700.0]), torch.tensor([0.3, 0.7])
FRAME_STEPS = torch.tensor([[300.0, 400.0], [700.0, 600.0]])
SIZE = torch.tensor([[64.0, 80.0], [32.0, 40.0]])
PACKED_IDS = torch.cat([grid(7, 1, 1), grid(1, 4, 7) + 7])  # the prompt, then the image

PROMPT = {"encoder_hidden_states": TEXT, "timestep": STEP}
MASKED_PROMPT = PROMPT | {"encoder_attention_mask": MASK}
FLOW_PROMPT = {"encoder_hidden_states": TEXT, "timestep": SIGMA}
SECOND_PROMPT = {"encoder_hidden_states_2": noise(2, 5, 8), "encoder_attention_mask_2": SHORT_MASK}
FLUX_INPUTS = FLOW_PROMPT | {
    "hidden_states": TOKENS,
    "img_ids": grid(1, 4, 7).float(),
    "txt_ids": torch.zeros(7, 3),
}
FLUX2_INPUTS = FLUX_INPUTS | {"img_ids": grid(1, 4, 7, 1), "txt_ids": grid(1, 1, 1, 7)}
QWEN_INPUTS = FLOW_PROMPT | {
    "hidden_states": noise(2, 28, 16),
    "encoder_hidden_states_mask": MASK,
    "img_shapes": [[(1, 4, 7)]] * 2,
}
PROTEIN = {
    "padding_mask": TOKEN_MASK,
    "token_type": torch.zeros(2, 28, dtype=torch.long),
    "atom37_mask": torch.ones(2, 28, 37, dtype=torch.bool),
    "conditioning": {
        "is_in_context_conditioning": torch.zeros(2, 28),
        "supports_local_latent": torch.ones(2, 28),
    },
}

# Configs
HEADS = {"num_attention_heads": 4, "attention_head_dim": 16}
BLOCKS = HEADS | {"num_layers": 2, "in_channels": 4}
DIT = BLOCKS | {"out_channels": 4}
ROPE = (4, 6, 6)
SPATIAL = HEADS | {"num_layers": 2, "in_channels": 8, "norm_num_groups": 2}
CAPTIONED = DIT | {"cross_attention_dim": 64, "caption_channels": 16}
SANA = CAPTIONED | {"num_cross_attention_heads": 4, "cross_attention_head_dim": 16}
COG = DIT | {"text_embed_dim": 16, "time_embed_dim": 16}
COGVIDEO = COG | {
    "sample_height": 8,
    "sample_width": 10,
    "sample_frames": 5,
    "max_text_seq_length": 7,
    "use_rotary_positional_embeddings": True,
}
FLUX = BLOCKS | {"num_single_layers": 2, "joint_attention_dim": 16, "axes_dims_rope": ROPE}
FLUX2 = FLUX | {"axes_dims_rope": (4, 4, 4, 4)}
HUNYUAN = DIT | {"num_refiner_layers": 2, "text_embed_dim": 16, "rope_axes_dim": ROPE}
HUNYUAN_VIDEO = HUNYUAN | {"num_single_layers": 2, "pooled_projection_dim": 8}
WAN = DIT | {"text_dim": 16, "freq_dim": 16, "ffn_dim": 32}
JOY = {
    "in_channels": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "text_dim": 16,
    "num_layers": 2,
    "rope_dim_list": ROPE,
}
KANDINSKY = {
    "in_visual_dim": 4,
    "out_visual_dim": 4,
    "time_dim": 16,
    "model_dim": 64,
    "ff_dim": 32,
    "num_visual_blocks": 2,
    "axes_dims": ROPE,
    "in_text_dim": 16,
    "in_text_dim2": 8,
    "num_text_blocks": 2,
}
LTX2 = CAPTIONED | {
    "audio_in_channels": 4,
    "audio_out_channels": 4,
    "audio_num_attention_heads": 4,
    "audio_attention_head_dim": 8,
    "audio_cross_attention_dim": 32,
}
MINIMAX = BLOCKS | {
    "hidden_size": 32,
    "ffn_dim": 32,
    "text_dim": 16,
    "freq_dim": 16,
    "time_embed_hidden_dim": 16,
    "time_embed_dim": 16,
    "rope_freq_dim": 2,
}
Z_IMAGE = {
    "in_channels": 4,
    "dim": 64,
    "n_layers": 2,
    "n_heads": 4,
    "cap_feat_dim": 16,
    "axes_dims": ROPE,
}

CASES: dict[str, Case] = dict(
    [
        tiny(
            "AceStepTransformer1DModel",
            hidden_size=64,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=16,
            in_channels=12,
            audio_acoustic_hidden_dim=4,
            sliding_window=4,
            encoder_hidden_size=16,
        )(
            **FLOW_PROMPT,
            hidden_states=noise(2, 40, 4),
            timestep_r=SIGMA / 2,
            context_latents=noise(2, 40, 8),
        ),
        tiny(
            "AllegroTransformer3DModel",
            **CAPTIONED | {"attention_head_dim": 12, "cross_attention_dim": 48},
            sample_height=8,
            sample_width=10,
            sample_frames=2,
        )(
            **MASKED_PROMPT,
            hidden_states=VIDEO,
            image_rotary_emb=(
                (rotary(2, 4), rotary(4, 4), rotary(5, 4)),
                tuple(grid(2, 4, 5).T[:, None]),
            ),
        ),
        tiny("AnyFlowTransformer3DModel", **WAN)(
            hidden_states=FRAMES_FIRST,
            encoder_hidden_states=TEXT,
            timestep=FRAME_STEPS,
            r_timestep=FRAME_STEPS / 2,
        ),
        tiny(
            "AuraFlowTransformer2DModel",
            **HEADS,
            num_mmdit_layers=2,
            num_single_dit_layers=2,
            joint_attention_dim=16,
            caption_projection_dim=64,
            sample_size=16,
            pos_embed_max_size=64,
        )(**FLOW_PROMPT, hidden_states=IMAGE),
        tiny(
            "BriaFibo2Transformer2DModel",
            **Z_IMAGE,
            injection_layer_ids=(1,),
            min_num_gist_tokens=5,
            max_num_gist_tokens=7,
            gist_step=1,
            gist_min_text_len=4,
            gist_max_text_len=7,
        )(
            hidden_states=IMAGE,
            timestep=SIGMA,
            encoder_hidden_states=noise(2, 2, 7, 16),
            encoder_attention_mask=MASK,
        ),
        tiny("BriaFiboTransformer2DModel", **FLUX, text_encoder_dim=16)(
            **FLUX_INPUTS, text_encoder_layers=[TEXT] * 4
        ),
        tiny("BriaTransformer2DModel", **FLUX)(**FLUX_INPUTS),
        tiny("ChromaTransformer2DModel", **FLUX, approximator_hidden_dim=16, approximator_layers=2)(
            **FLUX_INPUTS, attention_mask=torch.cat([MASK, torch.ones(2, 28)], dim=1)
        ),
        tiny("ChronoEditTransformer3DModel", **WAN)(**PROMPT, hidden_states=VIDEO),
        tiny("CogVideoXTransformer3DModel", **COGVIDEO)(
            **PROMPT, hidden_states=FRAMES_FIRST, image_rotary_emb=rotary(40, 16)
        ),
        tiny("CogView3PlusTransformer2DModel", **COG, condition_dim=4, pos_embed_max_size=8)(
            **PROMPT,
            hidden_states=IMAGE,
            original_size=SIZE,
            target_size=SIZE,
            crop_coords=SIZE / 8,
        ),
        tiny("CogView4Transformer2DModel", **COG, condition_dim=4)(
            **PROMPT,
            hidden_states=IMAGE,
            original_size=SIZE,
            target_size=SIZE,
            crop_coords=SIZE / 8,
            attention_mask=MASK,
        ),
        tiny(
            "ConsisIDTransformer3DModel",
            **COGVIDEO,
            is_train_face=True,
            cross_attn_interval=1,
            cross_attn_dim_head=8,
            cross_attn_num_heads=4,
            LFE_id_dim=8,
            LFE_vit_dim=16,
            LFE_depth=2,
            LFE_dim_head=8,
            LFE_num_heads=4,
            LFE_num_querie=5,
            LFE_output_dim=42,
            LFE_num_scale=2,
        )(
            **PROMPT,
            hidden_states=FRAMES_FIRST,
            image_rotary_emb=rotary(40, 16),
            id_cond=POOLED,
            id_vit_hidden=[TEXT] * 2,
        ),
        tiny(
            "Cosmos3OmniTransformer",
            head_dim=16,
            hidden_size=64,
            intermediate_size=32,
            latent_channel=4,
            patch_latent_dim=16,
            num_attention_heads=4,
            num_key_value_heads=2,
            num_hidden_layers=2,
            vocab_size=16,
            rope_axes_dim=(4, 2, 2),
        )(
            input_ids=torch.arange(7),
            text_indexes=torch.arange(7),
            position_ids=torch.cat([grid(7, 1, 1), grid(2, 4, 5) + 7]).T,
            und_len=7,
            sequence_length=47,
            vision_tokens=[noise(1, 4, 2, 8, 10)],
            vision_token_shapes=[(2, 4, 5)],
            vision_sequence_indexes=torch.arange(7, 47),
            vision_mse_loss_indexes=torch.arange(7, 47),
            vision_timesteps=torch.full((40,), 300.0),
            vision_noisy_frame_indexes=[torch.arange(2)],
        ),
        # The spatial padding mask would need torchvision.
        tiny(
            "CosmosTransformer3DModel",
            **DIT,
            text_embed_dim=16,
            adaln_lora_dim=8,
            max_size=(4, 16, 16),
            concat_padding_mask=False,
        )(**PROMPT, hidden_states=VIDEO, attention_mask=MASK),
        # DiT takes square images only.
        tiny("DiTTransformer2DModel", **DIT, sample_size=10)(
            hidden_states=noise(2, 4, 10, 10), timestep=STEP, class_labels=torch.tensor([1, 2])
        ),
        tiny("DreamLiteTransformer2DModel", **SPATIAL, cross_attention_dim=16)(
            hidden_states=noise(2, 8, 4, 7), encoder_hidden_states=TEXT, encoder_attention_mask=MASK
        ),
        tiny("DualTransformer2DModel", **SPATIAL, cross_attention_dim=16)(
            hidden_states=noise(2, 8, 4, 7), encoder_hidden_states=noise(2, 77 + 257, 16)
        ),
        tiny("EasyAnimateTransformer3DModel", **COG, patch_size=2, mmdit_layers=2)(
            **PROMPT, hidden_states=VIDEO
        ),
        tiny(
            "ErnieImageTransformer2DModel",
            hidden_size=64,
            num_attention_heads=4,
            num_layers=2,
            ffn_hidden_size=32,
            in_channels=4,
            out_channels=4,
            patch_size=2,
            text_in_dim=16,
            rope_axes_dim=ROPE,
        )(hidden_states=IMAGE, timestep=STEP, text_bth=TEXT, text_lens=MASK.sum(1)),
        tiny("Flux2Transformer2DModel", **FLUX2)(**FLUX2_INPUTS, guidance=SIGMA),
        tiny("Flux3Transformer2DModel", **FLUX2, cond_in_channels=4)(
            **FLUX2_INPUTS,
            image_cond_hidden_states=noise(2, 8, 4),
            image_cond_ids=grid(1, 2, 4, 1) + 1,
        ),
        tiny("FluxTransformer2DModel", **FLUX, pooled_projection_dim=8)(
            **FLUX_INPUTS, pooled_projections=POOLED
        ),
        tiny(
            "GlmImageTransformer2DModel",
            **COG,
            condition_dim=4,
            prior_vq_quantizer_codebook_size=56,
        )(
            **PROMPT,
            hidden_states=IMAGE,
            prior_token_id=torch.arange(56).view(2, 28),
            prior_token_drop=torch.arange(56).view(2, 28) % 7 == 0,
            target_size=SIZE,
            crop_coords=SIZE / 8,
            attention_mask=MASK,
        ),
        tiny("HeliosTransformer3DModel", **WAN, rope_dim=ROPE)(
            **PROMPT,
            hidden_states=VIDEO,
            indices_hidden_states=torch.tensor([[2, 3]] * 2),
            latents_history_short=VIDEO,
            indices_latents_history_short=torch.tensor([[0, 1]] * 2),
        ),
        tiny(
            "HiDreamImageTransformer2DModel",
            **DIT,
            patch_size=2,
            num_single_layers=2,
            caption_channels=[16, 16],
            text_emb_dim=8,
            axes_dims_rope=ROPE,
            max_resolution=(8, 14),
            llama_layers=[0, 1, 2, 3],
        )(
            hidden_states=IMAGE,
            timesteps=STEP,
            encoder_hidden_states_t5=TEXT,
            encoder_hidden_states_llama3=noise(4, 2, 5, 16),
            pooled_embeds=POOLED,
        ),
        # With fewer than 4 blocks none takes a skip connection.
        tiny(
            "HunyuanDiT2DModel",
            **BLOCKS | {"num_layers": 4},
            patch_size=2,
            hidden_size=64,
            sample_size=14,
            cross_attention_dim=16,
            cross_attention_dim_t5=16,
            pooled_projection_dim=8,
            text_len=7,
            text_len_t5=7,
            use_style_cond_and_image_meta_size=False,
        )(
            **PROMPT,
            hidden_states=IMAGE,
            text_embedding_mask=MASK,
            encoder_hidden_states_t5=TEXT,
            text_embedding_mask_t5=MASK,
            image_rotary_emb=rotary(28, 16),
        ),
        tiny(
            "HunyuanImageTransformer2DModel",
            **HUNYUAN | {"rope_axes_dim": (8, 8)},
            num_single_layers=2,
            text_embed_2_dim=8,
        )(**MASKED_PROMPT, **SECOND_PROMPT, hidden_states=noise(2, 4, 4, 7)),
        tiny(
            "HunyuanVideo15Transformer3DModel",
            **HUNYUAN,
            patch_size=2,
            text_embed_2_dim=8,
            image_embed_dim=8,
        )(**MASKED_PROMPT, **SECOND_PROMPT, hidden_states=VIDEO, image_embeds=noise(2, 4, 8)),
        tiny(
            "HunyuanVideoFramepackTransformer3DModel",
            **HUNYUAN_VIDEO,
            has_image_proj=True,
            image_proj_dim=8,
            has_clean_x_embedder=True,
        )(
            **MASKED_PROMPT,
            hidden_states=VIDEO,
            pooled_projections=POOLED,
            guidance=SIGMA,
            image_embeds=noise(2, 4, 8),
            indices_latents=torch.tensor([8, 9]),
            latents_clean=VIDEO,
            indices_latents_clean=torch.tensor([6, 7]),
            latents_history_2x=VIDEO,
            indices_latents_history_2x=torch.tensor([4, 5]),
            latents_history_4x=noise(2, 4, 4, 8, 10),
            indices_latents_history_4x=torch.arange(4),
        ),
        tiny("HunyuanVideoTransformer3DModel", **HUNYUAN_VIDEO)(
            **MASKED_PROMPT, hidden_states=VIDEO, pooled_projections=POOLED, guidance=SIGMA
        ),
        tiny(
            "Ideogram4Transformer2DModel",
            **BLOCKS,
            intermediate_size=32,
            adaln_dim=16,
            llm_features_dim=16,
            mrope_section=(4, 2, 2),
        )(
            hidden_states=noise(2, 28, 4),
            timestep=SIGMA,
            encoder_hidden_states=noise(2, 28, 16),
            position_ids=torch.cat([grid(8, 1, 1), grid(1, 4, 5) + 8]).expand(2, -1, -1),
            segment_ids=torch.tensor([[-1] + [1] * 27, [-1] * 4 + [1] * 24]),
            indicator=torch.tensor([[0] + [3] * 7 + [2] * 20, [0] * 4 + [3] * 4 + [2] * 20]),
        ),
        tiny("JoyImageEditPlusTransformer3DModel", **JOY)(
            **PROMPT,
            hidden_states=noise(2, 28, 4, 1, 2, 2),
            encoder_hidden_states_mask=MASK,
            shape_list=[[(1, 4, 5), (1, 2, 4)], [(1, 4, 5), (1, 2, 2)]],
        ),
        tiny("JoyImageEditTransformer3DModel", **JOY)(**PROMPT, hidden_states=VIDEO),
        tiny("Kandinsky5Transformer3DModel", **KANDINSKY)(
            **PROMPT,
            hidden_states=CHANNELS_LAST,
            pooled_projections=POOLED,
            visual_rope_pos=axes(2, 4, 5),
            text_rope_pos=torch.arange(7),
        ),
        tiny(
            "Kandinsky6Transformer3DModel",
            **KANDINSKY,
            visual_cond=False,
            in_audio_dim=4,
            out_audio_dim=4,
            text_token_padding=True,
        )(
            **MASKED_PROMPT,
            hidden_states=CHANNELS_LAST,
            pooled_projections=POOLED,
            audio_hidden_states=noise(2, 11, 4),
        ),
        tiny(
            "KandinskyS2VTransformer3DModel",
            **KANDINSKY,
            in_audio_dim=8,
            audio_inject_layers=(0, 1),
        )(
            hidden_states=noise(1, 2, 8, 10, 4),
            encoder_hidden_states=noise(1, 7, 16),
            audio_hidden_states=noise(1, 10, 8),
            reference_hidden_states=noise(1, 1, 8, 10, 4),
            memory_hidden_states=(
                noise(1, 4, 8, 8, 4),
                noise(1, 2, 8, 8, 4),
                noise(1, 1, 8, 10, 4),
            ),
            timestep=STEP[:1],
            pooled_projections=noise(1, 8),
            visual_rope_pos=axes(2, 4, 5),
            reference_rope_pos=axes(1, 4, 5),
            memory_rope_pos=(axes(1, 1, 1), axes(1, 2, 2), axes(1, 4, 5)),
            text_rope_pos=torch.arange(7),
            audio_rope_pos=torch.arange(10) // 5,
        ),
        tiny(
            "Krea2Transformer2DModel",
            **BLOCKS,
            num_key_value_heads=2,
            intermediate_size=32,
            text_hidden_dim=16,
            num_text_layers=2,
            text_num_attention_heads=4,
            text_num_key_value_heads=4,
            text_intermediate_size=32,
            axes_dims_rope=ROPE,
        )(
            hidden_states=TOKENS,
            encoder_hidden_states=noise(2, 7, 2, 16),
            timestep=SIGMA,
            position_ids=PACKED_IDS,
            encoder_attention_mask=MASK,
        ),
        # Latte takes its mask as a bias, one row for each frame.
        tiny(
            "LatteTransformer3DModel",
            **CAPTIONED,
            patch_size=2,
            sample_size=10,
            video_length=4,
            norm_type="ada_norm_single",
        )(
            **PROMPT,
            encoder_attention_mask=-1e4 * ~MASK.repeat_interleave(4, dim=0)[:, None],
            hidden_states=noise(2, 4, 4, 8, 10),
        ),
        tiny(
            "LongCatAudioDiTTransformer",
            dit_dim=64,
            dit_depth=2,
            dit_heads=4,
            dit_text_dim=16,
            latent_dim=4,
        )(
            **FLOW_PROMPT,
            hidden_states=TOKENS,
            encoder_attention_mask=MASK,
            attention_mask=TOKEN_MASK,
            latent_cond=TOKENS,
        ),
        tiny("LongCatImageTransformer2DModel", **FLUX)(**FLUX_INPUTS),
        tiny("LTX2VideoTransformer3DModel", **LTX2)(
            **MASKED_PROMPT,
            hidden_states=noise(2, 40, 4),
            audio_hidden_states=noise(2, 11, 4),
            audio_encoder_hidden_states=TEXT,
            audio_encoder_attention_mask=MASK,
            num_frames=2,
            height=4,
            width=5,
            audio_num_frames=11,
        ),
        tiny("LTXVideoTransformer3DModel", **CAPTIONED)(
            **MASKED_PROMPT, hidden_states=noise(2, 40, 4), num_frames=2, height=4, width=5
        ),
        tiny(
            "Lumina2Transformer2DModel",
            in_channels=4,
            hidden_size=64,
            num_layers=2,
            num_attention_heads=4,
            num_kv_heads=2,
            multiple_of=16,
            axes_dim_rope=ROPE,
            cap_feat_dim=16,
        )(**FLOW_PROMPT, hidden_states=IMAGE, encoder_attention_mask=MASK),
        tiny(
            "LuminaNextDiT2DModel",
            hidden_size=64,
            num_layers=2,
            num_attention_heads=4,
            num_kv_heads=2,
            multiple_of=16,
            cross_attention_dim=16,
        )(
            **FLOW_PROMPT,
            hidden_states=IMAGE,
            encoder_mask=MASK,
            image_rotary_emb=torch.complex(*rotary(64, 16))[:, ::2].reshape(8, 8, 8),
            cross_attention_kwargs={},
        ),
        tiny("MiniMaxH3ImageTransformer2DModel", **MINIMAX)(
            **FLOW_PROMPT,
            hidden_states=noise(2, 28, 16),
            timestep_indices=torch.tensor([0] * 7 + [1] * 28),
            token_tags=torch.tensor([1] * 7 + [0] * 28),
            position_ids=PACKED_IDS,
            text_indices=torch.arange(7),
            image_indices=torch.arange(7, 35),
            pdd_step_index=0,
        ),
        tiny("MiniMaxH3Transformer3DModel", **MINIMAX, audio_in_channels=4)(
            **FLOW_PROMPT,
            hidden_states=noise(2, 28, 16),
            audio_hidden_states=noise(2, 5, 4),
            timestep_indices=torch.tensor([0] * 35 + [1] * 5),
            token_tags=torch.tensor([1] * 7 + [0] * 28 + [2] * 5),
            position_ids=torch.cat([PACKED_IDS, grid(5, 1, 1)]),
            text_indices=torch.arange(7),
            video_indices=torch.arange(7, 35),
            audio_indices=torch.arange(35, 40),
        ),
        tiny(
            "MiniMaxMusic3RVQDepthDecoder",
            hidden_size=64,
            num_layers=2,
            num_attention_heads=4,
            intermediate_size=32,
            audio_vocab_size=16,
        )(inputs_embeds=noise(2, 7, 64)),
        tiny(
            "MiniMaxMusic3Transformer1DModel",
            **BLOCKS,
            condition_dim=16,
            ff_inner_dim=32,
            rotary_dim=8,
        )(hidden_states=noise(2, 4, 28), timestep=SIGMA, encoder_hidden_states=noise(2, 28, 16)),
        tiny(
            "MochiTransformer3DModel",
            **BLOCKS,
            pooled_projection_dim=16,
            text_embed_dim=16,
            time_embed_dim=16,
        )(**MASKED_PROMPT, hidden_states=VIDEO),
        tiny(
            "MotifVideoTransformer3DModel",
            **DIT,
            num_single_layers=2,
            text_embed_dim=16,
            rope_axes_dim=ROPE,
        )(**MASKED_PROMPT, hidden_states=VIDEO),
        tiny(
            "NucleusMoEImageTransformer2DModel",
            **DIT | {"in_channels": 16},
            joint_attention_dim=16,
            axes_dims_rope=ROPE,
            dense_moe_strategy="leave_first_block_dense",
            num_experts=4,
            moe_intermediate_dim=16,
            capacity_factors=2.0,
        )(**QWEN_INPUTS | {"img_shapes": [(1, 4, 7)]}),
        tiny(
            "OmniGenTransformer2DModel",
            hidden_size=64,
            num_attention_heads=4,
            num_key_value_heads=4,
            intermediate_size=32,
            num_layers=2,
            pad_token_id=0,
            vocab_size=16,
            pos_embed_max_size=8,
            rope_scaling={"short_factor": [1.0] * 8, "long_factor": [1.0] * 8},
        )(
            hidden_states=noise(2, 4, 8, 10),
            timestep=SIGMA,
            input_ids=torch.arange(1, 8) * MASK,
            input_img_latents=[],
            input_image_sizes={},
            attention_mask=torch.cat([MASK, torch.ones(2, 21)], dim=1)[:, None].expand(2, 28, 28),
            position_ids=torch.arange(28).expand(2, -1),
        ),
        tiny("OvisImageTransformer2DModel", **FLUX, out_channels=4)(**FLUX_INPUTS),
        tiny("PAN2Transformer3DModel", **HUNYUAN)(**PROMPT, hidden_states=VIDEO),
        tiny("PixArtTransformer2DModel", **CAPTIONED, sample_size=10)(
            **MASKED_PROMPT, hidden_states=IMAGE
        ),
        tiny("PriorTransformer", **HEADS, num_layers=2, embedding_dim=16, num_embeddings=7)(
            **PROMPT, hidden_states=noise(2, 16), proj_embedding=noise(2, 16), attention_mask=MASK
        ),
        tiny(
            "PRXTransformer2DModel",
            in_channels=4,
            context_in_dim=16,
            hidden_size=64,
            num_heads=4,
            depth=2,
            axes_dim=[8, 8],
        )(**FLOW_PROMPT, hidden_states=IMAGE, attention_mask=MASK),
        tiny(
            "QwenImage21Transformer2DModel",
            **DIT | {"in_channels": 16},
            context_in_dim=16,
            axes_dims_rope=ROPE,
        )(
            **QWEN_INPUTS | {"hidden_states": noise(2, 40, 16), "img_shapes": [[(1, 4, 10)]] * 2},
            img_mask=(torch.arange(17) >= 7).expand(2, -1),
        ),
        tiny(
            "QwenImageTransformer2DModel",
            **DIT | {"in_channels": 16},
            joint_attention_dim=16,
            axes_dims_rope=ROPE,
        )(**QWEN_INPUTS),
        tiny(
            "RFD4ProteinaTransformer",
            nlayers=2,
            token_dim=64,
            nheads=4,
            dim_cond=16,
            pair_repr_dim=16,
            latent_dim=4,
            tri_mult_c=8,
            update_pair_repr_every_n=1,
            feats_seq=("xt_bb_ca", "xt_local_latents", "token_type"),
            feats_pair_repr=("xt_bb_ca_pair_dists",),
        )(
            **PROTEIN,
            bb_ca=noise(2, 28, 3),
            local_latents=TOKENS,
            bb_ca_time=SIGMA,
            local_latents_time=SIGMA,
        ),
        tiny("SanaTransformer2DModel", **SANA, patch_size=2)(**MASKED_PROMPT, hidden_states=IMAGE),
        tiny("SanaVideoTransformer3DModel", **SANA)(**MASKED_PROMPT, hidden_states=VIDEO),
        tiny("SanaWMLTX2RefinerTransformer3DModel", **LTX2)(
            hidden_states=TOKENS,
            encoder_hidden_states=TEXT,
            encoder_attention_mask=MASK,
            timestep=STEP[:, None].expand(2, 28),
            video_rotary_emb=tuple(table.expand(2, -1, -1) for table in rotary(28, 64)),
        ),
        tiny(
            "SanaWMTransformer3DModel",
            in_channels=4,
            num_layers=2,
            hidden_size=64,
            num_attention_heads=4,
            softmax_every_n=2,
            linear_head_dim=16,
            chunk_plucker_channels=4,
            chunk_plucker_post_attn_blocks=2,
            caption_channels=16,
        )(
            hidden_states=noise(2, 4, 2, 4, 5),
            timestep=FRAME_STEPS[:, None],
            encoder_hidden_states=noise(2, 1, 7, 16),
            encoder_attention_mask=MASK,
            camera_conditions=cameras,
            chunk_plucker=noise(2, 4, 2, 4, 5),
        ),
        tiny(
            "SD3Transformer2DModel",
            **DIT,
            joint_attention_dim=16,
            caption_projection_dim=64,
            pooled_projection_dim=8,
            pos_embed_max_size=8,
            dual_attention_layers=(0,),
        )(**PROMPT, hidden_states=IMAGE, pooled_projections=POOLED),
        tiny("SkyReelsV2Transformer3DModel", **WAN)(**PROMPT, hidden_states=VIDEO),
        tiny(
            "StableAudio3DiTModel",
            io_channels=4,
            embed_dim=256,
            depth=2,
            num_heads=4,
            cond_token_dim=16,
            global_cond_dim=8,
            local_add_cond_dim=5,
            ff_mult=1.0,
            num_memory_tokens=2,
        )(
            **FLOW_PROMPT,
            hidden_states=noise(2, 4, 20),
            global_hidden_states=POOLED,
            encoder_attention_mask=MASK,
            local_add_cond=noise(2, 5, 20),
        ),
        tiny(
            "StableAudioDiTModel",
            **DIT,
            num_key_value_attention_heads=2,
            cross_attention_dim=16,
            cross_attention_input_dim=16,
            global_states_input_dim=8,
        )(
            **FLOW_PROMPT,
            hidden_states=noise(2, 4, 28),
            global_hidden_states=noise(2, 1, 8),
            rotary_embedding=rotary(29, 8),
            encoder_attention_mask=MASK,
        ),
        tiny(
            "T5FilmDecoder",
            input_dims=4,
            targets_length=28,
            d_model=16,
            num_layers=2,
            num_heads=4,
            d_kv=16,
            d_ff=32,
        )(
            encodings_and_masks=[(TEXT, MASK)],
            decoder_input_tokens=TOKENS,
            decoder_noise_time=SIGMA,
        ),
        tiny("Transformer2DModel", **SPATIAL, cross_attention_dim=16)(
            hidden_states=noise(2, 8, 4, 7), encoder_hidden_states=TEXT, encoder_attention_mask=MASK
        ),
        tiny("TransformerTemporalModel", **SPATIAL)(hidden_states=noise(14, 8, 4, 5), num_frames=7),
        tiny(
            "WanAnimate2Transformer3DModel",
            text_len=7,
            in_dim=8,
            dim=64,
            ffn_dim=32,
            freq_dim=16,
            text_dim=16,
            out_dim=4,
            num_heads=4,
            num_layers=2,
            use_img_emb=False,
        )(
            hidden_states=[noise(4, 2, 8, 10)] * 2,
            condition_latents=[noise(4, 2, 8, 10)] * 2,
            timestep=STEP,
            encoder_hidden_states=[noise(7, 16), noise(4, 16)],
            kv_cache=wan_animate_cache,
            kv_cache_mode="extract",
            seq_len=40,
            offset_grid_sizes=torch.tensor([[2, 4, 5]] * 2),
        ),
        tiny(
            "WanAnimateTransformer3DModel",
            **WAN | {"in_channels": 12},
            latent_channels=4,
            image_dim=8,
            motion_encoder_channel_sizes={"4": 8, "8": 8, "16": 8},
            motion_encoder_size=16,
            motion_style_dim=8,
            motion_dim=4,
            motion_encoder_dim=8,
            face_encoder_hidden_dim=16,
            inject_face_latents_blocks=1,
        )(
            **PROMPT,
            hidden_states=noise(2, 12, 4, 4, 10),
            encoder_hidden_states_image=noise(2, 4, 8),
            pose_hidden_states=noise(2, 4, 3, 4, 10),
            face_pixel_values=noise(2, 3, 9, 16, 16),
        ),
        tiny("WanTransformer3DModel", **WAN)(**PROMPT, hidden_states=VIDEO),
        tiny("WanVACETransformer3DModel", **WAN, vace_layers=[0, 1], vace_in_channels=4)(
            **PROMPT, hidden_states=VIDEO, control_hidden_states=VIDEO
        ),
        tiny("ZImageTransformer2DModel", **Z_IMAGE, n_kv_heads=4)(
            x=[noise(4, 1, 10, 14)] * 2, t=SIGMA, cap_feats=[noise(7, 16), noise(4, 16)]
        ),
    ]
)

# These round to bfloat16 inside, so they differ from themselves if the upstream gradient is scaled.
ROUND_TO_BFLOAT16 = ("Kandinsky5Transformer3DModel", "SanaWMTransformer3DModel")

FLEX_ONLY = "runs only on flex attention, which has no backward pass on a CPU"
LEFT_OUT: dict[str, str] = {
    "AnyFlowFARTransformer3DModel": FLEX_ONLY,
    "Kandinsky6SRTransformer3DModel": FLEX_ONLY,
}
