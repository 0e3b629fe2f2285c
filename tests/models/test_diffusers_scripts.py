"""The calls that diffusers' training scripts make on a transformer."""

import copy

import diffusers
import peft
import pytest
import torch
from diffusers.training_utils import cast_training_params
from safetensors.torch import load_file
from torch.testing import assert_close

from mindspeed_mm.models.common.lora import load_adapter, save_adapter
from mindspeed_mm.models.flux import FluxTransformer2DModel
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import Oracle
from tests.models.test_adapters import shaken
from tests.models.test_flux import CONFIG, inputs

LORA = "pytorch_lora_weights.safetensors"


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    return Oracle(diffusers.FluxTransformer2DModel(**CONFIG), tmp_path_factory)


def prepared(cls, folder, config):
    model = cls.from_pretrained(
        folder, revision=None, variant=None, quantization_config=None, torch_dtype=torch.float32
    )
    model.requires_grad_(False).to("cpu", dtype=torch.float32)
    model.enable_gradient_checkpointing()
    model.add_adapter(config)
    cast_training_params([model])
    return model.train()


def step(model, reduce=lambda model: None):
    model(**inputs(), return_dict=False)[0].square().mean().backward()
    reduce(model)
    torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.3).step()


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["attn.to_q", "attn.to_out.0", "ff.net.2", "proj_out", "absent"]},
        {
            "target_modules": r"single_transformer_blocks\.\d\..*(to_.|proj_mlp)",
            "exclude_modules": ["to_k"],
            "rank_pattern": {r"1\.attn\.to_v": 5},
            "alpha_pattern": {"proj_mlp": 7},
            "use_rslora": True,
        },
    ],
)
def test_a_lora_config_trains_the_same_adapters(flux, tmp_path, options):
    config = peft.LoraConfig(r=2, lora_alpha=6, **options)
    theirs = shaken(prepared(diffusers.FluxTransformer2DModel, flux.folder, copy.deepcopy(config)))
    theirs.save_lora_adapter(tmp_path / "start")

    def on_rank(parallel, folder):
        model = prepared(FluxTransformer2DModel, folder, config)

        def adapters():
            return [(m, m.scale) for m in model.modules() if hasattr(m, "down")]

        before = adapters()
        load_adapter(model, tmp_path / "start")
        assert adapters() == before
        step(model, parallel.reduce_gradients)
        save_adapter(model, tmp_path / "end")

    run_ranks(on_rank, flux.folder, tp=2, cp=2)
    step(theirs)
    expected = {f"transformer.{k}": x for k, x in peft.get_peft_model_state_dict(theirs).items()}
    assert_close(load_file(tmp_path / "end" / LORA), expected, rtol=1e-4, atol=1e-4)


def test_gaussian_adapters_have_pefts_spread(flux):
    model = flux.load()
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights="gaussian", target_modules=["to_q"]))
    drawn = torch.cat([x.flatten() for key, x in model.named_parameters() if "down" in key])
    assert drawn.std().item() == pytest.approx(1 / 2, rel=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": False}, "init_lora_weights=False"),
        ({"layers_to_transform": 0}, "layers_to_transform"),
        ({"modules_to_save": ["proj_out"]}, "modules_to_save"),
        ({"target_modules": ["absent"]}, "No linear layer matches"),
    ],
)
def test_a_lora_config_that_we_cannot_follow_is_refused(flux, options, message):
    with pytest.raises(ValueError, match=message):
        flux.load().add_adapter(peft.LoraConfig(**{"target_modules": ["to_q"]} | options))


def test_what_only_diffusers_models_have_is_named_with_a_remedy(flux):
    with pytest.raises(AttributeError, match="save_adapter"):
        peft.get_peft_model_state_dict(flux.load())
    with pytest.raises(AttributeError, match="fused kernel is used already"):
        flux.load().set_attention_backend("_native_npu")
    with pytest.raises(ValueError, match="Leave out quantization_config"):
        flux.load(quantization_config={"load_in_4bit": True})
    with pytest.raises(ValueError, match="Give one of them"):
        flux.load(dtype=torch.float32, torch_dtype=torch.bfloat16)
    assert flux.load(torch_dtype=torch.bfloat16).dtype == torch.bfloat16
