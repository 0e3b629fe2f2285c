import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.models import from_config
from tests.models.oracle import LAYOUTS, Oracle, photograph, randomise
from tests.models.video_pipelines import assert_same_video, served

diffusers = pytest.importorskip("diffusers")
slow = pytest.mark.slow

# Neither 5 heads, 10 patches nor 7 text tokens divide over the ranks.
CONFIG = {
    "in_channels": 4,
    "out_channels": 4,
    "num_attention_heads": 5,
    "attention_head_dim": 8,
    "num_layers": 2,
    "num_single_layers": 2,
    "text_embed_dim": 12,
    "pooled_projection_dim": 6,
    "rope_axes_dim": (2, 4, 2),
}
KINDS = {
    "text": {},
    "token_replace": {"image_condition_type": "token_replace"},
    "latent_concat": {
        "image_condition_type": "latent_concat",
        "in_channels": 9,
        "guidance_embeds": False,
    },
}


def original(**changes):
    return diffusers.HunyuanVideoTransformer3DModel(**CONFIG | changes)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Oracle(original(), tmp_path_factory)


def inputs(channels=4, size=(2, 2, 10)):
    """The second prompt leaves some ranks nothing but padding. The third has it in front."""
    torch.manual_seed(0)
    mask = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 1, 1]])
    return {
        "hidden_states": torch.randn(3, channels, *size),
        "timestep": torch.tensor([17.0, 930.0, 400.0]),
        "encoder_hidden_states": torch.randn(3, 7, 12),
        "encoder_attention_mask": mask,
        "pooled_projections": torch.randn(3, 6),
        "guidance": torch.tensor([6000.0, 1000.0, 3500.0]),
    }


@pytest.mark.device
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("token_replace", "tp2_cp2"),
        ("text", "cp3"),
        pytest.param("text", "tp2_cp2", marks=slow),
        pytest.param("token_replace", "cp3", marks=slow),
        pytest.param("latent_concat", "tp2_cp2", marks=slow),
        pytest.param("latent_concat", "ring3", marks=slow),
    ],
)
def test_it_matches_diffusers_on_padded_text(tmp_path_factory, kind, layout):
    oracle = Oracle(original(**KINDS[kind]), tmp_path_factory)
    oracle.assert_matches(LAYOUTS[layout], **inputs(oracle.model.config.in_channels))


@slow
def test_other_sizes_with_fewer_tokens_than_ranks_without_padding(tmp_path_factory):
    changes = {"patch_size_t": 2, "mlp_ratio": 2.5, "rope_theta": 10.0} | KINDS["token_replace"]
    given = inputs(size=(4, 2, 2)) | {"encoder_attention_mask": torch.ones(3, 7)}
    Oracle(original(**changes), tmp_path_factory).assert_matches(LAYOUTS["tp2_cp2"], **given)


@slow
def test_blocks_are_recomputed(tmp_path_factory):
    Oracle(original(**KINDS["token_replace"]), tmp_path_factory).assert_recomputes(**inputs())


@slow
def test_diffusers_loads_the_export(tiny, tmp_path):
    tiny.assert_round_trip(tmp_path, **inputs())


@pytest.mark.parametrize(
    "kind", ["text", *(pytest.param(k, marks=slow) for k in ("token_replace", "latent_concat"))]
)
def test_the_pipeline_gives_the_same_pixels(kind):
    given = inputs()
    vae = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
    )
    parts = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")) | {
        "vae": vae,
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "transformer": randomise(original(**KINDS[kind])),
    }
    request = {
        "prompt_embeds": given["encoder_hidden_states"][1:2],
        "prompt_attention_mask": given["encoder_attention_mask"][1:2],
        "pooled_prompt_embeds": given["pooled_projections"][1:2],
    }
    if kind == "text":
        pipeline = diffusers.HunyuanVideoPipeline(**parts)
    else:
        pipeline = diffusers.HunyuanVideoImageToVideoPipeline(**parts, image_processor=None)
        request["image"] = photograph()
    assert_same_video(pipeline, **request, height=16, width=32, num_frames=5)


@slow
def test_it_is_served(tiny):
    given = inputs()
    expected = tiny.model(**given).sample
    assert_close(served(tiny.load(), *given.values()), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"guidance": None}, "guidance must be a tensor"),
        ({"encoder_attention_mask": None}, "Pass ones"),
        ({"hidden_states": torch.ones(3, 4, 2, 3, 4)}, "does not divide into patches"),
    ],
)
def test_a_wrong_call_is_named(tiny, changes, message):
    with pytest.raises(ValueError, match=message):
        tiny.load()(**inputs() | changes)


@pytest.mark.parametrize(
    "option", [{"qk_norm": "layer_norm"}, {"image_condition_type": "x"}, {"rope_axes_dim": [2] * 3}]
)
def test_an_option_that_we_lack_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        from_config(CONFIG | option, architecture="HunyuanVideoTransformer3DModel")
