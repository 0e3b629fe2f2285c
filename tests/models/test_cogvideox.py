import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.models import from_config
from tests.models.oracle import LAYOUTS, Oracle, photograph, randomise
from tests.models.video_pipelines import assert_same_video, served

diffusers = pytest.importorskip("diffusers")
slow = pytest.mark.slow

NAME = "CogVideoXTransformer3DModel"
# Neither 5 heads nor 7 text tokens divide over the ranks.
CONFIG = {
    "num_attention_heads": 5,
    "attention_head_dim": 16,
    "in_channels": 4,
    "out_channels": 4,
    "time_embed_dim": 10,
    "text_embed_dim": 12,
    "num_layers": 2,
    "sample_height": 4,
    "sample_width": 10,
    "sample_frames": 9,
    "max_text_seq_length": 7,
}
ROTARY = {"use_rotary_positional_embeddings": True}
KINDS = {
    "2b": {"temporal_interpolation_scale": 1.5},
    "5b": ROTARY,
    "5b_i2v": ROTARY | {"use_learned_positional_embeddings": True, "in_channels": 8},
    "1.5": ROTARY | {"patch_size_t": 2, "patch_bias": False},
    "1.5_i2v": ROTARY | {"patch_size_t": 2, "ofs_embed_dim": 10, "in_channels": 8},
    "bare": dict.fromkeys(("attention_bias", "norm_elementwise_affine", "patch_bias"), False),
}


def original(kind):
    torch.manual_seed(0)
    model = randomise(diffusers.CogVideoXTransformer3DModel(**CONFIG | KINDS[kind])).eval()
    if model.config.use_learned_positional_embeddings:
        model.patch_embed.pos_embedding.normal_()
    return model.float()  # diffusers makes that table in float64


def pipeline_of(model):
    vae = diffusers.AutoencoderKLCogVideoX(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
    )
    takes_image = model.config.in_channels == 8
    kind = diffusers.CogVideoXImageToVideoPipeline if takes_image else diffusers.CogVideoXPipeline
    return kind(None, None, vae, model, diffusers.CogVideoXDDIMScheduler())


def inputs(model, frames=None, height=4, width=10):
    """In the order of the server's inputs."""
    torch.manual_seed(0)
    config = model.config
    frames = frames or (4 if config.patch_size_t else 3)
    given = {
        "hidden_states": torch.randn(2, frames, config.in_channels, height, width),
        "encoder_hidden_states": torch.randn(2, 7, 12),
        "timestep": torch.tensor([17.0, 930.0]),
    }
    if config.ofs_embed_dim:
        given["ofs"] = torch.tensor([2, 5])
    if config.use_rotary_positional_embeddings:
        make = pipeline_of(model)._prepare_rotary_positional_embeddings
        given["image_rotary_emb"] = make(8 * height, 8 * width, frames, "cpu")
    return given


QUICK = [("5b_i2v", "tp2_cp2"), ("2b", "cp3")]
OTHERS = [(kind, layout) for kind in ("2b", "5b_i2v", "1.5_i2v") for layout in ("tp2_cp2", "cp3")]
OTHERS += [("5b", "ring3"), ("1.5", "one_device"), ("bare", "one_device")]


@pytest.mark.device
@pytest.mark.parametrize(
    ("kind", "layout"), QUICK + [pytest.param(*x, marks=slow) for x in OTHERS if x not in QUICK]
)
def test_it_matches_diffusers(tmp_path_factory, kind, layout):
    oracle = Oracle(original(kind), tmp_path_factory)
    oracle.assert_matches(LAYOUTS[layout], **inputs(oracle.model))


@slow
@pytest.mark.parametrize(("kind", "size"), [("2b", (1, 2, 4)), ("5b_i2v", (2, 4, 10))])
def test_another_size_than_the_trained_one(tmp_path_factory, kind, size):
    oracle = Oracle(original(kind), tmp_path_factory)
    oracle.assert_matches(LAYOUTS["tp2_cp2"], **inputs(oracle.model, *size))


@slow
def test_blocks_are_recomputed(tmp_path_factory):
    oracle = Oracle(original("5b"), tmp_path_factory)
    oracle.assert_recomputes(**inputs(oracle.model))


@slow
@pytest.mark.parametrize("kind", ["5b_i2v", "1.5_i2v"])
def test_diffusers_loads_the_export(tmp_path_factory, tmp_path, kind):
    oracle = Oracle(original(kind), tmp_path_factory)
    oracle.assert_round_trip(tmp_path, **inputs(oracle.model))


def test_learned_positions_start_as_in_diffusers():
    config = CONFIG | KINDS["5b_i2v"]
    expected = diffusers.CogVideoXTransformer3DModel(**config).patch_embed.pos_embedding
    actual = from_config(config, architecture=NAME).patch_embed.pos_embedding
    assert_close(actual, expected.float())


@pytest.mark.parametrize(
    "kind", ["5b", *(pytest.param(k, marks=slow) for k in ("2b", "5b_i2v", "1.5", "1.5_i2v"))]
)
def test_the_pipeline_gives_the_same_pixels(kind):
    pipeline, (prompt, negative) = pipeline_of(original(kind)), torch.randn(2, 1, 7, 12)
    request = {"prompt_embeds": prompt, "negative_prompt_embeds": negative}
    if kind.endswith("i2v"):
        request["image"] = photograph()
    assert_same_video(pipeline, **request, height=32, width=80, num_frames=9)


@slow
@pytest.mark.parametrize(
    ("kind", "size"),
    [("5b", (2, 6, 4)), ("5b", (2, 2, 14)), ("5b_i2v", (3, 4, 10)), ("1.5_i2v", (4, 4, 6))],
)
def test_the_server_rotates_as_the_pipeline_does(tmp_path_factory, kind, size):
    oracle = Oracle(original(kind), tmp_path_factory)
    given = inputs(oracle.model, *size)
    tensors = [x.float() for name, x in given.items() if name != "image_rotary_emb"]
    expected = oracle.model(**given).sample
    assert_close(served(oracle.load(), *tensors), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ofs": torch.ones(1)}, "ofs must be None"),
        ({"timestep_cond": torch.ones(2, 4)}, "no weights for a timestep_cond"),
        ({"image_rotary_emb": torch.ones(2, 37, 16)}, "has 37 positions"),
        ({"hidden_states": torch.ones(2, 3, 8, 10, 4)}, "learned for sample_height=4"),
    ],
)
def test_a_wrong_call_is_named(changes, message):
    model = from_config(CONFIG | KINDS["5b_i2v"], architecture=NAME)
    given = torch.ones(2, 3, 8, 4, 10), torch.ones(2, 7, 12), torch.ones(2)
    names = "hidden_states", "encoder_hidden_states", "timestep"
    with pytest.raises(ValueError, match=message):
        model(**dict(zip(names, given, strict=True)) | changes)


@pytest.mark.parametrize(
    "option",
    [
        {"dropout": 0.1},
        {"freq_shift": 1},
        {"flip_sin_to_cos": False},
        {"activation_fn": "geglu"},
        {"patch_size_t": 2},
        {"ofs_embed_dim": 6},
        {"attention_head_dim": 8},
        {"use_learned_positional_embeddings": True},
    ],
)
def test_an_option_that_we_lack_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        from_config(CONFIG | option, architecture=NAME)
