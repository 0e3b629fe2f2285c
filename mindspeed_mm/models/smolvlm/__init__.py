"""SmolVLM, also called Idefics3: a SigLIP tower in front of a Llama decoder."""

from ._config import Idefics3Config, Idefics3VisionConfig
from ._model import Idefics3ForConditionalGeneration, SmolVLMForConditionalGeneration

__all__ = [
    "Idefics3Config",
    "Idefics3ForConditionalGeneration",
    "Idefics3VisionConfig",
    "SmolVLMForConditionalGeneration",
]
