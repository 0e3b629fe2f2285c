import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.models import from_transformers
from tests.models.oracle import LAYOUTS, Oracle, layouts, randomise

diffusers = pytest.importorskip("diffusers")

# Neither 5 heads, 15 patches nor 7 text tokens divide over the ranks.
CONFIG = {
    "in_channels": 16,
    "out_channels": 4,
    "num_layers": 2,
    "attention_head_dim": 8,
    "num_attention_heads": 5,
    "joint_attention_dim": 12,
    "axes_dims_rope": (2, 4, 2),
}
EDIT = [(1, 3, 2), (1, 1, 5), (1, 2, 2)]


def oracle(tmp_path_factory, **changes):
    return Oracle(diffusers.QwenImageTransformer2DModel(**CONFIG | changes), tmp_path_factory)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return oracle(tmp_path_factory)


def inputs(grids=(1, 3, 5), tokens=15):
    """The second prompt leaves some ranks nothing but padding. The third has it in front."""
    torch.manual_seed(0)
    mask = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 1, 1]])
    return {
        "hidden_states": torch.randn(3, tokens, 16),
        "encoder_hidden_states": torch.randn(3, 7, 12),
        "encoder_hidden_states_mask": mask,
        "timestep": torch.tensor([0.2, 0.9, 0.5]),
        "img_shapes": [grids] * 3,
    }


@layouts
def test_it_matches_diffusers_on_padded_text(tiny, layout):
    tiny.assert_matches(layout, **inputs())


def test_fewer_tokens_than_ranks_without_a_mask(tiny):
    no_mask = {"encoder_hidden_states_mask": None}
    tiny.assert_matches(LAYOUTS["tp2_cp2"], **inputs((1, 1, 2), 2) | no_mask)


@pytest.mark.parametrize("layout", ["tp2_cp2", "cp3"])
def test_reference_images_at_the_time_zero(tmp_path_factory, layout):
    oracle(tmp_path_factory, zero_cond_t=True).assert_matches(LAYOUTS[layout], **inputs(EDIT))


def test_layers_with_controlnet_residuals(tmp_path_factory):
    layered = {"use_layer3d_rope": True, "use_additional_t_cond": True, "num_layers": 3}
    oracle(tmp_path_factory, **layered).assert_matches(
        {"tp": 2, "cp": 2, "sequence_parallel": False},
        **inputs([(1, 1, 3)] * 5),
        additional_t_cond=torch.tensor([1, 0, 1]),
        controlnet_block_samples=list(torch.randn(2, 3, 15, 40)),
    )


@pytest.mark.parametrize("zero_cond_t", [False, True])
def test_blocks_are_recomputed(tmp_path_factory, zero_cond_t):
    oracle(tmp_path_factory, zero_cond_t=zero_cond_t).assert_recomputes(**inputs(EDIT))


def test_diffusers_loads_the_export(tiny, tmp_path):
    tiny.assert_round_trip(tmp_path, **inputs())


def test_the_pipeline_gives_the_same_pixels():
    torch.manual_seed(0)
    unit = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    sizes = {"base_dim": 3, "z_dim": 4, "dim_mult": [1, 1], "temperal_downsample": [False]}
    pipeline = diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(num_res_blocks=1, **sizes, **unit),
        transformer=randomise(diffusers.QwenImageTransformer2DModel(**CONFIG)),
        text_encoder=None,
        tokenizer=None,
    )
    pipeline.set_progress_bar_config(disable=True)
    given = inputs()
    request = {"height": 12, "width": 20, "num_inference_steps": 2, "output_type": "pt"}
    for name, sign in (("prompt", 1), ("negative_prompt", -1)):
        request[f"{name}_embeds"] = sign * given["encoder_hidden_states"]
        request[f"{name}_embeds_mask"] = given["encoder_hidden_states_mask"]

    def generate():
        return pipeline(**request, generator=torch.Generator().manual_seed(0))[0]

    expected = generate()
    pipeline.transformer = from_transformers(pipeline.transformer)
    assert expected.std() > 0.01
    assert_close(generate(), expected, rtol=1e-4, atol=1e-4)


def test_it_is_served(tiny):
    from tests.serving.helpers import infer, local_server  # device runners lack the extra

    given = inputs(EDIT)
    order = ("hidden_states", "encoder_hidden_states", "timestep")
    arrays = [*map(given.get, order), torch.tensor(EDIT), given["encoder_hidden_states_mask"]]
    with local_server(tiny.load()) as server:
        reply = infer(server, "grpc", {f"input_{i}": x.numpy() for i, x in enumerate(arrays)})
    expected = tiny.model(**given).sample
    assert_close(torch.tensor(reply.as_numpy("output_0")), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"img_shapes": None}, "must hold for each sample"),
        ({"img_shapes": [(1, 6, 10)] * 3}, "makes 60 tokens, but hidden_states has 15"),
        ({"img_shapes": [(1, 3, 5), (1, 5, 3), (1, 3, 5)]}, "Batch images of one size"),
        ({"guidance": torch.ones(3)}, "takes no guidance"),
        ({"additional_t_cond": torch.ones(3).long()}, "additional_t_cond must be None"),
    ],
)
def test_a_wrong_call_is_named(tiny, changes, message):
    with pytest.raises(ValueError, match=message):
        tiny.load()(**inputs() | changes)
