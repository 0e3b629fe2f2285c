"""Our transformers in the place of diffusers' own, inside its pipelines."""

import inspect

import diffusers
import pytest
import torch
from torch.testing import assert_close

from mindspeed_mm.models import from_pretrained, from_transformers
from tests.models import test_flux, test_wan
from tests.models.oracle import randomise, run_in

# Loaded before the ranks start, which then need not import them one by one.
from diffusers import FluxPipeline, WanImageToVideoPipeline, WanPipeline  # isort: skip

NO_ENCODER = {"text_encoder": None, "tokenizer": None}


def wan_parts(**changes):
    vae = diffusers.AutoencoderKLWan(
        base_dim=3,
        z_dim=4,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )
    config = test_wan.CONFIG | {"out_channels": 4} | changes
    transformer = randomise(diffusers.WanTransformer3DModel(**config))
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True
    )
    return {"vae": vae, "transformer": transformer, "scheduler": scheduler, **NO_ENCODER}


def wan_request(tokens):
    prompts = {name: torch.randn(1, tokens, 12) for name in ("prompt", "negative_prompt")}
    return {f"{name}_embeds": x for name, x in prompts.items()} | {"num_frames": 5}


def text_to_video():
    return WanPipeline(**wan_parts()), wan_request(7)


def image_to_video():
    parts = wan_parts(in_channels=12, **test_wan.IMAGE)
    image = {"image": torch.rand(1, 3, 16, 48), "image_embeds": torch.randn(1, 5, 10)}
    return _FromEmbeddings(**parts), wan_request(512) | image


class _FromEmbeddings(WanImageToVideoPipeline):
    def check_inputs(self, *args, **kwargs):
        """The pipeline needs both an image and its embedding, and would refuse to be given both."""


def text_to_image():
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4,), latent_channels=1, norm_num_groups=1, shift_factor=0.1
    )
    pipeline = FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        transformer=randomise(diffusers.FluxTransformer2DModel(**test_flux.CONFIG)),
        text_encoder_2=None,
        tokenizer_2=None,
        **NO_ENCODER,
    )
    prompt = {"prompt_embeds": torch.randn(1, 7, 12), "pooled_prompt_embeds": torch.randn(1, 6)}
    return pipeline, prompt


def generate(pipeline, request):
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": 16, "width": 48, "num_inference_steps": 2, "output_type": "pt"}
    return pipeline.to("cpu")(**request, **options, generator=torch.Generator().manual_seed(0))[0]


def generate_with_ours(parallel, kind, folder, absent, request):
    pipeline = kind.from_pretrained(folder, transformer=None, **dict.fromkeys(absent))
    pipeline.transformer = from_pretrained(folder)
    return generate(pipeline, request), generate(kind(**pipeline.components), request)


@pytest.mark.parametrize(
    ("make", "layout"),
    [(text_to_video, {"tp": 2, "cp": 2}), (image_to_video, {}), (text_to_image, {"cp": 2})],
)
def test_the_pipeline_gives_the_same_pixels(make, layout, tmp_path):
    torch.manual_seed(0)
    pipeline, request = make()
    pipeline.save_pretrained(tmp_path)
    absent = [name for name, part in pipeline.components.items() if part is None]
    expected = generate(pipeline, request)
    assert expected.std() > 0.01
    for actual in run_in(layout, generate_with_ours, type(pipeline), tmp_path, absent, request):
        assert_close(actual, (expected, expected), rtol=1e-4, atol=1e-4)


def test_a_pipeline_is_not_saved_without_our_transformer(tmp_path):
    pipeline, _ = text_to_video()
    pipeline.save_pretrained(tmp_path)
    pipeline.transformer = randomise(from_pretrained(tmp_path)).half()
    with pytest.raises(NotImplementedError, match=r"save_pretrained\(copy / 'transformer'\)"):
        pipeline.save_pretrained(tmp_path / "other")
    pipeline.transformer.save_pretrained(tmp_path / "transformer")
    again = WanPipeline.from_pretrained(tmp_path, **NO_ENCODER)
    assert torch.equal(again.transformer.proj_out.weight, pipeline.transformer.proj_out.weight)
    again.save_pretrained(tmp_path / "other")


def flux_variant(name, in_channels=4, **request):
    pipeline, prompt = text_to_image()
    config = test_flux.CONFIG | {"in_channels": in_channels, "out_channels": 4}
    parts = pipeline.components | {
        "transformer": randomise(diffusers.FluxTransformer2DModel(**config))
    }
    if "ControlNet" in name:
        parts["controlnet"] = randomise(diffusers.FluxControlNetModel(**test_flux.CONFIG))
    kind = getattr(diffusers, f"Flux{name}Pipeline")
    accepted = inspect.signature(kind).parameters
    return kind(**{key: part for key, part in parts.items() if key in accepted}), prompt | request


def two_transformers():
    second = wan_parts()["transformer"]
    return WanPipeline(**wan_parts(), transformer_2=second, boundary_ratio=0.9), wan_request(7)


IMAGE = torch.rand(1, 3, 16, 48, generator=torch.Generator().manual_seed(0))
MASKED = {"image": IMAGE, "mask_image": IMAGE[:, :1].round()}
VARIANTS = {
    "Img2Img": lambda: flux_variant("Img2Img", image=IMAGE),
    "Inpaint": lambda: flux_variant("Inpaint", **MASKED),
    "Fill": lambda: flux_variant("Fill", 12, **MASKED),
    "Control": lambda: flux_variant("Control", 8, control_image=IMAGE),
    "ControlNet": lambda: flux_variant("ControlNet", control_image=IMAGE),
    "Kontext": lambda: flux_variant("Kontext", image=IMAGE, max_area=16 * 48, _auto_resize=False),
    "Wan 2.2": two_transformers,
    "a timestep for each patch": lambda: (
        WanPipeline(**wan_parts(), expand_timesteps=True),
        wan_request(7),
    ),
    "video to video": lambda: (
        diffusers.WanVideoToVideoPipeline(**wan_parts()),
        {k: x for k, x in wan_request(7).items() if k != "num_frames"}
        | {"video": torch.rand(1, 5, 3, 16, 48)},
    ),
}


@pytest.mark.parametrize("make", VARIANTS.values(), ids=VARIANTS)
def test_the_other_pipelines_of_a_family_take_our_transformer(make):
    torch.manual_seed(0)
    pipeline, request = make()
    expected = generate(pipeline, request)
    for name, part in pipeline.components.items():
        if name.startswith("transformer") and part is not None:
            setattr(pipeline, name, from_transformers(part))
    assert expected.std() > 0.01
    assert_close(generate(pipeline, request), expected, rtol=1e-4, atol=1e-4)
