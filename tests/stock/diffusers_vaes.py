"""Every autoencoder of diffusers and three UNets, tiny, with batch 2.

Unless a model needs otherwise, a latent is 5 x 7, 4 x 5 or 20 long, so that no side divides by 3.
An entry reads `tiny(class name, **config)(**inputs)`.
"""

import torch

from tests.stock.case import Case
from tests.stock.diffusers_transformers import FLEX_ONLY, MASKED_PROMPT, PROTEIN, STEP, noise, tiny


def seeded():
    """For a decoder that starts from noise."""
    return torch.Generator().manual_seed(0)


def one_tile(vae):
    """Allegro runs only in tiles, whose size no config makes small, and only on a batch of 1."""
    vae.enable_tiling()
    vae.kernel = vae.stride = (8, 40, 56)


# Inputs, by how much the encoder shrinks their sides
IMAGE_2X, IMAGE_4X = noise(2, 3, 10, 14), noise(2, 3, 20, 28)
VIDEO_2X, VIDEO_4X, VIDEO_8X = (
    noise(2, 3, 5, 10, 14),
    noise(2, 3, 5, 20, 28),
    noise(2, 3, 5, 32, 40),
)
MONO_8X, STEREO_8X = noise(2, 1, 160), noise(2, 2, 160)

# Configs
DOWN, UP = ("DownEncoderBlock2D",) * 3, ("UpDecoderBlock2D",) * 3
LEVELS = {"block_out_channels": (8, 8, 16), "layers_per_block": 2, "latent_channels": 4}
NORMED = LEVELS | {"norm_num_groups": 2}
KL = NORMED | {"down_block_types": DOWN, "up_block_types": UP}
FOUR_LEVELS = NORMED | {"block_out_channels": (8, 8, 8, 8)}
HUNYUAN = LEVELS | {"spatial_compression_ratio": 4}
WAN = {
    "base_dim": 4,
    "z_dim": 4,
    "dim_mult": [1, 2, 2],
    "temperal_downsample": [True, True],
    "latents_mean": [0.0] * 4,
    "latents_std": [1.0] * 4,
}
MINIMAX = NORMED | {
    "spatial_downsample_factors": (2, 2, 1),
    "temporal_downsample_factors": (2, 2, 1),
    "decoder_num_layers": 2,
    "decoder_num_attention_heads": 4,
    "decoder_attention_head_dim": 16,
    "decoder_rope_dim_ratio": 0.75,
    "latents_mean": (0.0,) * 4,
    "latents_std": (1.0,) * 4,
}
BIGVGAN = {"resblock_kernel_sizes": (3, 7), "resblock_dilation_sizes": ((1, 3), (1, 3))}

CASES: dict[str, Case] = dict(
    [
        tiny(
            "AsymmetricAutoencoderKL",
            down_block_types=DOWN,
            up_block_types=UP,
            down_block_out_channels=(8, 8, 16),
            up_block_out_channels=(8, 8, 16),
            layers_per_down_block=2,
            layers_per_up_block=2,
            norm_num_groups=2,
        )(sample=IMAGE_4X),
        tiny(
            "AutoencoderDC",
            latent_channels=4,
            attention_head_dim=4,
            encoder_block_types=("ResBlock", "EfficientViTBlock"),
            decoder_block_types=("ResBlock", "EfficientViTBlock"),
            encoder_block_out_channels=(8, 16),
            decoder_block_out_channels=(8, 16),
            encoder_layers_per_block=(2, 2),
            decoder_layers_per_block=(2, 2),
            encoder_qkv_multiscales=((), (5,)),
            decoder_qkv_multiscales=((), (5,)),
        )(sample=IMAGE_2X),
        tiny("AutoencoderKL", **KL)(sample=IMAGE_4X),
        tiny("AutoencoderKLAllegro", one_tile, **FOUR_LEVELS)(sample=noise(1, 3, 8, 40, 56)),
        tiny(
            "AutoencoderKLCogVideoX",
            **NORMED,
            down_block_types=("CogVideoXDownBlock3D",) * 3,
            up_block_types=("CogVideoXUpBlock3D",) * 3,
        )(sample=noise(2, 3, 9, 20, 28)),
        tiny(
            "AutoencoderKLCosmos",
            latent_channels=4,
            encoder_block_out_channels=(8, 8, 16, 16),
            decode_block_out_channels=(8, 8, 16, 16),
        )(sample=noise(2, 3, 9, 40, 56)),
        tiny("AutoencoderKLFlux2", **KL)(sample=IMAGE_4X),
        tiny(
            "AutoencoderKLHunyuanImage",
            **HUNYUAN | {"block_out_channels": (32, 32, 32)},
            in_channels=3,
            out_channels=3,
            sample_size=32,
        )(sample=IMAGE_4X),
        tiny("AutoencoderKLHunyuanImageRefiner", **HUNYUAN)(sample=noise(2, 3, 1, 20, 28)),
        tiny("AutoencoderKLHunyuanVideo", **FOUR_LEVELS)(sample=VIDEO_8X),
        # Its causal mask broadcasts only over a batch of 1.
        tiny("AutoencoderKLHunyuanVideo15", **HUNYUAN)(sample=noise(1, 3, 5, 20, 28)),
        tiny("AutoencoderKLKVAE", channels=32, z_channels=4, ch_mult=(1, 2))(sample=IMAGE_2X),
        tiny(
            "AutoencoderKLKVAEAudio",
            encoder_dim=4,
            encoder_rates=[2, 4],
            latent_dim=16,
            codebook_dim=4,
            decoder_dim=16,
            decoder_rates=[4, 2],
            attn_num_heads=4,
        )(sample=MONO_8X),
        tiny(
            "AutoencoderKLKVAEVideo", ch=32, ch_mult=(1, 1), z_channels=4, temporal_compress_times=2
        )(sample=VIDEO_2X),
        tiny(
            "AutoencoderKLLTX2Audio",
            base_channels=8,
            latent_channels=4,
            ch_mult=(1, 2, 2),
            mel_bins=28,
        )(sample=noise(2, 2, 17, 28)),
        tiny(
            "AutoencoderKLLTX2Video",
            latent_channels=4,
            block_out_channels=(8, 16),
            down_block_types=("LTX2VideoDownBlock3D",) * 2,
            decoder_block_out_channels=(16, 32),
            layers_per_block=(2, 2, 2),
            decoder_layers_per_block=(2, 2, 2),
            spatio_temporal_scaling=(True, True),
            decoder_spatio_temporal_scaling=(True, True),
            decoder_inject_noise=(False,) * 3,
            downsample_type=("spatiotemporal",) * 2,
            upsample_type=("spatiotemporal",) * 2,
            upsample_residual=(True, True),
            upsample_factor=(2, 2),
            patch_size=2,
        )(sample=VIDEO_8X),
        tiny(
            "AutoencoderKLLTXVideo",
            latent_channels=4,
            block_out_channels=(8, 8, 16, 16),
            decoder_block_out_channels=(8, 8, 16, 16),
            layers_per_block=(2,) * 5,
            decoder_layers_per_block=(2,) * 5,
            spatio_temporal_scaling=(True, True, False, False),
            decoder_spatio_temporal_scaling=(True, True, False, False),
            patch_size=2,
        )(sample=VIDEO_8X),
        tiny(
            "AutoencoderKLMagvit",
            **NORMED,
            down_block_types=("SpatialTemporalDownBlock3D",) * 3,
            up_block_types=("SpatialTemporalUpBlock3D",) * 3,
        )(sample=VIDEO_4X),
        tiny("AutoencoderKLMiniMaxH3", **MINIMAX)(sample=noise(2, 3, 22, 16, 20)),
        tiny(
            "AutoencoderKLMiniMaxH3Audio",
            **BIGVGAN,
            encoder_dim=4,
            encoder_rates=(2, 4),
            latent_dim=16,
            latent_channels=4,
            num_attention_heads=4,
            decoder_dim=16,
            decoder_rates=(4, 2),
            decoder_kernel_sizes=(8, 4),
        )(sample=MONO_8X),
        tiny("AutoencoderKLMiniMaxH3Image", **MINIMAX)(sample=IMAGE_4X),
        tiny(
            "AutoencoderKLMochi",
            encoder_block_out_channels=(32, 32),
            decoder_block_out_channels=(32, 32),
            layers_per_block=(2, 2, 2),
            temporal_expansions=(2,),
            spatial_expansions=(2,),
            add_attention_block=(False, True, True),
        )(sample=VIDEO_2X),
        tiny("AutoencoderKLPH3Image", **MINIMAX)(sample=noise(2, 3, 1, 20, 28)),
        tiny("AutoencoderKLQwenImage", **WAN)(sample=VIDEO_4X),
        tiny(
            "AutoencoderKLQwenImage21",
            **WAN,
            decoder_base_dim=4,
            scale_factor_spatial=4,
            scale_factor_temporal=4,
        )(sample=noise(2, 4, 1, 20, 28)),
        tiny(
            "AutoencoderKLTemporalDecoder",
            **LEVELS | {"block_out_channels": (32, 32)},
            down_block_types=DOWN[:2],
        )(sample=noise(4, 3, 10, 14), num_frames=2),
        tiny("AutoencoderKLWan", **WAN, scale_factor_spatial=4)(sample=VIDEO_4X),
        tiny(
            "AutoencoderOobleck",
            encoder_hidden_size=8,
            downsampling_ratios=[2, 4],
            channel_multiples=[1, 2],
            decoder_channels=8,
            decoder_input_channels=4,
        )(sample=STEREO_8X),
        tiny(
            "AutoencoderRAE",
            encoder_hidden_size=256,
            encoder_patch_size=4,
            encoder_num_hidden_layers=2,
            encoder_input_size=20,
            decoder_hidden_size=32,
            decoder_num_hidden_layers=2,
            decoder_num_attention_heads=4,
            decoder_intermediate_size=32,
            patch_size=4,
        )(sample=IMAGE_4X),
        tiny(
            "AutoencoderSAME",
            patch_size=2,
            encoder_channels=32,
            encoder_c_mults=(2,),
            encoder_strides=(4,),
            encoder_transformer_depths=(2,),
            latent_dim=4,
            dim_heads=16,
        )(sample=STEREO_8X),
        tiny(
            "AutoencoderTiny",
            encoder_block_out_channels=(8, 8, 8),
            decoder_block_out_channels=(8, 8, 8),
            num_encoder_blocks=(2, 2, 2),
            num_decoder_blocks=(2, 2, 2),
        )(sample=IMAGE_4X),
        tiny("AutoencoderVidTok", ch=8, ch_mult=[1, 1, 2, 2])(
            sample=VIDEO_8X, sample_posterior=False
        ),
        tiny(
            "ConsistencyDecoderVAE",
            encoder_block_out_channels=(8, 8, 16),
            encoder_down_block_types=DOWN,
            encoder_norm_num_groups=2,
            decoder_block_out_channels=(8, 16),
            decoder_down_block_types=("ResnetDownsampleBlock2D",) * 2,
            decoder_up_block_types=("ResnetUpsampleBlock2D",) * 2,
            decoder_layers_per_block=2,
            decoder_norm_num_groups=2,
        )(sample=IMAGE_4X, generator=seeded),
        tiny(
            "Cosmos3AVAEAudioTokenizer",
            vocoder_input_dim=4,
            dec_dim=4,
            dec_c_mults=(1, 2),
            dec_strides=(2, 4),
            enc_dim=8,
            enc_n_fft=8,
            enc_hop_length=2,
            enc_latent_dim=8,
            enc_c_mults=(1, 2),
            enc_strides=(2, 2),
        )(sample=STEREO_8X),
        tiny(
            "Kandinsky6SRVAE",
            latent_channels=4,
            encoder_block_out_channels=(8, 8, 16),
            decoder_block_out_channels=(8, 8, 16),
            temporal_compression_start_level=0,
        )(sample=VIDEO_4X),
        tiny(
            "LongCatAudioDiTVae",
            channels=4,
            c_mults=[1, 2],
            strides=[2, 4],
            latent_dim=4,
            encoder_latent_dim=8,
            downsampling_ratio=8,
        )(sample=MONO_8X),
        tiny(
            "MiniMaxMusic3Vocoder",
            latent_channels=8,
            decoder_input_dim=8,
            decoder_hidden_dim=16,
            upsampling_ratios=(4, 2),
        )(latents=noise(2, 8, 20)),
        tiny(
            "MMAudioVAE",
            mel_bins=8,
            latent_channels=4,
            hidden_channels=8,
            channel_multipliers=(1, 2),
            n_fft=64,
            hop_length=16,
        )(sample=noise(2, 640)),
        tiny(
            "MMAudioVocoder",
            **BIGVGAN,
            num_mels=8,
            upsample_initial_channel=16,
            upsample_rates=(4, 2),
            upsample_kernel_sizes=(8, 4),
        )(mel=noise(2, 8, 20)),
        tiny(
            "RFD4ProteinaAutoencoder",
            atom37_mask=[[True] * 37] * 4,
            allowed_residue_types=[[True] * 4] * 7,
            n_residue_types=4,
            latent_dim=4,
            nlayers=2,
            token_dim=64,
            nheads=4,
            dim_cond=16,
            pair_repr_dim=16,
        )(**PROTEIN, z_latent=noise(2, 28, 4), ca_coors_nm=noise(2, 28, 3)),
        tiny("VQModel", **KL, num_vq_embeddings=16)(sample=IMAGE_4X),
    ]
)

LEFT_OUT: dict[str, str] = {"LTX2VideoDiffusionDecoderModel": FLEX_ONLY}

UNET = {
    "block_out_channels": (16, 16),
    "layers_per_block": 2,
    "norm_num_groups": 2,
    "attention_head_dim": 4,
}

OTHER_CONVOLUTIONAL: dict[str, Case] = dict(
    [
        tiny(
            "UNet1DModel",
            in_channels=4,
            out_channels=4,
            block_out_channels=(8, 16),
            layers_per_block=2,
            norm_num_groups=2,
            act_fn="mish",
            time_embedding_type="positional",
            use_timestep_embedding=True,
            down_block_types=("DownResnetBlock1D",) * 2,
            mid_block_type="MidResTemporalBlock1D",
            up_block_types=("UpResnetBlock1D",),
            out_block_type="OutConv1DBlock",
        )(sample=noise(2, 4, 40), timestep=STEP),
        tiny(
            "UNet2DConditionModel",
            **UNET,
            cross_attention_dim=16,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        )(**MASKED_PROMPT, sample=noise(2, 4, 10, 14)),
        tiny(
            "UNet2DModel",
            **UNET,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )(sample=IMAGE_2X, timestep=STEP),
    ]
)
