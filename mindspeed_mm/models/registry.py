"""Which class builds which architecture. A family is imported when it is first asked for."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._pretrained import PretrainedModel

# The name of a transformers or diffusers class, and our package that has a class of that name.
ARCHITECTURES: dict[str, str] = {
    # Language
    "LlamaForCausalLM": "llama",
    "Qwen2ForCausalLM": "llama",
    "Qwen3ForCausalLM": "llama",
    # Vision
    "ViTForImageClassification": "vit",
    "ViTModel": "vit",
    "SiglipModel": "siglip",
    "SiglipTextModel": "siglip",
    "SiglipVisionModel": "siglip",
    # Vision and language
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl",
    "Idefics3ForConditionalGeneration": "smolvlm",
    "SmolVLMForConditionalGeneration": "smolvlm",
    # Diffusion
    "FluxTransformer2DModel": "flux",
    "WanTransformer3DModel": "wan",
}

# transformers' "model_type" of each architecture. A config that names no class means the first.
MODEL_TYPES = {
    "llama": ("LlamaForCausalLM",),
    "qwen2": ("Qwen2ForCausalLM",),
    "qwen3": ("Qwen3ForCausalLM",),
    "vit": ("ViTModel", "ViTForImageClassification"),
    "siglip": ("SiglipModel",),
    "siglip_text_model": ("SiglipTextModel",),
    "siglip_vision_model": ("SiglipVisionModel",),
    "idefics3": ("Idefics3ForConditionalGeneration",),
    "smolvlm": ("SmolVLMForConditionalGeneration",),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration",),
}


def model_class(values: Mapping[str, Any], architecture: str | None) -> type[PretrainedModel]:
    """Return the class called `architecture`, or else the one that a config's `values` name."""
    name = architecture or _architecture_in(values)
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ValueError(
            f"The architecture {name!r} is not implemented. These are: "
            f"{', '.join(sorted(ARCHITECTURES))}. If one of them fits, pass it as architecture=."
        )
    return getattr(import_module(f"{__package__}.{ARCHITECTURES[name]}"), name)


def _architecture_in(values: Mapping[str, Any]) -> Any:
    if named := values.get("_class_name") or values.get("architectures"):
        return named[0] if isinstance(named, list | tuple) else named
    if "model_type" not in values:
        raise ValueError(
            "The config has no 'architectures', '_class_name' or 'model_type', so it does not say "
            f"what to build. Pass architecture=, one of {', '.join(sorted(ARCHITECTURES))}."
        )
    return MODEL_TYPES.get(str(values["model_type"]), [values["model_type"]])[0]


def model_type_of(architecture: str) -> str | None:
    return next((kind for kind, names in MODEL_TYPES.items() if architecture in names), None)
